"""Times every way to score the tasks, in one run. Loading is left out, and every cache is cold."""

import statistics
from collections import defaultdict
from contextlib import redirect_stderr
from io import StringIO

import numpy as np
from lm_eval.models.openai_completions import LocalCompletionsAPI

from bench import chart, peers, workloads
from bench.common import arguments, decode_seconds, print_table, timed
from bench.workloads import WINDOW
from proxy.harness.backend import ScoreproxyLM
from tests.support import servers

FORCED = "forced tokens"
ROUTES = {
    "local-completions": lambda url: LocalCompletionsAPI(f"{url}/v1/completions", batch_size=16),
    "backend": lambda url: ScoreproxyLM(url, max_length=WINDOW),
}
MODES = {"": (), " --fast": ("--fast",)}
_SLOW_PEER_SAMPLE = 2


def table():
    """Rounds, by row and task."""
    return defaultdict(lambda: defaultdict(list))


def reduced(rounds, choose):
    return {row: {task: choose(x) for task, x in cells.items()} for row, cells in rounds.items()}


class Race:
    def __init__(self, model, upstream):
        self.model, self.upstream = model, upstream
        self.seconds, self.over_decoding, self.over_distinct = table(), table(), table()
        self._scores = {}

    def record(self, row, workload, seconds, scores):
        """A time counts only for a contestant that computed the same thing."""
        reference = self._scores.setdefault(workload.name, scores)
        error = np.nanmedian(np.abs(np.array(scores) / reference - 1))
        assert error < 0.1, f"{row} gives other scores: {error:.0%} off at the median"
        self.seconds[row][workload.name].append(seconds)

    def ours(self, route, mode, workload):
        row, name = route + mode, workload.name
        with servers.proxy(self.upstream, *MODES[mode]) as proxy, redirect_stderr(StringIO()):
            lm, before = ROUTES[route](proxy.url), decode_seconds(proxy)
            seconds, scores = timed(workload.run, lm)
            self.record(row, workload, seconds, scores)
            self.over_decoding[row][name].append(seconds / (decode_seconds(proxy) - before))
            distinct = workload.distinct(with_last=route != "backend")
            self.over_distinct[row][name].append(proxy.status()["tokens_decoded"] / distinct)

    def round(self, workload, hf):
        """The contestants take turns, so that the machine's drift falls on all alike."""
        name = workload.name
        for mode in MODES:
            for route in ROUTES:
                self.ours(route, mode, workload)
            self.seconds["floor" + mode][name].append(peers.floor(self.model, workload, bool(mode)))
        if not workload.rolling:
            self.record(FORCED, workload, *peers.forced_tokens(self.model, workload))
        if name == "hellaswag":
            self.seconds["llama-perplexity"][name].append(
                peers.llama_perplexity(self.model, workload)
            )
        # It is far behind on multiple choice, where one round says enough.
        if hf and (workload.rolling or name not in self.seconds["hf, float32"]):
            with redirect_stderr(StringIO()):
                self.record("hf, float32", workload, *timed(workload.run, hf))

    def estimate_llama_cpp_server(self, tasks):
        with peers.llama_cpp_server(self.model) as echo:
            for task in (task for task in tasks if not task.rolling):
                sample = [timed(echo, request)[0] for request in task.requests[:_SLOW_PEER_SAMPLE]]
                estimate = statistics.mean(sample) * len(task.requests)
                self.seconds["llama_cpp.server, estimated"][task.name].append(estimate)

    def report(self):
        best = reduced(self.seconds, min)
        speedup = {
            row: {task: best[FORCED][task] / t for task, t in cells.items() if task in best[FORCED]}
            for row, cells in best.items()
        }
        over_floor = {
            "backend" + mode: {
                task: t / best["floor" + mode][task] for task, t in best["backend" + mode].items()
            }
            for mode in MODES
        }
        print_table("Seconds, fastest round", best)
        print_table("Slowest round over fastest", reduced(self.seconds, lambda t: max(t) / min(t)))
        print_table("Speed over forced tokens", speedup)
        print_table("Time over the floor", over_floor)
        print_table(
            "Time over its own llama_decode", reduced(self.over_decoding, statistics.median)
        )
        print_table("Tokens decoded over distinct", reduced(self.over_distinct, max))
        return speedup


def main():
    parser = arguments(__doc__, tasks=True)
    parser.add_argument("--hf", help="the same model for Transformers, to time lm-eval's hf")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--chart", default="speed.svg")
    options = parser.parse_args()

    tasks = list(workloads.load(options.tasks, options.model, workloads.LIMITS))
    hf = options.hf and peers.transformers(options.hf)
    with servers.llama_server(options.model, "-c", 4096) as upstream:
        race = Race(options.model, upstream)
        for number in range(1, options.rounds + 1):
            for workload in tasks:
                print(f"round {number}: {workload.name}", flush=True)
                race.round(workload, hf)
    race.estimate_llama_cpp_server(tasks)
    chart.draw(race.report(), options.chart)


if __name__ == "__main__":
    main()
