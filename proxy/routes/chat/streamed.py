"""llama-server's own chat stream, with one entry for each generated token."""

from collections.abc import Awaitable, Callable
from contextlib import ExitStack, closing
from dataclasses import replace

import orjson
from aiohttp import web

from proxy.generation.alignment import Run
from proxy.generation.backlog import Backlog
from proxy.generation.readings import EVIDENCE
from proxy.http.bodies import Json
from proxy.http.errors import FAILURES, ApiError, as_api_error
from proxy.replies.events import EventStream
from proxy.routes.chat.chunks import ChunkReader, kind_of
from proxy.routes.chat.conversation import VERBOSE, Conversation
from proxy.upstream.client import end_to_end

# Takes a chunk, and the kind of delta that its entries belong to.
Send = Callable[[Json, str | None], Awaitable[None]]

_RESUMABLE = "X-Conversation-Id"
_ENVELOPE = ("created", "id", "model", "system_fingerprint", "object")


async def answer(chat: Conversation) -> web.StreamResponse:
    events = EventStream(chat.exchange.request)

    async def send(chunk: Json, _: str | None) -> None:
        await events.send(orjson.dumps(chunk))

    try:
        await Relay(chat, events, send).run()
        await events.send(b"[DONE]")
    except FAILURES as error:
        await events.fail(as_api_error(error, has_upstream=True))
    return events.response


class Relay:
    def __init__(self, chat: Conversation, events: EventStream, send: Send) -> None:
        self._chat, self._events, self._send = chat, events, send
        choices = range(chat.request.n)
        self._readers = [ChunkReader(chat.request.stop) for _ in choices]
        self._backlogs = [Backlog[str | None](chat.filler()) for _ in choices]
        self._unfinished = len(choices)
        self._finishing: Json | None = None  # a last chunk, whose count comes with the usage
        self._first_fields: Json = {}

    async def run(self) -> None:
        chat, exchange = self._chat, self._chat.exchange
        caller = await exchange.model_caller(chat.request)
        if resumable := exchange.request.headers.get(_RESUMABLE):
            caller = replace(caller, headers=caller.headers.copy())
            caller.headers[_RESUMABLE] = resumable
        if chat.request.return_token_ids and not chat.request.has_media:
            self._first_fields = {"prompt_token_ids": (await chat.served_prompt()).sent}
        body = chat.asking_for(max(chat.top, EVIDENCE)) | {"timings_per_token": True}
        async with exchange.upstream.call("/v1/chat/completions", caller, body) as response:
            await self._events.start(end_to_end(response.headers))
            with ExitStack() as stack:
                for backlog in self._backlogs:
                    stack.enter_context(closing(backlog))
                async for chunk in exchange.upstream.events(response):
                    await (self._events.keep_alive() if chunk is None else self._take(chunk))
        if self._unfinished:
            raise ApiError(502, "llama-server ended its stream before the text was finished")

    async def _take(self, chunk: Json) -> None:
        chat, timings = self._chat, chunk.get("timings")
        if timings and "prompt_progress" not in chunk and chat.prompt_tokens is None:
            chat.prompt_tokens = timings["prompt_n"] + timings.get("cache_n", 0)
        if not chunk["choices"]:
            await self._finish(chunk["usage"]["completion_tokens"])
            await self._send(chunk, None)
            return
        (choice,) = chunk["choices"]
        reader = self._readers[choice["index"]]
        if native := chunk.get(VERBOSE) if chat.fields.get("verbose") else chunk.pop(VERBOSE, None):
            reader.native = native
        if choice["finish_reason"]:
            self._finishing = chunk
            if timings:
                await self._finish(timings["predicted_n"])
            return
        if not chat.fields.get("timings_per_token"):
            chunk.pop("timings", None)
        await self._pass_on(chunk, reader.take(choice, timings and timings["predicted_n"]))

    async def _finish(self, total: int) -> None:
        chunk, self._finishing = self._finishing, None
        if chunk:
            (choice,) = chunk["choices"]
            run = self._readers[choice["index"]].finish(choice["finish_reason"], total)
            await self._pass_on(chunk, run)
            self._unfinished -= 1

    async def _pass_on(self, chunk: Json, run: Run | None) -> None:
        (choice,) = chunk["choices"]
        kind = kind_of(choice["delta"])
        if run:
            late, contents = await self._backlogs[choice["index"]].push(run, kind)
            for late_kind, entries in late:
                alone: Json = {"finish_reason": None, "index": choice["index"], "delta": {}}
                self._chat.describe(alone, entries)
                envelope = {name: chunk[name] for name in _ENVELOPE if name in chunk}
                await self._send({"choices": [alone]} | envelope, late_kind)
            if contents:
                self._chat.describe(choice, contents)
        chunk |= self._first_fields
        self._first_fields = {}
        await self._send(chunk, kind)
