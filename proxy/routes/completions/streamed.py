"""A completion as events: for each choice the prompt's entries, then the generated ones."""

import asyncio
from collections.abc import AsyncIterator

import orjson
from aiohttp import web

from proxy.generation.sample import Sample
from proxy.http.bodies import Json
from proxy.http.errors import FAILURES, as_api_error
from proxy.http.pacing import yield_to_loop
from proxy.replies.events import EventStream
from proxy.replies.logprobs import Columns, ScoredPrompt
from proxy.routes.completions.completion import Completion
from proxy.routes.exchange import Exchange
from scorer.tasks import both, together

# Clients built on aiohttp fail on a line of 64 KiB.
_LONGEST_EVENT = 60_000
_IDS_PER_EVENT = 4096


async def answer(exchange: Exchange, completion: Completion) -> web.StreamResponse:
    events = EventStream(exchange.request)
    try:
        await _Streamer(completion, events).run()
    except FAILURES as error:
        await events.fail(as_api_error(error, exchange.state.upstream is not None))
    return events.response


class _Streamer:
    def __init__(self, completion: Completion, events: EventStream) -> None:
        self._completion = completion
        self._request = completion.request
        self._events = events
        self._prompts: list[tuple[ScoredPrompt, list[Sample]]] = []
        self._scored = asyncio.Event()

    async def run(self) -> None:
        completion, n = self._completion, self._request.n
        choices = (self._choice(index) for index in range(len(completion.prompts) * n))
        _, ends = await both(self._score(), together(choices))
        if self._request.stream_options.include_usage:
            usage = completion.usage([ends[start : start + n] for start in range(0, len(ends), n)])
            await self._events.send(orjson.dumps(completion.head | {"choices": [], "usage": usage}))
        await self._events.send(b"[DONE]")

    async def _score(self) -> None:
        self._prompts = await self._completion.score()
        self._scored.set()

    async def _choice(self, index: int) -> Sample:
        """Sends one choice, and returns its last part."""
        place, number = divmod(index, self._request.n)
        generator = self._completion.generator
        parts: asyncio.Queue[Sample] = asyncio.Queue()
        if generator is None:
            await self._scored.wait()
            parts.put_nowait(self._prompts[place][1][number])
            return await self._send_choice(index, parts)

        async def receive(stream: AsyncIterator[Sample]) -> None:
            # Read on while the prompt is scored, so that a failure here cancels that at once.
            async for part in stream:
                parts.put_nowait(part)

        async with generator.stream(self._completion.prompts[place], number) as stream:
            return (await both(receive(stream), self._send_choice(index, parts)))[1]

    async def _send_choice(self, index: int, parts: asyncio.Queue[Sample]) -> Sample:
        request = self._request
        await self._scored.wait()
        prompt = self._prompts[index // request.n][0]
        if request.return_token_ids:
            ids = prompt.prompt.sent
            for start in range(0, len(ids), _IDS_PER_EVENT):
                some = {"prompt_token_ids": ids[start : start + _IDS_PER_EVENT]}
                await self._events.send(self._event(index, some))
        if request.echo:
            await self._send_prompt(index, prompt)
        shift = len(prompt.text) if request.echo else 0
        while True:
            part = await parts.get()
            choice: Json = {"text": part.text, "finish_reason": part.finish_reason}
            if request.logprobs is not None and part.contents:
                choice["logprobs"] = self._completion.arrays(part, shift)
            if request.return_token_ids:
                choice["token_ids"] = part.tokens
            closing = {"timings": part.timings} if part.timings else None
            await self._events.send(self._event(index, choice, closing))
            if part.finish_reason:
                return part

    async def _send_prompt(self, index: int, prompt: ScoredPrompt) -> None:
        text, top = prompt.text, self._request.logprobs
        if top is None:
            step = _LONGEST_EVENT // 8  # JSON takes at most six bytes for a character
            for start in range(0, len(text), step):
                await self._events.send(self._event(index, {"text": text[start : start + step]}))
            return
        bounds = [0, *prompt.offsets[1:], len(text)]

        async def send(first: int, columns: Columns) -> None:
            count = len(columns["tokens"])
            spelled = text[bounds[first] : bounds[first + count]]
            data = self._event(index, {"text": spelled, "logprobs": columns})
            if len(data) <= _LONGEST_EVENT or count == 1:
                await self._events.send(data)
                return
            half = count // 2
            await send(first, {name: values[:half] for name, values in columns.items()})
            await send(first + half, {name: values[half:] for name, values in columns.items()})

        sent = 0
        for columns in prompt.arrays(self._completion.key, top):
            await send(sent, columns)
            sent += len(columns["tokens"])
            await yield_to_loop()

    def _event(self, index: int, choice: Json, closing: Json | None = None) -> bytes:
        blank = {"index": index, "text": "", "logprobs": None, "finish_reason": None}
        return orjson.dumps(self._completion.head | {"choices": [blank | choice]} | (closing or {}))
