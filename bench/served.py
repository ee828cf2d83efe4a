"""Whether the scorer follows llama-server's cache, read and probed, and how soon it is ready."""

import argparse
import re
import statistics
import tempfile
import time

from bench import models
from bench.common import print_table
from scorer.system import usable_cores
from support import servers

_KINDS = ("Q8_0", "Q4_K_M")
_CACHES = ("f16", "q8_0", "q4_0")
_PROBED = re.compile(r"differ by ([\d.]+), and this model's rounding is ([\d.]+\d)")


def llama_server(model, *flags, **options):
    return servers.llama_server(model, "-c", 1024, *flags, threads=usable_cores(), **options)


def outcome(upstream, *flags):
    """The engine that scores, its cache if it is the local one, and what the probe measured."""
    # --fast leaves out the check of repeatability, which has no part in this.
    with servers.proxy(upstream, "--fast", *flags, wait=None) as proxy:
        response = proxy.post(
            "/scoreproxy/score", {"items": [{"context": "a", "continuations": ["b"]}]}
        )
        if not response.ok:
            return f"**{response.status_code}**"
        status, probed = proxy.status(), _PROBED.search(proxy.log)
        if status["engine"] == "server":
            return "server"
        assert status["settings_source"] == ("probed" if probed else "read")
        found = "/".join(dict.fromkeys(status["settings"].values()))
        return f"{found} ({float(probed[1]) / float(probed[2]):.1f})" if probed else found


def caches(names):
    rows = {}
    for name in names:
        for kind in _KINDS:
            cells = rows[f"{name} {kind}"] = {}
            for cache in _CACHES:
                with llama_server(
                    models.path(name, kind), "-ctk", cache, "-ctv", cache
                ) as upstream:
                    cells[f"{cache}, read"] = outcome(upstream)
                    with servers.tunnel(upstream) as url:
                        cells[f"{cache}, probed"] = outcome(url)
            print(name, kind, cells, flush=True)
    print_table("Served", rows)

    instruct, base = models.path("135M-Instruct", "Q8_0"), models.path("135M", "Q8_0")
    cells = {}
    for cache in _CACHES:
        with llama_server(instruct, "-ctk", cache, "-ctv", cache) as upstream:
            cells[f"{cache}, read"] = outcome(upstream, "--model", base)
            with servers.tunnel(upstream) as url:
                cells[f"{cache}, probed"] = outcome(url, "--model", base)
    print_table("Served", {"135M Instruct, while the scorer has the base": cells})


def seconds_until_ready(start):
    started = time.perf_counter()
    with start() as server:
        servers.wait_until(lambda: server.get("/health").ok, 900)
        return time.perf_counter() - started


def starts(model, rounds):
    """The file is in the page cache throughout."""
    times = {"llama-server": [], "first start": [], "second start": []}
    with llama_server(model) as upstream:
        for _ in range(rounds):
            times["llama-server"].append(seconds_until_ready(lambda: llama_server(model)))
            with tempfile.TemporaryDirectory() as cache:
                env = {"XDG_CACHE_HOME": cache}
                for row in ("first start", "second start"):
                    times[row].append(
                        seconds_until_ready(
                            lambda env=env: servers.proxy(upstream, wait=None, env=env)
                        )
                    )
    summaries = {"median": statistics.median, "least": min, "most": max}
    print_table(
        "Seconds until ready",
        {row: {k: f(t) for k, f in summaries.items()} for row, t in times.items()},
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["caches", "starts"])
    parser.add_argument("--models", nargs="+", choices=models.NAMES, default=models.NAMES)
    parser.add_argument("--started", choices=models.SMOLLM2, default="1.7B", help="in Q4_K_M")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if options.part == "caches":
        caches(options.models)
    else:
        starts(models.path(options.started, "Q4_K_M"), options.rounds)


if __name__ == "__main__":
    main()
