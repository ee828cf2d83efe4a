"""64 clients on loopback mix scoring, streamed chat with and without logprobs, hang-ups and bad
input. One more sends the heavy requests, the scorer is killed ten times, and llama-server is frozen
five times. Fails on a wrong score, a hung request, a failed pass-through, or growth."""

import asyncio
import itertools
import json
import os
import random
import signal
import sys
import time
from collections import Counter
from contextlib import suppress

import aiohttp
import psutil

from bench import heavy
from bench.common import arguments, family, megabytes, print_table, sampling
from bench.heavy import ECHO
from support import servers
from support.replies import chat_entries, spelled
from support.texts import prompt_tree

_CLIENTS, _HUNG_AFTER = 64, 120
_ROUNDS = 5  # each has two kills and a freeze
_SPELLED = "So 🦔 東京"  # llama-server hides some of its tokens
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
        self._seconds, self._seeds = seconds, itertools.count()

    async def echo(self, generator):
        index = generator.randrange(len(self._prompts))
        reply = await self._scored("/v1/completions", ECHO | {"prompt": self._prompts[index]})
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
        # Some builds of llama-server fail on a random model's stray bytes.
        await self._streamed(_CHAT | {"max_tokens": 4, "grammar": "root ::= [a-z ]+"})

    async def _streamed(self, body):
        async with self._session.post("/v1/chat/completions", json=body) as response:
            data = await response.read()
        assert data.endswith(b"data: [DONE]\n\n"), (response.status, data[-170:])
        lines = data.split(b"\n\n")[:-2]
        return [json.loads(line[6:]) for line in lines if line.startswith(b"data: ")]

    async def chat_logprobs(self, generator):
        body = _CHAT | {"ignore_eos": False, "logprobs": True, "grammar": spelled(_SPELLED)}
        body |= {"stream_options": {"include_usage": True}}
        chunks = await self._streamed(body)
        *text, _ = entries = chat_entries(chunks)
        assert len(entries) == chunks[-1]["usage"]["completion_tokens"]
        if any(entry["logprob"] is None for entry in text):
            self.counts["with a null entry in the text"] += 1
        else:
            assert b"".join(bytes(entry["bytes"]) for entry in text) == _SPELLED.encode()

    async def hang_up(self, generator):
        fresh = generator.choices(range(700, 30000), k=200)
        path, body = generator.choice(
            [("/v1/chat/completions", _CHAT), ("/v1/completions", ECHO | {"prompt": fresh})]
        )
        try:
            async with asyncio.timeout(generator.uniform(0.01, 0.5)):
                async with self._session.post(path, json=body) as response:
                    await response.read()
        except TimeoutError:
            pass

    async def bad_input(self, generator):
        async with self._session.post("/v1/completions", json=ECHO | generator.choice(_BAD)) as r:
            assert r.status == 400

    async def _attempt(self, name, action):
        self.counts[name] += 1
        try:
            await asyncio.wait_for(action, _HUNG_AFTER)
        except Exception as error:
            self.failures[f"{name}: {error!r}"[:300]] += 1

    async def _client(self, generator, heavy_inputs):
        actions = [self.echo, self.score, self.chat, self.chat_logprobs]
        actions += [self.hang_up, self.bad_input]
        while not heavy_inputs.done():
            (action,) = generator.choices(actions, [4, 4, 1, 1, 1, 1])
            await self._attempt(action.__name__, action(generator))

    async def _send_heavy(self):
        # Long replies get a millisecond of each turn of the loop, and here its turns are long.
        inputs = heavy.Heavy(self._session, self.proxy.port, unread=2).inputs
        end = time.monotonic() + self._seconds
        # The first round sends each, since the heap that one leaves behind is no growth.
        while time.monotonic() < end or self.counts["heavy"] < len(inputs):
            action = [*inputs.values()][self.counts["heavy"] % len(inputs)]
            await self._attempt("heavy", action())

    async def _kill(self):
        while not (pid := (await asyncio.to_thread(self.proxy.status))["scorer_pid"]):
            await asyncio.sleep(0.1)
        os.kill(pid, signal.SIGKILL)

    async def _freeze(self):
        upstream = self.proxy.upstream.process
        upstream.send_signal(signal.SIGSTOP)
        try:
            # It is a 503 while the scorer that was just killed loads again.
            for path, statuses in (("/health", (503, 504)), ("/scoreproxy/metrics", (200,))):
                async with asyncio.timeout(6), self._session.get(path) as response:
                    assert response.status in statuses, (path, await response.text())
        finally:
            upstream.send_signal(signal.SIGCONT)

    async def _inject_faults(self):
        for name, fault in (("kill", self._kill), ("freeze", self._freeze), ("kill", self._kill)):
            await asyncio.sleep(self._seconds / 5)
            await self._attempt(name, fault())

    async def round(self):
        # The proxy drops a connection that is opened and then not used.
        connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=1)
        async with aiohttp.ClientSession(self.proxy.url, connector=connector) as self._session:
            sending = asyncio.create_task(self._send_heavy())
            seeds = itertools.islice(self._seeds, _CLIENTS)
            clients = (self._client(random.Random(seed), sending) for seed in seeds)
            await asyncio.gather(sending, self._inject_faults(), *clients)


def footprint(proxy):
    """At rest."""
    servers.wait_until(lambda: proxy.status()["scorer_pid"])
    time.sleep(3)  # idle connections close
    process, *children = family(proxy)
    others = [child for child in children if child.pid != proxy.status()["scorer_pid"]]
    return {
        "open files": process.num_fds(),
        "child processes": len(children),
        "proxy, MB": megabytes([process]),
        "tokenizer, MB": megabytes(others),
    }


def scorer_megabytes(proxy):
    children = psutil.Process(proxy.process.pid).children()
    return megabytes(child for child in children if _is_scorer(child))


def _is_scorer(process):
    with suppress(psutil.NoSuchProcess):
        return "scorer.worker.scoring" in process.cmdline()


def main():
    parser = arguments(__doc__)
    parser.add_argument("--seconds", type=int, default=600)
    options = parser.parse_args()
    # One thread each for llama-server and the scorer, since both are busy all the time.
    settings = heavy.SETTINGS | {"scorer_cache_size": "16 MB", "scorer_threads": 1}
    with servers.pair(options.model, **settings) as proxy:
        assert proxy.status()["repeatable"], "scores are compared bit for bit"
        soak, rows = Soak(proxy, options.seconds / _ROUNDS), {}
        for number in range(1, _ROUNDS + 1):
            with sampling(lambda: scorer_megabytes(proxy), 1) as memory:
                asyncio.run(soak.round())
            rows[number] = footprint(proxy) | {"scorer's peak, MB": max(memory)}
        restarts, tracebacks = proxy.status()["scorer_restarts"], proxy.log.count("Traceback")
        resent = proxy.log.count("is sent again")
    logged = {"scorer restarts": restarts, "sent again": resent}
    print_table("Requests", {"count": dict(soak.counts) | logged})
    print_table("After round", rows)
    problems = [f"{count} x {failure}" for failure, count in soak.failures.items()]
    early = {name: max(rows[1][name], rows[2][name]) for name in rows[1]}
    problems += [f"{name} grew" for name in early if rows[_ROUNDS][name] > 1.1 * early[name]]
    problems += ["tracebacks in the log"] * bool(tracebacks)
    print("\n" + ("\n".join(problems) or "No failures."))
    sys.exit(bool(problems))


if __name__ == "__main__":
    main()
