"""Times every way to score the tasks, in one run. Loading is left out, and every cache is cold."""

import argparse
import statistics
from collections import defaultdict
from contextlib import redirect_stderr
from io import StringIO

import numpy as np
from lm_eval.models.openai_completions import LocalCompletionsAPI

from bench import chart, peers, workloads
from bench.peers import timed
from proxy.harness.backend import ScoreproxyLM
from tests.support import servers

FORCED = "forced tokens"
_SLOW_PEER_SAMPLE = 2
_WINDOW = workloads.WINDOW
ROUTES = {
    "local-completions": lambda url: LocalCompletionsAPI(f"{url}/v1/completions", batch_size=16),
    "backend": lambda url: ScoreproxyLM(url, max_length=_WINDOW),
}


def through_proxy(upstream, route, workload, *flags, **settings):
    """The seconds, the scores and the proxy's status."""
    with servers.proxy(upstream, *flags, **settings) as proxy, redirect_stderr(StringIO()):
        seconds, scores = timed(workload.run, ROUTES[route](proxy.url))
        return seconds, scores, proxy.status()


def time_task(options, upstream, workload, seconds, decoded):
    """One round. The contestants take turns, so that the machine's drift falls on all alike."""
    name, model, reference = workload.name, options.model, None
    for mode, flags in (("", ()), (" --fast", ("--fast",))):
        for route in ROUTES:
            elapsed, scores, status = through_proxy(upstream, route, workload, *flags)
            seconds[route + mode][name].append(elapsed)
            decoded[route + mode][name] = status["tokens_decoded"]
            reference = reference or scores
            check_agreement(route + mode, scores, reference)
        seconds["floor" + mode][name].append(peers.floor(model, workload, bool(flags)))
    if not workload.rolling:
        elapsed, scores = peers.forced_tokens(model, workload)
        seconds[FORCED][name].append(elapsed)
        check_agreement(FORCED, scores, reference)
    if name == "hellaswag":
        seconds["llama-perplexity"][name].append(peers.llama_perplexity(model, workload))
    return reference


def check_agreement(contestant, scores, reference):
    """A time counts only for a contestant that computed the same thing."""
    error = np.nanmedian(np.abs(np.array(scores) / reference - 1))
    assert error < 0.1, f"{contestant} gives other scores: {error:.0%} off at the median"


def time_slow_peers(options, tasks, references, seconds):
    from lm_eval.models.huggingface import HFLM

    if options.hf:
        lm = HFLM(options.hf, device="cpu", dtype="float32", batch_size=4, max_length=_WINDOW)
        for workload in tasks:
            with redirect_stderr(StringIO()):
                elapsed, scores = timed(workload.run, lm)
            check_agreement("hf", scores, references[workload.name])
            seconds["hf, float32"][workload.name].append(elapsed)
    with peers.llama_cpp_server(options.model) as echo:
        for workload in (task for task in tasks if not task.rolling):
            sample = [timed(echo, request)[0] for request in workload.requests[:_SLOW_PEER_SAMPLE]]
            estimate = statistics.mean(sample) * len(workload.requests)
            seconds["llama_cpp.server (estimate)"][workload.name].append(estimate)


def print_table(title, names, rows):
    print(f"\n| {title} | {' | '.join(names)} |\n|---{'|--:' * len(names)}|")
    for label, cells in rows.items():
        print(f"| {label} | {' | '.join(cells.get(name, '') for name in names)} |")


def report(tasks, seconds, decoded):
    names = [task.name for task in tasks]
    median = {
        row: {name: statistics.median(times) for name, times in cells.items()}
        for row, cells in seconds.items()
    }
    speedup = {
        row: {name: median[FORCED][name] / t for name, t in cells.items() if name in median[FORCED]}
        for row, cells in median.items()
    }
    backends = {mode: median["backend" + mode] for mode in ("", " --fast")}
    over_floor = {
        "backend" + mode: {name: t / median["floor" + mode][name] for name, t in cells.items()}
        for mode, cells in backends.items()
    }
    shares = {
        route: {t.name: decoded[route][t.name] / t.distinct(route != "backend") for t in tasks}
        for route in ROUTES
    }
    tables = {
        "Seconds": median,
        "Speed, as a multiple of forced tokens": speedup,
        "Time, as a multiple of the floor": over_floor,
        "Tokens decoded, as a multiple of the distinct ones": shares,
    }
    for title, rows in tables.items():
        text = {row: {n: f"{v:.2f}" for n, v in cells.items()} for row, cells in rows.items()}
        print_table(title, names, text)
    spreads = [max(t) / min(t) for cells in seconds.values() for t in cells.values() if len(t) > 1]
    if spreads:
        print(f"\nSlowest over fastest round: {statistics.median(spreads):.2f} at the median")
    return speedup


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", help="a folder with the lm-eval tasks local_hellaswag, …")
    parser.add_argument("model", help="a GGUF")
    parser.add_argument("--hf", help="the same model for Transformers, to time lm-eval's hf")
    parser.add_argument("--rounds", type=int, default=3, help="the median is reported")
    parser.add_argument("--chart", default="speed.svg")
    options = parser.parse_args()

    tasks = list(workloads.load(options.tasks, options.model, workloads.LIMITS))
    seconds, decoded = defaultdict(lambda: defaultdict(list)), defaultdict(dict)
    references = {}
    with servers.llama_server(options.model, "-c", 4096) as upstream:
        for round in range(1, options.rounds + 1):
            for workload in tasks:
                print(f"round {round}: {workload.name}", flush=True)
                references[workload.name] = time_task(options, upstream, workload, seconds, decoded)
    time_slow_peers(options, tasks, references, seconds)
    chart.draw(report(tasks, seconds, decoded), options.chart)


if __name__ == "__main__":
    main()
