"""A completion as a stream. Each choice sends its prompt's entries, then the generated ones."""

import asyncio

import orjson
from aiohttp import web

from proxy.generation.sample import Sample
from proxy.http.bodies import Json
from proxy.http.pacing import yield_to_loop
from proxy.replies.events import EventStream
from proxy.replies.logprobs import Columns, ScoredPrompt
from proxy.routes.completions.completion import Completion
from proxy.routes.exchange import Exchange
from scorer.tasks import both, together

_LONGEST_EVENT = 60_000  # bytes; clients built on aiohttp fail on a line of 64 KiB


async def answer(exchange: Exchange, completion: Completion) -> web.StreamResponse:
    events, count = EventStream(exchange.request), len(completion.prompts) * completion.request.n
    choices = [_Choice(completion, events, index) for index in range(count)]

    async def send() -> None:
        prompts, drawn = await completion.score()
        ends = await together(choice.send(prompts, drawn) for choice in choices)
        if completion.request.stream_options.include_usage:
            closing = {"choices": [], "usage": completion.usage(ends)}
            await events.send(orjson.dumps(completion.head | closing))

    # llama-server is read while the prompts are scored, so a failure of either stops both at once.
    return await events.run(both(send(), together(choice.generate() for choice in choices)))


class _Choice:
    def __init__(self, completion: Completion, events: EventStream, index: int) -> None:
        self._completion, self._events, self._index = completion, events, index
        self._place, self._number = divmod(index, completion.request.n)
        self._parts: asyncio.Queue[Sample] = asyncio.Queue()

    async def generate(self) -> None:
        if generator := self._completion.generator:
            async for part in generator.stream(self._completion.prompts[self._place], self._number):
                self._parts.put_nowait(part)

    async def send(self, prompts: list[ScoredPrompt], drawn: list[Sample]) -> Sample:
        """Sends the whole choice, and returns its last part."""
        request, prompt = self._completion.request, prompts[self._place]
        if self._completion.generator:  # send nothing yet, so that a refusal keeps its HTTP status
            await self._parts.get()
        else:
            self._parts.put_nowait(drawn[self._index])
        if request.return_token_ids:
            await self._send_in_pieces("prompt_token_ids", prompt.prompt.sent, 4096)
        if request.echo and request.logprobs is None:  # a character is at most six bytes of JSON
            await self._send_in_pieces("text", prompt.text, _LONGEST_EVENT // 8)
        elif request.echo:
            await self._send_scored(prompt, request.logprobs or 0)
        while True:
            part = await self._parts.get()
            choice: Json = {"text": part.text, "finish_reason": part.finish_reason}
            if request.logprobs is not None and part.contents:
                choice["logprobs"] = self._completion.arrays(part, prompt)
            if request.return_token_ids:
                choice["token_ids"] = part.tokens
            await self._events.send(self._event(choice, part.timings))
            if part.finish_reason:
                return part

    async def _send_in_pieces(self, name: str, whole: str | list[int], size: int) -> None:
        for start in range(0, len(whole), size):
            await self._events.send(self._event({name: whole[start : start + size]}))

    async def _send_scored(self, prompt: ScoredPrompt, top: int) -> None:
        bounds, first = [0, *prompt.offsets[1:], len(prompt.text)], 0

        async def send(columns: Columns) -> None:
            """Sends the next tokens as one event, or in two halves if that would be too long."""
            nonlocal first
            count = len(columns["tokens"])
            spelled = prompt.text[bounds[first] : bounds[first + count]]
            data = self._event({"text": spelled, "logprobs": columns})
            if len(data) <= _LONGEST_EVENT or count == 1:
                first += count
                await self._events.send(data)
            else:
                await send({name: values[: count // 2] for name, values in columns.items()})
                await send({name: values[count // 2 :] for name, values in columns.items()})

        for columns in prompt.arrays(self._completion.key, top):
            await send(columns)
            await yield_to_loop()

    def _event(self, choice: Json, timings: Json | None = None) -> bytes:
        blank = {"index": self._index, "text": "", "logprobs": None, "finish_reason": None}
        closing = {"timings": timings} if timings else {}
        return orjson.dumps(self._completion.head | {"choices": [blank | choice]} | closing)
