"""Relays llama-server's own chat stream, with one entry for each generated token."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace

import orjson
from aiohttp import web

from proxy.generation.alignment import Group
from proxy.generation.backlog import Backlog
from proxy.generation.candidates import MIN_TOP_K
from proxy.generation.generator import ENDED_EARLY
from proxy.generation.stream import ChatReader, kind_of
from proxy.http.bodies import Json
from proxy.http.errors import FAILURES, ApiError
from proxy.replies.events import EventStream
from proxy.routes.chat import fields, generated
from proxy.routes.chat.conversation import Conversation
from proxy.upstream.client import end_to_end
from proxy.upstream.contents import Content

Send = Callable[[Json, str | None], Awaitable[None]]  # a chunk, and its entries' kind of delta

_RESUMABLE = "X-Conversation-Id"  # with this header, llama-server goes on after a hang-up
_ENVELOPE = ("created", "id", "model", "system_fingerprint", "object")


async def answer(chat: Conversation) -> web.StreamResponse:
    events = EventStream(chat.exchange.request)
    relay = Relay(chat, events, lambda chunk, _: events.send(orjson.dumps(chunk)))
    return await events.run(relay.run())


class Relay:
    def __init__(self, chat: Conversation, events: EventStream, send: Send) -> None:
        self._chat, self._events, self._send = chat, events, send
        self._unfinished = chat.request.n
        self._is_listed = chat.request.logprobs or chat.request.return_token_ids
        self._readers = [ChatReader(chat.request.stop) for _ in range(chat.request.n)]
        self._backlogs = [Backlog[Json](chat.filler()) for _ in self._readers]
        self._finishing: Json | None = None  # a choice's last chunk, until its count is known
        self._first_fields: Json = {}  # added to the first chunk
        # Each choice's content and entries so far, if `field_logprobs` needs them.
        self._answers: list[tuple[list[str], list[Content]]] = [([], []) for _ in self._readers]

    async def run(self) -> None:
        chat, exchange = self._chat, self._chat.exchange
        caller = await exchange.model_caller(chat.request)
        if resumable := exchange.request.headers.get(_RESUMABLE):
            caller = replace(caller, headers=caller.headers.copy())
            caller.headers[_RESUMABLE] = resumable
        if chat.request.return_token_ids and not chat.request.has_media:
            self._first_fields = {"prompt_token_ids": (await chat.served_prompt()).sent}
        # The timings hold the running count of tokens, which tells how many were hidden.
        body = chat.asking_for(max(chat.top, MIN_TOP_K)) | {"timings_per_token": True}
        if chat.request.field_logprobs:
            body["seed"] = await chat.seed_of(0)
        async with exchange.upstream.call("/v1/chat/completions", caller, body) as response:
            await self._events.start(end_to_end(response.headers))
            try:
                async for chunk in exchange.upstream.events(response):  # None is a keep-alive
                    await (self._events.write(b":\n\n") if chunk is None else self._take(chunk))
            finally:
                for backlog in self._backlogs:
                    backlog.close()
        if self._unfinished:
            raise ApiError(502, ENDED_EARLY)

    async def _take(self, chunk: Json) -> None:
        chat, timings = self._chat, chunk.get("timings")
        if timings and "prompt_progress" not in chunk and chat.prompt_tokens is None:
            chat.prompt_tokens = timings["prompt_n"] + timings.get("cache_n", 0)
        if not chunk["choices"]:  # the usage, which then has the count that the last chunk lacked
            await self._finish(chunk["usage"]["completion_tokens"])
            await self._send(chunk, None)
            return
        (choice,) = chunk["choices"]
        reader = self._readers[choice["index"]]
        reader.stop = chat.take_verbose(chunk).get("stopping_word", reader.stop)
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
            reader = self._readers[choice["index"]]
            await self._pass_on(chunk, reader.finish(choice["finish_reason"], total))
            self._unfinished -= 1

    async def _pass_on(self, chunk: Json, group: Group | None) -> None:
        """Sends the chunk. Late entries of earlier chunks go first, in chunks with no delta."""
        (choice,) = chunk["choices"]
        backlog = self._backlogs[choice["index"]]
        ready = await backlog.push(group, choice) if group else []
        if self._chat.request.field_logprobs:
            await self._note_answer(choice, [one for _, contents in ready for one in contents])
        for owner, contents in ready if self._is_listed else ():
            if owner is not choice:
                late: Json = {"finish_reason": None, "index": choice["index"], "delta": {}}
                self._chat.describe(late, contents)
                envelope = {name: chunk[name] for name in _ENVELOPE if name in chunk}
                await self._send({"choices": [late]} | envelope, kind_of(owner["delta"]))
            elif contents:
                self._chat.describe(choice, contents)
        first, self._first_fields = self._first_fields, {}
        await self._send(chunk | first, kind_of(choice["delta"]))

    async def _note_answer(self, choice: Json, contents: list[Content]) -> None:
        texts, known = self._answers[choice["index"]]
        texts.append(choice["delta"].get("content") or "")
        known += contents
        if choice["finish_reason"]:
            known = await self._with_hidden(choice["index"], known)
            choice[fields.NAME] = await fields.scored(self._chat, "".join(texts), known)

    async def _with_hidden(self, sample: int, contents: list[Content]) -> list[Content]:
        """A stream hides a code fence. So the reply's start is generated again, with its seed."""
        if fields.count_known(contents) is not None:
            return contents
        ids = [content["id"] for content in contents]
        count = 1 + max(n for n in range(1, len(ids)) if ids[n - 1] is None and ids[n] is not None)
        with suppress(*FAILURES):
            changes = {"stream": False, "stream_options": None, "n_predict": count}
            _, again = await generated.draw(self._chat, sample, **changes)
            pairs = zip(ids, again, strict=False)
            if len(again) == count and all(id in (None, other["id"]) for id, other in pairs):
                return again + contents[count:]
        return contents
