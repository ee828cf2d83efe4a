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
        self._events, self._numbers = events, count()
        self._response: Json = {}
        self._items: dict[str | int, Json] = {}  # by the kind of delta, or by a tool call's index
        self._unclaimed: list[Content] = []  # entries that came with no delta; the next takes them
        self._last_kind: str | None = None
        self._finish_reason = ""
        self._usage: Json = {}

    async def take(self, chunk: Json, kind: str | None) -> None:
        """`kind` is the kind of delta, such as "content", that the chunk's entries belong to."""
        if not self._response:
            self._response = output.started(chunk["model"])
            await self._send("created", response=self._response)
            await self._send("in_progress", response=self._response)
        self._usage = chunk.get("usage") or self._usage
        for choice in chunk["choices"]:
            delta, entries = choice["delta"], choice.get("logprobs", {}).get("content", [])
            self._finish_reason, self._last_kind = choice["finish_reason"], kind or self._last_kind
            if kind is None:
                self._unclaimed += entries
            elif entries:
                entries, self._unclaimed = self._unclaimed + entries, []
            if thought := delta.get("reasoning_content"):
                await self._add_text("reasoning_content", thought)
            if kind == "content":
                await self._add_text(kind, delta.get("content") or "", logprobs=entries)
            for call in delta.get("tool_calls", ()):
                await self._add_call(call)

    async def finish(self) -> None:
        if self._last_kind in (None, "content") and self._unclaimed:
            await self._add_text("content", "", logprobs=self._unclaimed)
        for index, (key, item) in enumerate(self._items.items()):
            if item["type"] == "function_call":
                done = {"name": item["name"], "arguments": item["arguments"]}
                await self._send("function_call_arguments.done", **self._place(key), **done)
            for part in item.get("content", ()):
                done = {name: part[name] for name in ("text", "logprobs") if name in part}
                await self._send(f"{part['type']}.done", **self._place(key), **done)
                await self._send("content_part.done", **self._place(key), part=part)
            await self._send("output_item.done", output_index=index, item=item)
        items = [*self._items.values()]
        response = output.finished(self._response, items, self._finish_reason, self._usage)
        await self._send(response["status"], response=response)

    async def fail(self, error: ApiError) -> None:
        if not self._events.response.prepared:
            raise error
        details = error.payload()["error"]
        with contextlib.suppress(ConnectionError):
            # OpenAI's SDKs raise on the field `error`. The others are those of OpenAI's own event.
            own = {"code": details.get("type"), "param": details.get("param")}
            await self._send("error", **own, message=details.get("message"), error=details)

    async def _add_text(self, key: str, text: str, **entries: list[Content]) -> None:
        if key not in self._items:
            item = output.message("", []) if key == "content" else output.reasoning("")
            await self._open(key, item)
        (part,) = self._items[key]["content"]
        for name, more in {"text": text, **entries}.items():
            part[name] += more
        await self._send(f"{part['type']}.delta", **self._place(key), delta=text, **entries)

    async def _add_call(self, call: Json) -> None:
        key, function = call["index"], call.get("function", {})
        if key not in self._items:
            await self._open(key, output.function_call(call["id"], function.get("name", ""), ""))
        self._items[key]["name"] = function.get("name") or self._items[key]["name"]
        if arguments := function.get("arguments"):
            self._items[key]["arguments"] += arguments
            await self._send("function_call_arguments.delta", **self._place(key), delta=arguments)

    async def _open(self, key: str | int, item: Json) -> None:
        self._items[key] = item
        empty: Json = {"status": "in_progress"} | ({"content": []} if "content" in item else {})
        await self._send("output_item.added", output_index=len(self._items) - 1, item=item | empty)
        for part in item.get("content", ()):
            await self._send("content_part.added", **self._place(key), part=part)

    def _place(self, key: str | int) -> Json:
        place = {"item_id": self._items[key]["id"], "output_index": [*self._items].index(key)}
        return place | {"content_index": 0} if "content" in self._items[key] else place

    async def _send(self, event: str, /, **fields: object) -> None:
        name = event if event == "error" else f"response.{event}"
        data = {"type": name, "sequence_number": next(self._numbers)} | fields
        await self._events.send(orjson.dumps(data), name)
