"""How well the engine feeds a device: this machine's GPU or, with --rpc, a ggml-rpc-server here.

It runs the engine in this process, so the routes and the tokenizer are left out.
"""

import time
from collections import Counter
from contextlib import ExitStack, closing

import llama_cpp

from bench import workloads
from bench.common import arguments, gpu_busy, print_table, timed
from scorer.engine.tree import stop_full_collections
from scorer.llama import ggml
from scorer.llama.loading import LoadedScorer
from scorer.options import ScorerOptions, ScorerSettings
from scorer.work import Work
from support import servers

_WAITING = ("llama_synchronize", "read_tensor")
_COPYING = ("llama_state_seq_get_data_ext", "llama_state_seq_set_data_ext")
calls, seconds = Counter(), Counter()


def count(name):
    module = llama_cpp if name.startswith("llama_") else ggml
    function = getattr(module, name)

    def counted(*values):
        started = time.perf_counter()
        result = function(*values)
        calls[name] += 1
        seconds[name] += time.perf_counter() - started
        return result

    setattr(module, name, counted)


def measure(engine, workload):
    calls.clear()
    seconds.clear()
    before, distinct = engine.tokens_decoded, workload.distinct(with_last=False)
    with gpu_busy() as busy:
        total, results = timed(engine.run, Work(workload.spans, bulk=True, ranks=False))
    questions = len({request.doc_id for request in workload.requests})
    waiting = sum(seconds[name] for name in _WAITING)
    outside = total - seconds["llama_decode"] - waiting
    return {
        "Seconds": total,
        "Distinct tokens a second": round(distinct / total),
        "Distinct tokens a batch": round(distinct / calls["llama_decode"]),
        "Tokens decoded over distinct, without padding": (engine.tokens_decoded - before)
        / distinct,
        "Copies to or from the host, a question": sum(calls[name] for name in _COPYING) / questions,
        "Share of the time in llama_decode's call": seconds["llama_decode"] / total,
        "Share of the time in waiting for the device": waiting / total,
        "All else, µs a scored token": 1e6 * outside / sum(len(r.scores) for r in results),
        "GPU busy, %": busy[0] if busy else "",
        "Sum of the scores": f"{sum(result.scores.logprob for result in results):.5f}",
    }


def main():
    parser = arguments(__doc__, tasks=True)
    parser.add_argument("--scale", type=int, default=10, help="times the usual questions")
    parser.add_argument("--only", nargs="+", default=["hellaswag", "mmlu", "truthfulqa"])
    parser.add_argument("--batch-sizes", nargs="+", type=int, default=[0], help="0 is the default")
    parser.add_argument("--rpc", action="store_true", help="the counts hold, and the times do not")
    options = parser.parse_args()
    limits = {name: options.scale * workloads.LIMITS[name] for name in options.only}
    tasks = list(workloads.load(options.tasks, options.model, limits))
    for name in ("llama_decode", *_WAITING, *_COPYING):
        count(name)
    stop_full_collections()
    with ExitStack() as stack:
        given = {"rpc": stack.enter_context(servers.rpc_server()).endpoint} if options.rpc else {}
        for size in options.batch_sizes:
            settings = ScorerSettings(**given, **{"batch_size": size} if size else {})
            load_seconds, scorer = timed(LoadedScorer, ScorerOptions.of(options.model, settings))
            with closing(scorer._model), closing(scorer.decoder) as decoder:
                columns = {task.name: measure(scorer.engine, task) for task in tasks}
            labels = columns[tasks[0].name]
            rows = {label: {task: x[label] for task, x in columns.items()} for label in labels}
            title = f"{decoder.batch_size} tokens, {decoder.sequences} sequences"
            print_table(f"{title}, loaded in {load_seconds:.1f} s", rows)


if __name__ == "__main__":
    main()
