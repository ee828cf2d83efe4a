"""Tokens decoded by two replicas behind HAProxy: hashing on the body, beside round-robin."""

from contextlib import ExitStack, redirect_stderr
from io import StringIO

from lm_eval.models.openai_completions import LocalCompletionsAPI

from bench import workloads
from bench.common import arguments, print_table
from support import haproxy, servers

# Replicas, round-robin, and requests in flight.
SETUPS = {
    "one replica": (1, False, 16),
    "two, hashed, 16 in flight": (2, False, 16),
    "two, round-robin, 16 in flight": (2, True, 16),
    "two, hashed, 4 in flight": (2, False, 4),
    "two, round-robin, 4 in flight": (2, True, 4),
}


def run(model, workload, count, round_robin, in_flight):
    with ExitStack() as stack:
        replicas = [
            stack.enter_context(servers.scorer_alone(model, scorer_threads=1)) for _ in range(count)
        ]
        front = (
            stack.enter_context(haproxy.balancer(replicas, round_robin))
            if count > 1
            else replicas[0]
        )
        with redirect_stderr(StringIO()):
            scores = workload.run(
                LocalCompletionsAPI(f"{front.url}/v1/completions", num_concurrent=in_flight)
            )
        return scores, sum(replica.status()["tokens_decoded"] for replica in replicas)


def main():
    options = arguments(__doc__, tasks=True).parse_args()
    limits = {name: limit for name, limit in workloads.LIMITS.items() if name != "wikitext"}
    rows = {label: {} for label in SETUPS}
    for workload in workloads.load(options.tasks, options.model, limits):
        results = {label: run(options.model, workload, *setup) for label, setup in SETUPS.items()}
        for label, (scores, decoded) in results.items():
            assert scores == results["one replica"][0], f"{label} gave other scores"
            rows[label][workload.name] = decoded
    print_table("Tokens decoded", rows)


if __name__ == "__main__":
    main()
