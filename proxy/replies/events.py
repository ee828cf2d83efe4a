"""A reply of server-sent events."""

import asyncio
import contextlib
from collections.abc import Awaitable, Mapping

import orjson
from aiohttp import web

from proxy.http.errors import FAILURES, as_api_error

_HEADERS = {
    "Content-Type": "text/event-stream",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",
}


class EventStream:
    """Nothing is sent before the first event, so an earlier failure is an ordinary HTTP error."""

    def __init__(self, request: web.Request) -> None:
        self._request = request
        self._writing = asyncio.Lock()
        self.response = web.StreamResponse(headers=_HEADERS)

    async def run(self, sending: Awaitable[object]) -> web.StreamResponse:
        """Ends the stream with [DONE], or with an error event if `sending` fails halfway."""
        try:
            await sending
            await self.send(b"[DONE]")
        except FAILURES as error:
            if not self.response.prepared:
                raise
            with contextlib.suppress(ConnectionError):
                await self.send(orjson.dumps(as_api_error(error, has_upstream=True).payload()))
        return self.response

    async def start(self, headers: Mapping[str, str]) -> None:
        self.response.headers.update(headers)
        self.response.headers.popall("Content-Length", None)
        await self.response.prepare(self._request)

    async def send(self, data: bytes, name: str | None = None) -> None:
        head = b"event: %b\n" % name.encode() if name else b""
        await self.write(b"%bdata: %b\n\n" % (head, data))

    async def write(self, data: bytes) -> None:
        async with self._writing:
            await self.response.prepare(self._request)
            await self.response.write(data)
