"""What the benchmarks share."""

import argparse
import shutil
import statistics
import subprocess
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil


def arguments(description, tasks=False):
    parser = argparse.ArgumentParser(description=description)
    if tasks:
        parser.add_argument("tasks", help="a folder with the lm-eval tasks local_hellaswag, …")
    parser.add_argument("model", type=_gguf, help="a GGUF, or one to make, such as 1.7B:Q4_K_M")
    return parser


def _gguf(text):
    if Path(text).exists():
        return text
    from bench import models

    return str(models.path(*text.split(":")))


def timed(function, *values):
    started = time.perf_counter()
    result = function(*values)
    return time.perf_counter() - started, result


def with_spread(values, digits=2):
    values = sorted(values)
    middle, least, most = (
        f"{x:,.{digits}f}" for x in (statistics.median(values), values[0], values[-1])
    )
    return f"{middle} ({least} to {most})" if len(values) > 1 else middle


def print_table(title, rows):
    """`rows` maps each label to its cells, by column."""
    columns = list(dict.fromkeys(column for cells in rows.values() for column in cells))
    print(f"\n| {title} | {' | '.join(columns)} |\n|---{'|--:' * len(columns)}|")
    for label, cells in rows.items():
        values = (cells.get(column, "") for column in columns)
        texts = (f"{value:.2f}" if isinstance(value, float) else str(value) for value in values)
        print(f"| {label} | {' | '.join(texts)} |", flush=True)


def family(server):
    process = psutil.Process(server.process.pid)
    return [process, *process.children(recursive=True)]


def megabytes(processes):
    """PSS where the system has it: a page that n processes share counts 1/n for each."""
    total = 0
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            memory = process.memory_full_info()
            total += getattr(memory, "pss", memory.rss)
    return round(total / 1e6)


@contextmanager
def sampling(measure, interval):
    """Yields a list that fills with measurements in the background."""
    samples, done = [], threading.Event()

    def sample():
        while not done.wait(interval):
            samples.append(measure())

    thread = threading.Thread(target=sample)
    thread.start()
    try:
        yield samples
    finally:
        done.set()
        thread.join()
    samples.append(measure())


@contextmanager
def gpu_busy():
    """Yields a list that gets the first NVIDIA GPU's busy share in percent, if there is one."""
    share = []
    if not shutil.which("nvidia-smi"):
        yield share
        return
    query = ["--id=0", "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits"]
    with subprocess.Popen(["nvidia-smi", *query, "-lms", "50"], stdout=subprocess.PIPE) as watcher:
        watcher.stdout.readline()
        try:
            yield share
        finally:
            watcher.terminate()
        # A reading covers about the last fifth of a second, so the first ones show the time before.
        if readings := watcher.stdout.read().split()[4:]:
            share.append(round(statistics.mean(map(float, readings))))


def decode_seconds(proxy):
    return proxy.metric("decode_seconds_total")
