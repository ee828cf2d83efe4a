"""Turns the chunks of a chat into the events of a Response."""

import contextlib
from itertools import count

import orjson

from proxy.http.bodies import Json
from proxy.http.errors import ApiError
from proxy.replies.events import EventStream
from proxy.routes.responses import output
from proxy.upstream.contents import Content


class ResponseEvents:
    """Every item stays open to the end, since a message's entries may come after its text."""

    def __init__(self, events: EventStream) -> None:
        self._events = events
        self._numbers = count()
        self._response: Json = {}
        self._items: dict[str | int, Json] = {}  # by the kind of delta, or by a call's index
        self._texts: dict[str | int, list[str]] = {}
        self._unclaimed: list[Content] = []  # entries of tokens that made no delta
        self._last_kind: str | None = None
        self._finish_reason = ""
        self._usage: Json = {}

    async def take(self, chunk: Json, kind: str | None) -> None:
        """`kind` is that of the delta which the chunk's entries belong to."""
        if not self._response:
            self._response = output.started(chunk["model"])
            await self._send("response.created", response=self._response)
            await self._send("response.in_progress", response=self._response)
        self._usage = chunk.get("usage") or self._usage
        for choice in chunk["choices"]:
            delta, entries = choice["delta"], choice.get("logprobs", {}).get("content", [])
            self._finish_reason = choice["finish_reason"]
            self._last_kind = kind or self._last_kind
            if kind is None:
                self._unclaimed += entries
            elif entries:
                entries, self._unclaimed = self._unclaimed + entries, []
            if thought := delta.get("reasoning_content"):
                await self._add_reasoning(thought)
            if kind == "content":
                await self._add_text(delta.get("content") or "", entries)
            for call in delta.get("tool_calls", ()):
                await self._add_call(call)

    async def finish(self) -> None:
        if self._last_kind in (None, "content") and self._unclaimed:
            await self._add_text("", self._unclaimed)
        for key in self._items:
            await self._close(key)
        items = [*self._items.values()]
        response = output.finished(self._response, items, self._finish_reason, self._usage)
        await self._send(f"response.{response['status']}", response=response)

    async def fail(self, error: ApiError) -> None:
        if not self._events.response.prepared:
            raise error
        details = error.payload()["error"]
        with contextlib.suppress(ConnectionError):
            # The SDKs raise on `error`, and the other fields are those of OpenAI's event.
            own = {"code": details.get("type"), "param": details.get("param")}
            await self._send("error", **own, message=details.get("message"), error=details)

    async def _add_reasoning(self, text: str) -> None:
        key = "reasoning_content"
        if key not in self._items:
            await self._open(key, output.reasoning(""))
        await self._send_delta("response.reasoning_text.delta", key, text)

    async def _add_text(self, text: str, entries: list[Content]) -> None:
        key = "content"
        if key not in self._items:
            await self._open(key, output.message("", []))
        self._items[key]["content"][0]["logprobs"] += entries
        await self._send_delta("response.output_text.delta", key, text, logprobs=entries)

    async def _add_call(self, call: Json) -> None:
        key, function = call["index"], call.get("function", {})
        if key not in self._items:
            await self._open(key, output.function_call(call["id"], function.get("name", ""), ""))
        self._items[key]["name"] = function.get("name") or self._items[key]["name"]
        if arguments := function.get("arguments"):
            await self._send_delta("response.function_call_arguments.delta", key, arguments)

    async def _open(self, key: str | int, item: Json) -> None:
        self._items[key], self._texts[key] = item, []
        empty: Json = (
            item | {"status": "in_progress"} | ({"content": []} if "content" in item else {})
        )
        await self._send(
            "response.output_item.added", output_index=len(self._items) - 1, item=empty
        )
        for part in item.get("content", ()):
            await self._send("response.content_part.added", **self._place(key), part=part)

    async def _close(self, key: str | int) -> None:
        item, text, place = self._items[key], "".join(self._texts[key]), self._place(key)
        if item["type"] == "function_call":
            item["arguments"] = text
            done = {"name": item["name"], "arguments": text}
            await self._send("response.function_call_arguments.done", **place, **done)
        else:
            (part,) = item["content"]
            part["text"] = text
            done = {name: part[name] for name in ("text", "logprobs") if name in part}
            await self._send(f"response.{part['type']}.done", **place, **done)
            await self._send("response.content_part.done", **place, part=part)
        await self._send("response.output_item.done", output_index=place["output_index"], item=item)

    def _place(self, key: str | int) -> Json:
        item = self._items[key]
        place = {"item_id": item["id"], "output_index": [*self._items].index(key)}
        return place | {"content_index": 0} if "content" in item else place

    async def _send_delta(self, name: str, key: str | int, delta: str, **more: object) -> None:
        self._texts[key].append(delta)
        await self._send(name, **self._place(key), delta=delta, **more)

    async def _send(self, event: str, /, **fields: object) -> None:
        data = {"type": event, "sequence_number": next(self._numbers)} | fields
        await self._events.send(orjson.dumps(data), event)
