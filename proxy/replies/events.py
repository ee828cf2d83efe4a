"""A reply of server-sent events."""

import asyncio
import contextlib
from collections.abc import Mapping

import orjson
from aiohttp import web

from proxy.http.errors import ApiError


class EventStream:
    """Starts with its first event, so that an earlier failure is an ordinary HTTP error."""

    def __init__(self, request: web.Request) -> None:
        self._request = request
        self._writing = asyncio.Lock()
        self.response = web.StreamResponse(
            headers={
                "Content-Type": "text/event-stream",
                "Cache-Control": "no-cache",
                "X-Accel-Buffering": "no",
            }
        )

    async def start(self, headers: Mapping[str, str]) -> None:
        self.response.headers.update(headers)
        self.response.headers.popall("Content-Length", None)
        await self.response.prepare(self._request)

    async def send(self, data: bytes, name: str | None = None) -> None:
        head = b"event: %b\n" % name.encode() if name else b""
        await self._write(b"%bdata: %b\n\n" % (head, data))

    async def keep_alive(self) -> None:
        await self._write(b":\n\n")

    async def _write(self, data: bytes) -> None:
        async with self._writing:
            await self.response.prepare(self._request)
            await self.response.write(data)

    async def fail(self, error: ApiError) -> None:
        if not self.response.prepared:
            raise error
        with contextlib.suppress(ConnectionError):
            await self.send(orjson.dumps(error.payload()))
