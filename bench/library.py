"""The library: its speed beside the HTTP backend, and what it holds over many pairs and rounds."""

import gc
import statistics
import threading

import psutil

from bench import workloads
from bench.common import arguments, megabytes, print_table, sampling, timed
from bench.workloads import WINDOW
from proxy.harness.backend import ScoreproxyLM
from scorer import Scorer
from support import models, servers

_ROUNDS = 20
_WARM_UP = [("Warm", " up")]


def on_file(model, workload):
    lm = ScoreproxyLM(pretrained=model, max_length=WINDOW)
    list(lm._target.score(_WARM_UP, WINDOW))  # loading is left out, as for the proxy
    result = timed(workload.run, lm)
    lm.close()
    return result


def over_http(model, workload):
    with servers.scorer_alone(model) as proxy:
        lm = ScoreproxyLM(proxy.url, max_length=WINDOW)
        list(lm._target.score(_WARM_UP, WINDOW))
        return timed(workload.run, lm)


def beside_http(options):
    rows = {}
    limits = {name: workloads.LIMITS[name] for name in options.only}
    for workload in workloads.load(options.tasks, options.model, limits):
        ratios = []
        for number in range(options.rounds):
            order = (on_file, over_http) if number % 2 else (over_http, on_file)
            runs = {way: way(options.model, workload) for way in order}
            assert runs[on_file][1] == runs[over_http][1], "the two give other values"
            ratios.append(runs[on_file][0] / runs[over_http][0])
        spread = {"median": statistics.median(ratios), "least": min(ratios), "most": max(ratios)}
        rows[workload.name] = {"requests, all equal": len(workload.requests)} | spread
    print_table("Time on a file over HTTP", rows)


def ourselves():
    process = psutil.Process()
    return [process, *process.children(recursive=True)]


def rounds(model):
    rows = {}
    for number in range(1, _ROUNDS + 1):
        with Scorer(model) as scorer:
            scorer.score([(f"Round {number}", " is over")] * 50)
        del scorer
        gc.collect()
        if number in (1, 2, _ROUNDS // 2, _ROUNDS):
            rows[f"after round {number}"] = {
                "MB": megabytes(ourselves()),
                "threads": threading.active_count(),
                "files": psutil.Process().num_fds(),
                "children": len(ourselves()) - 1,
            }
    print_table("Open, score and close", rows)


def many_pairs():
    """On the tests' tiny model, since only memory counts here."""
    rows, preamble = {}, "Answer with one letter. " * 20
    for count in (10_000, 100_000):
        pairs = [(f"{preamble}Question {n // 4}:", f" {'ABCD'[n % 4]}") for n in range(count)]
        with Scorer(models.path("tiny"), cache_size="8 MB") as scorer:
            loaded = megabytes(ourselves())
            with sampling(lambda: megabytes(ourselves()), 1) as memory:
                seconds, _ = timed(scorer.score, pairs)
        rows[f"{count:,} pairs"] = {"MB added at the peak": max(memory) - loaded, "s": seconds}
    print_table("Memory", rows)


def main():
    parser = arguments(__doc__, tasks=True)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=workloads.LIMITS, default=workloads.LIMITS)
    options = parser.parse_args()
    rounds(options.model)
    many_pairs()
    beside_http(options)


if __name__ == "__main__":
    main()
