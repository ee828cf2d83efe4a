"""Sends many large bodies at once. Fails if one gets no answer, or if they exceed their memory."""

import argparse
import json
import sys

from bench.common import family, print_table, sampling, timed
from support import models, servers
from support.replies import E, in_parallel

_KINDS = {
    "Passed through": ("/v1/completions", {"prompt": "a", "max_tokens": 1}),
    "Scored": ("/v1/completions", E | {"prompt": "a b", "max_tokens": 0}),
}


def megabytes(processes):
    return round(sum(p.memory_info().rss for p in processes if p.is_running()) / 1e6)


def measure(proxy, path, body, clients):
    own = family(proxy)[:1]
    resting, rest = family(proxy), megabytes(own)

    def held():
        workers = [process for process in family(proxy) if process not in resting]
        return megabytes(own) - rest, megabytes(workers)

    def send(_):
        return proxy.post(path, data=body).status_code

    with sampling(held, 0.01) as samples:
        seconds, statuses = timed(in_parallel, send, range(clients), clients)
    return {
        "answered": statuses.count(200),
        "seconds": seconds,
        "the proxy's growth, MB": max(own for own, _ in samples),
        "its workers, MB": max(workers for _, workers in samples),
        "both at once, MB": max(map(sum, samples)),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, default=40)
    parser.add_argument("--size", type=int, default=50, help="of each body, in MB")
    parser.add_argument("--limit", type=int, default=1073, help="limits.body_memory, in MB")
    options, rows = parser.parse_args(), {}
    for label, (path, fields) in _KINDS.items():
        body = json.dumps(fields | {"user": "a" * options.size * 10**6}).encode()
        with servers.pair(models.path("tiny"), limits_body_memory=f"{options.limit} MB") as proxy:
            rows[label] = measure(proxy, path, body, options.clients)
    print_table(f"{options.clients} bodies of {options.size} MB", rows)
    sys.exit(
        any(
            row["answered"] < options.clients or row["both at once, MB"] > options.limit
            for row in rows.values()
        )
    )


if __name__ == "__main__":
    main()
