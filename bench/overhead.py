"""What the proxy costs: pass-through, loop lag, and generation with logprobs."""

import http.client
import json
import statistics
import subprocess
import sys
import tempfile
import time

import numpy as np

from bench.common import arguments, print_table, timed
from scorer.system import usable_cores
from support import servers
from support.texts import STORY

# It is put in front of a process through sitecustomize, so the product carries no hooks.
_LAG_METER = """
import asyncio, os, sys, time
if any(word.endswith("/scoreproxy") for word in sys.orig_argv):
    run = asyncio.run
    async def meter():
        with open(os.environ["LAG_FILE"], "w", buffering=1) as file:
            while True:
                started = time.perf_counter()
                await asyncio.sleep(0.005)
                print(time.time(), time.perf_counter() - started - 0.005, file=file)
    async def metered(main):
        task = asyncio.create_task(meter())
        return await main
    asyncio.run = lambda main: run(metered(main))
"""


def interleaved(servers_, method, path, body, count):
    """For each server, the seconds of the same request, taken in turns on open connections."""
    connections = [http.client.HTTPConnection("127.0.0.1", server.port) for server in servers_]

    def ask(connection):
        connection.request(method, path, body and json.dumps(body).encode())
        response = connection.getresponse()
        assert response.read() and response.status == 200

    return np.array(
        [[timed(ask, connection)[0] for connection in connections] for _ in range(count)]
    ).T


def relay_costs(proxy):
    both, rows = (proxy.upstream, proxy), {}
    generation = {"prompt": STORY[:120], "max_tokens": 64, "temperature": 0, "logprobs": 5}
    streamed = generation | {"stream": True}
    for label, *request in [
        ("GET /v1/models", "GET", "/v1/models", None, 2000),
        ("POST /tokenize", "POST", "/tokenize", {"content": STORY}, 2000),
        ("64 tokens, logprobs 5", "POST", "/v1/completions", generation, 25),
        ("the same, streamed", "POST", "/v1/completions", streamed, 40),
        (
            "streamed, no logprobs (relayed)",
            "POST",
            "/v1/completions",
            streamed | {"logprobs": None},
            40,
        ),
    ]:
        direct, proxied = interleaved(both, *request)
        rows[label] = {
            "direct, ms": 1000 * statistics.median(direct),
            "added, ms": 1000 * statistics.median(proxied - direct),
            "ratio": statistics.median(proxied / direct),
        }
    print_table("Median", rows)
    print("\ntokens_decoded afterwards:", proxy.status()["tokens_decoded"])


def loop_lag(upstream):
    """Eight clients keep the scorer busy, with replies of 128,000 entries each."""
    client = (
        "import requests, sys, time, random\n"
        "end = time.time() + 30\n"
        "while time.time() < end:\n"
        "    prompts = [[700] * 330 + random.sample(range(700, 30000), 3) for _ in range(64)]\n"
        "    body = dict(prompt=prompts, echo=True, logprobs=5, max_tokens=1, temperature=0)\n"
        "    assert requests.post(sys.argv[1], json=body).ok\n"
    )
    with tempfile.TemporaryDirectory() as folder:
        env = servers.preloaded(folder, _LAG_METER) | {"LAG_FILE": f"{folder}/lag"}
        with servers.proxy(upstream, env=env) as proxy:
            command = [sys.executable, "-c", client, f"{proxy.url}/v1/completions"]
            started, clients = time.time(), [subprocess.Popen(command) for _ in range(8)]
            assert not any(process.wait() for process in clients)
        stamps, lags = np.loadtxt(f"{folder}/lag").T
    points = np.percentile(1000 * lags[stamps > started], [50, 99, 100])
    print_table(
        "Loop lag, ms",
        {"scoring flat out": dict(zip(("median", "p99", "max"), points, strict=True))},
    )


def main():
    model = arguments(__doc__).parse_args().model
    with servers.llama_server(model, threads=usable_cores()) as upstream:
        with servers.proxy(upstream) as proxy:
            relay_costs(proxy)
        loop_lag(upstream)


if __name__ == "__main__":
    main()
