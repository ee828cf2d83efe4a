"""Times pass-through and a 3-token score while heavy requests are refused or served.

Fails if either takes over 250 ms at the 99th percentile, or if the proxy keeps their memory."""

import argparse
import asyncio
import random
import signal
import sys
import time

import aiohttp
import numpy as np

from bench import heavy
from bench.common import family, print_table
from support import models, servers
from support.texts import STORY

_TARGET_MS = 250
_KEPT_MB = 20
_INTERVAL = 0.04
_SETTLING = 1.5
_WORDS = sorted({word for word in STORY.split() if word.isalpha() and len(word) < 5})


class Probes:
    """They start on a schedule, so that a stall counts once for each probe that meets it."""

    def __init__(self, session, proxy):
        self._session, self._random = session, random.Random(0)
        self._process = family(proxy)[0]

    def megabytes(self):
        return round(self._process.memory_info().rss / 1e6)

    async def milliseconds(self, method, path, body=None, status=200):
        started = time.perf_counter()
        async with self._session.request(method, path, json=body) as response:
            await response.read()
        assert response.status == status, (path, response.status)
        return 1000 * (time.perf_counter() - started)

    async def during(self, work):
        passing, scoring, peak, task = [], [], 0, asyncio.create_task(work)
        while not task.done():
            body = heavy.ECHO | {"prompt": " ".join(self._random.sample(_WORDS, 3))}
            passing.append(asyncio.create_task(self.milliseconds("GET", "/v1/models")))
            scoring.append(asyncio.create_task(self.milliseconds("POST", "/v1/completions", body)))
            peak = max(peak, self.megabytes())
            await asyncio.sleep(_INTERVAL)
        await asyncio.wait([*passing, *scoring])
        row = {"each, s": task.result(), "probes": len(passing)}
        for name, probes in (("pass-through", passing), ("score", scoring)):
            times = [probe.result() for probe in probes]
            row[f"{name} p99, ms"] = round(np.percentile(times, 99))
            row[f"{name} max, ms"] = round(max(times))
        await asyncio.sleep(_SETTLING)
        return row | {"peak, MB": peak, "after, MB": self.megabytes()}


async def repeated(action, seconds):
    """Returns the time that it took once."""
    started, count = time.monotonic(), 0
    while time.monotonic() - started < seconds:
        await asyncio.wait_for(action(), 120)
        count += 1
    return (time.monotonic() - started) / count


async def frozen(probes, upstream):
    asked = {"/health": 504, "/scoreproxy/status": 200, "/scoreproxy/metrics": 200}
    upstream.process.send_signal(signal.SIGSTOP)
    try:
        calls = (probes.milliseconds("GET", path, status=code) for path, code in asked.items())
        return dict(zip(asked, map(round, await asyncio.gather(*calls)), strict=True))
    finally:
        upstream.process.send_signal(signal.SIGCONT)


async def measure(proxy, seconds, only):
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=1)
    async with aiohttp.ClientSession(proxy.url, connector=connector) as session:
        probes, rows = Probes(session, proxy), {}
        inputs = heavy.Heavy(session, proxy.port).inputs
        for label, action in {"Nothing": lambda: asyncio.sleep(seconds), **inputs}.items():
            if label == "Nothing" or only in label:
                rows[label] = await probes.during(repeated(action, seconds))
                print(label, rows[label], file=sys.stderr)
        print_table("Beside", rows)
        print_table("llama-server frozen", {"ms": await frozen(probes, proxy.upstream)})
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", help="a GGUF; by default the tests' tiny one")
    parser.add_argument("--seconds", type=float, default=5, help="for each input")
    parser.add_argument("--only", default="", help="the inputs whose label holds this")
    options = parser.parse_args()
    model = options.model or models.path("tiny")
    with servers.pair(model, scorer_threads=1, **heavy.SETTINGS) as proxy:
        rows = asyncio.run(measure(proxy, options.seconds, options.only))
    problems = []
    for label, row in rows.items():
        if max(row["pass-through p99, ms"], row["score p99, ms"]) > _TARGET_MS:
            problems.append(f"{label}: others waited")
        if row["after, MB"] > rows["Nothing"]["after, MB"] + _KEPT_MB:
            problems.append(f"{label}: memory was kept")
    print("\n" + ("\n".join(problems) or "No failures."))
    sys.exit(bool(problems))


if __name__ == "__main__":
    main()
