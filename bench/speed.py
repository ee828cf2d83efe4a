"""Times every way to score the tasks, in one run. Loading is left out, and every cache is cold."""

import statistics
from collections import defaultdict
from contextlib import ExitStack, redirect_stderr
from functools import partial
from io import StringIO

import numpy as np

from bench import peers, random_blocks, workloads
from bench.common import arguments, decode_seconds, gpu_busy, print_table, timed, with_spread
from proxy.harness.backend import ScoreproxyLM
from scorer.system import usable_cores
from support import servers

BACKEND, FAST, FORCED = "backend", "backend --fast", "forced tokens"
DROP_IN, ONE_BY_ONE = "local-completions", "local-completions, batch 1"
ON_SERVER, DROP_IN_ON_SERVER = "server engine", "local-completions, server engine"
OLD_BACKEND, ON_FILE = "backend, baseline", "backend on the file"
ONE_THREAD, TWO_REPLICAS = "one replica of one thread", "two replicas of one thread"
BASELINE, PERPLEXITY, HF = "the same, baseline", "llama-perplexity", "hf"
RATIOS = [
    *((BACKEND, FAST), (FORCED, BACKEND), (FORCED, DROP_IN), (BACKEND, PERPLEXITY)),
    *((BACKEND, OLD_BACKEND), (ONE_BY_ONE, BASELINE), (HF, BACKEND)),
    *((FORCED, ON_SERVER), (ON_SERVER, BACKEND), (DROP_IN_ON_SERVER, DROP_IN)),
    *((FAST, PERPLEXITY), (ON_FILE, PERPLEXITY), (HF, ON_FILE), (ONE_THREAD, TWO_REPLICAS)),
]
_FEW_NEW_TOKENS = ("mmlu", "truthfulqa")  # where a request of one choice costs most
_ROUNDING = 0.25  # SmolLM2-1.7B in Q4_K_M moves by half of this, at the median on MMLU
_SLOW_PEER_SAMPLE = 2


def table():
    """Rounds, by row and task."""
    return defaultdict(lambda: defaultdict(list))


def reduced(rounds, choose):
    return {row: {task: choose(x) for task, x in cells.items()} for row, cells in rounds.items()}


def distance(scores, reference):
    return float(np.nanmedian(np.abs(np.array(scores) / reference - 1)))


class Race:
    def __init__(self, options, upstream):
        self.options, self.upstream = options, upstream
        self.hf = options.hf and peers.transformers(options.hf)
        self.seconds, self.over_decoding, self.over_distinct = table(), table(), table()
        self.distances, self.busy = table(), table()
        self._scores = {}

    def contestants(self, workload):
        name, model = workload.name, self.options.model
        backend, drop_in = workloads.backend, workloads.drop_in
        yield BACKEND, partial(self.ours, BACKEND, backend)
        yield ON_FILE, self.on_file
        yield FAST, partial(self.ours, FAST, backend, flags=["--fast"])
        yield ON_SERVER, partial(self.on_server, ON_SERVER, backend)
        if checkout := self.options.baseline:
            yield OLD_BACKEND, partial(self.ours, OLD_BACKEND, backend, checkout=checkout)
        if name == "long prompt":
            return
        for count, row in enumerate((ONE_THREAD, TWO_REPLICAS) if self.options.replicas else (), 1):
            settings = {"scorer_threads": 1, "scorer_data_parallel_size": count}
            yield row, partial(self.ours, row, backend, **settings)
        if name == "hellaswag":
            yield PERPLEXITY, partial(peers.llama_perplexity, model)
        if not workload.rolling:
            yield FORCED, partial(peers.forced_tokens, model)
        if self.upstream:
            yield DROP_IN, partial(self.ours, DROP_IN, drop_in)
            yield DROP_IN_ON_SERVER, partial(self.on_server, DROP_IN_ON_SERVER, drop_in)
        if self.upstream and name in _FEW_NEW_TOKENS:
            one_by_one = partial(drop_in, batch_size=1)
            yield ONE_BY_ONE, partial(self.ours, ONE_BY_ONE, one_by_one)
            if checkout:
                yield BASELINE, partial(self.ours, BASELINE, one_by_one, checkout=checkout)
        # It is far behind on multiple choice, where one round says enough.
        if self.hf and (workload.rolling or name not in self.seconds[HF]):
            yield HF, self.on_transformers

    def timed(self, row, workload, lm):
        with gpu_busy() as busy:
            seconds, scores = timed(workload.run, lm)
        if busy:
            self.busy[row][workload.name] += busy
        return seconds, scores

    def on_transformers(self, workload):
        self.hf.loglikelihood(workloads.WARM_UP, disable_tqdm=True)
        seconds, scores = self.timed(HF, workload, self.hf)
        return seconds, None if self.options.hf in random_blocks.SHAPES else scores

    def on_file(self, workload):
        window = workloads.WINDOW if workload.rolling else None
        lm = ScoreproxyLM(pretrained=self.options.model, max_length=window)
        with lm._target._scorer:
            lm.loglikelihood(workloads.WARM_UP, disable_tqdm=True)  # it loads on first use
            return self.timed(ON_FILE, workload, lm)

    def on_server(self, row, client, workload):
        """A llama-server of its own, with the default four slots, so that its cache is cold."""
        model, cores = self.options.model, usable_cores()
        with servers.llama_server(model, "-c", 4096, threads=cores) as upstream:
            return self.ours(row, client, workload, ["--engine", "server"], upstream=upstream)

    def ours(self, row, client, workload, flags=(), checkout=None, upstream=None, **settings):
        upstream = upstream or self.upstream
        env = {"PYTHONPATH": checkout, "PYTHONSAFEPATH": "1"} if checkout else {}
        start = servers.proxy if upstream else servers.scorer_alone
        with start(upstream or self.options.model, *flags, env=env, **settings) as proxy:
            lm, before = client(proxy.url, workload), decode_seconds(proxy)
            seconds, scores = self.timed(row, workload, lm)
            distinct = workload.distinct(with_last=client is not workloads.backend)
            name, decoded = workload.name, proxy.status()["tokens_decoded"]
            if decoding := decode_seconds(proxy) - before:
                self.over_decoding[row][name].append(seconds / decoding)
            self.over_distinct[row][name].append(decoded / distinct)
        return seconds, scores

    def round(self, workload, backwards):
        """The contestants take turns, so that the machine's drift falls on all alike."""
        entered = [c for c in self.contestants(workload) if c[0] not in self.options.skip]
        for row, run in entered[:: -1 if backwards else 1]:
            with redirect_stderr(StringIO()):
                seconds, scores = run(workload)
            if scores:
                self.require_same_scores(row, workload.name, scores)
            self.seconds[row][workload.name].append(seconds)
            print(f"  {row}: {seconds:.2f} s", flush=True)

    def require_same_scores(self, row, task, scores):
        """A time counts only if its scores are near, and far nearer than in another order."""
        reference = self._scores.setdefault(task, scores)
        error, by_chance = distance(scores, reference), distance(scores, np.roll(reference, 1))
        assert error < min(_ROUNDING, by_chance / 2), f"{row} is {error:.0%} off at the median"
        self.distances[row][task].append(100 * error)

    def estimate_llama_cpp_server(self, tasks):
        with peers.llama_cpp_server(self.options.model) as echo:
            for task in (task for task in tasks if task.name in self.seconds[FORCED]):
                sample = [timed(echo, request)[0] for request in task.requests[:_SLOW_PEER_SAMPLE]]
                estimate = statistics.mean(sample) * len(task.requests)
                self.seconds["llama_cpp.server, estimated"][task.name].append(estimate)

    def ratios(self, above, below):
        """Round by round, for each task that both ran."""
        theirs = self.seconds.get(below, {})
        return {
            task: [a / b for a, b in zip(rounds, theirs[task], strict=False)]
            for task, rounds in self.seconds.get(above, {}).items()
            if task in theirs
        }

    def report(self):
        print_table("Seconds, median", reduced(self.seconds, statistics.median))
        ratios = {f"{a} over {b}": cells for a, b in RATIOS if (cells := self.ratios(a, b))}
        print_table("Time, median (least to most)", reduced(ratios, with_spread))
        print_table("Time over its own llama_decode", reduced(self.over_decoding, with_spread))
        print_table("Tokens decoded over distinct", reduced(self.over_distinct, max))
        print_table("Scores off the backend's at the median, %", reduced(self.distances, max))
        if self.busy:
            print_table("GPU busy, %", reduced(self.busy, statistics.median))


def main():
    parser = arguments(__doc__, tasks=True)
    parser.add_argument("--small", action="store_true", help="fewer questions, for a large model")
    parser.add_argument("--scale", type=int, default=1, help="times the questions, for a GPU")
    parser.add_argument("--skip", nargs="+", default=[], metavar="ROW", help="'forced tokens', …")
    parser.add_argument("--only", nargs="+", metavar="TASK", help="mmlu, 'long prompt', …")
    parser.add_argument("--hf", help="the same model or random shape, to time lm-eval's hf")
    parser.add_argument("--llama-cpp-server", action="store_true", help="estimate its time too")
    parser.add_argument("--baseline", help="another checkout, to time beside this one")
    parser.add_argument("--replicas", action="store_true", help="time two beside one")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()

    limits = workloads.SMALL_LIMITS if options.small else workloads.LIMITS
    limits = {name: limit * options.scale for name, limit in limits.items()}
    chosen = options.only or [*limits, "long prompt"]
    limits = {name: limit for name, limit in limits.items() if name in chosen}
    tasks = [*workloads.load(options.tasks, options.model, limits)]
    if "long prompt" in chosen:
        tasks.append(workloads.long_prompt(options.tasks, options.model))
    with ExitStack() as stack:
        is_alone = options.small or {DROP_IN, ONE_BY_ONE} <= set(options.skip)
        upstream = None if is_alone else servers.llama_server(options.model, "-c", 4096)
        race = Race(options, upstream and stack.enter_context(upstream))
        for number in range(options.rounds):
            for workload in tasks:
                print(f"round {number + 1}: {workload.name}", flush=True)
                race.round(workload, backwards=number % 2)
    if options.llama_cpp_server:
        race.estimate_llama_cpp_server(tasks)
    race.report()


if __name__ == "__main__":
    main()
