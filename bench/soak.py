"""64 clients on loopback mix scoring, streamed chat, hang-ups and bad input while the scorer is
killed ten times. Fails on a wrong score, a hung request, a failed pass-through, or growth."""

import asyncio
import os
import random
import signal
import statistics
import sys
import time
from collections import Counter

import aiohttp

from bench.common import arguments, family, megabytes, print_table, sampling
from tests.support import servers
from tests.support.texts import prompt_tree

_CLIENTS, _KILLS, _HUNG_AFTER = 64, 10, 120
_ECHO = {"echo": True, "logprobs": 1, "max_tokens": 0}
_CHAT = {"messages": [{"role": "user", "content": "Hi"}], "stream": True, "ignore_eos": True}
_BAD = [
    {"prompt": ""},
    {"prompt": [-1]},
    {"prompt": [700] * 9999},
    {"prompt": "a", "logprobs": "x"},
]


class Soak:
    def __init__(self, proxy, seconds):
        self.proxy, self.counts, self.failures = proxy, Counter(), Counter()
        self._prompts = prompt_tree(0, 150, 12)
        self._expected = [proxy.scores(ids, cache_prompt=False) for ids in self._prompts]
        self._seconds = seconds

    async def echo(self, generator):
        index = generator.randrange(len(self._prompts))
        reply = await self._scored("/v1/completions", _ECHO | {"prompt": self._prompts[index]})
        assert reply["choices"][0]["logprobs"]["token_logprobs"][1:] == self._expected[index]

    async def score(self, generator):
        index = generator.randrange(len(self._prompts))
        ids = self._prompts[index]
        item = {"context": ids[:-1], "continuations": [ids[-1:]]}
        reply = await self._scored("/scoreproxy/score", {"items": [item]})
        assert reply["results"][0][0]["logprob"] == self._expected[index][-1]

    async def _scored(self, path, body):
        for _ in range(5):
            async with self._session.post(path, json=body) as response:
                if response.status != 503:
                    response.raise_for_status()
                    return await response.json()
                self.counts["503 with Retry-After"] += 1
                await asyncio.sleep(int(response.headers["Retry-After"]))
        raise RuntimeError("the scorer stayed unavailable")

    async def chat(self, generator):
        body = _CHAT | {"max_tokens": 4}
        async with self._session.post("/v1/chat/completions", json=body) as response:
            assert response.status == 200 and (await response.read()).endswith(b"data: [DONE]\n\n")

    async def hang_up(self, generator):
        fresh = generator.choices(range(700, 30000), k=200)
        path, body = generator.choice(
            [("/v1/chat/completions", _CHAT), ("/v1/completions", _ECHO | {"prompt": fresh})]
        )
        try:
            async with asyncio.timeout(generator.uniform(0.01, 0.5)):
                async with self._session.post(path, json=body) as response:
                    await response.read()
        except TimeoutError:
            pass

    async def bad_input(self, generator):
        async with self._session.post("/v1/completions", json=_ECHO | generator.choice(_BAD)) as r:
            assert r.status == 400

    async def _client(self, seed, end):
        generator = random.Random(seed)
        actions = [self.echo, self.score, self.chat, self.hang_up, self.bad_input]
        while time.monotonic() < end:
            (action,) = generator.choices(actions, [4, 4, 1, 1, 1])
            self.counts[action.__name__] += 1
            try:
                await asyncio.wait_for(action(generator), _HUNG_AFTER)
            except Exception as error:
                self.failures[f"{action.__name__}: {error!r}"[:200]] += 1

    async def _kill(self):
        for _ in range(_KILLS):
            await asyncio.sleep(self._seconds / (_KILLS + 1))
            while not (pid := (await asyncio.to_thread(self.proxy.status))["scorer_pid"]):
                await asyncio.sleep(0.1)
            os.kill(pid, signal.SIGKILL)

    async def run(self):
        end = time.monotonic() + self._seconds
        connector = aiohttp.TCPConnector(limit=0)
        async with aiohttp.ClientSession(self.proxy.url, connector=connector) as self._session:
            await asyncio.gather(self._kill(), *(self._client(n, end) for n in range(_CLIENTS)))


def footprint(proxy):
    time.sleep(3)  # idle connections close
    process, *children = family(proxy)
    return {"open files": process.num_fds(), "child processes": len(children)}


def main():
    parser = arguments(__doc__)
    parser.add_argument("--seconds", type=int, default=600)
    options = parser.parse_args()
    # One thread for each half, since both are busy all the time.
    with servers.pair(options.model, scorer_cache_size="16 MB", scorer_threads=1) as proxy:
        assert proxy.status()["repeatable"], "scores are compared bit for bit"
        soak = Soak(proxy, options.seconds)
        before = footprint(proxy)
        with sampling(
            lambda: (megabytes(family(proxy)[:1]), megabytes(family(proxy))), 1
        ) as memory:
            asyncio.run(soak.run())
        after, restarts = footprint(proxy), proxy.status()["scorer_restarts"]
        tracebacks = proxy.log.count("Traceback")
    fifth = len(memory) // 5
    for row, part in ((before, memory[fifth : 2 * fifth]), (after, memory[-fifth:])):
        row["proxy, MB"] = round(statistics.median(own for own, _ in part))
        row["with children, peak MB"] = max(whole for _, whole in part)
    print_table("Requests", {"count": soak.counts | Counter({"scorer restarts": restarts})})
    print_table("Footprint", {"early": before, "late": after})
    problems = [f"{count} x {failure}" for failure, count in soak.failures.items()]
    problems += [f"{name} grew" for name in before if after[name] > 1.05 * before[name]]
    problems += ["tracebacks in the log"] * bool(tracebacks)
    print("\n" + ("\n".join(problems) or "No failures."))
    sys.exit(bool(problems))


if __name__ == "__main__":
    main()
