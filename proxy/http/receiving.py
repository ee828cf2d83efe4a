"""Receives request bodies, within a limit on each and a limit on the memory of all together."""

import asyncio
from contextlib import ExitStack

from aiohttp import web

from proxy.config.settings import Limits
from proxy.http.errors import ApiError
from proxy.http.pacing import yield_to_loop

_SMALL = 2**18  # bytes; a connection's own buffers hold this much, so such a body never waits
_COPIES = 4  # its bytes, its parsed values, and both again on their way to or from a worker


class Receiver:
    def __init__(self, limits: Limits) -> None:
        self.reserved = 0  # bytes of limits.body_memory
        self.waiting = 0  # requests
        self._limits = limits
        self._queue = asyncio.Lock()  # first come, first served
        self._released = asyncio.Event()

    async def receive(self, request: web.Request, held: ExitStack) -> bytearray:
        """The memory stays reserved until `held` is closed, at the end of the request."""
        limit, body, reserved = self._limits.body_size, bytearray(), 0
        expected = request.content_length or limit
        held.callback(lambda: self._release(reserved))
        while max(expected, len(body)) <= limit:
            if not reserved and (request.content_length or len(body)) > _SMALL:
                reserved = await self._reserve(_COPIES * expected)
            if not (chunk := await request.content.readany()):
                surplus = max(reserved - _COPIES * len(body), 0)  # if no length was declared
                reserved -= self._release(surplus)
                return body
            body += chunk
            if len(body) > 2**15:
                await yield_to_loop()
        raise ApiError(413, f"the request body is larger than limits.body_size, {limit} bytes")

    async def _reserve(self, size: int) -> int:
        """A body that needs more than the whole limit is let in alone."""
        self.waiting += 1
        try:
            async with self._queue:
                while self.reserved and self.reserved + size > self._limits.body_memory:
                    self._released.clear()
                    await self._released.wait()
                self.reserved += size
                return size
        finally:
            self.waiting -= 1

    def _release(self, size: int) -> int:
        self.reserved -= size
        self._released.set()
        return size
