"""Runs the backend at ten times the usual limits, and on many questions with a small cache."""

from bench import workloads
from bench.common import arguments, decode_seconds, family, megabytes, print_table, sampling, timed
from support import servers

_CACHE = "256 MB"  # the large runs fill it several times over


def measure(model, workload, cache):
    with servers.scorer_alone(model, scorer_cache_size=cache) as proxy:
        lm = workloads.backend(proxy.url, workload)
        loaded = megabytes(family(proxy))
        with sampling(lambda: megabytes(family(proxy)), 2) as memory:
            seconds, _ = timed(workload.run, lm)
        distinct = workload.distinct(with_last=False)
        return {
            "distinct tokens": distinct,
            "decoded over distinct": proxy.status()["tokens_decoded"] / distinct,
            "ms a distinct token": 1000 * seconds / distinct,
            "time over its llama_decode": seconds / decode_seconds(proxy),
            "MB when loaded": loaded,
            "MB at the peak": max(memory),
        }


def main():
    options = arguments(__doc__, tasks=True).parse_args()
    rows = {}
    for name, limit in workloads.LIMITS.items():
        for factor in (1, 10):
            (workload,) = workloads.load(options.tasks, options.model, {name: limit * factor})
            cache = "64 MB" if name == "hellaswag" else _CACHE
            label = f"{name}, limit {limit * factor}, cache {cache}"
            print(label, flush=True)
            rows[label] = measure(options.model, workload, cache)
    print_table("Run", rows)


if __name__ == "__main__":
    main()
