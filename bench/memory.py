"""What the sidecar adds in memory (PSS) after scoring 500 tokens, with and without repacking."""

import argparse
from pathlib import Path

from bench.common import family, megabytes, print_table, timed
from support import servers
from support.servers import wait_until
from support.texts import random_ids


def measure(model, repack):
    flags = () if repack else ("--no-repack",)
    settings = {"scorer_repack": repack, "scorer_cache_size": 0, "scorer_idle_timeout": 4}
    with servers.llama_server(model, *flags) as upstream:
        upstream.complete(random_ids(0, 500), max_tokens=1)
        alone = megabytes(family(upstream))
        with servers.proxy(upstream, **settings) as proxy:
            seconds, _ = timed(proxy.scores, random_ids(1, 500))
            loaded = megabytes(family(upstream) + family(proxy))
            wait_until(lambda: proxy.status()["scorer_pid"] is None and len(family(proxy)) == 2)
            unloaded = megabytes(family(upstream) + family(proxy))
    return {
        "llama-server alone": alone,
        "the sidecar adds": loaded - alone,
        "with the scorer unloaded": unloaded - alone,
        "tokens/s": round(500 / seconds),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", help="GGUFs")
    rows = {
        f"{Path(model).stem}, repack {'on' if repack else 'off'}": measure(model, repack)
        for model in parser.parse_args().models
        for repack in (True, False)
    }
    print_table("MB", rows)


if __name__ == "__main__":
    main()
