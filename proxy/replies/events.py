"""A reply of server-sent events."""

import asyncio
import contextlib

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

    async def send(self, data: bytes) -> None:
        async with self._writing:
            await self.response.prepare(self._request)
            await self.response.write(b"data: %b\n\n" % data)

    async def fail(self, error: ApiError) -> None:
        if not self.response.prepared:
            raise error
        with contextlib.suppress(ConnectionError):
            await self.send(orjson.dumps(error.payload()))
