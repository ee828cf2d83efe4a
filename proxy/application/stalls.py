"""Drops clients that stop sending or reading, since each holds its request or reply in memory."""

import asyncio
import logging
import time
from dataclasses import dataclass

from aiohttp import StreamReader, web
from aiohttp.abc import AbstractStreamWriter

from scorer import system

log = logging.getLogger(__name__)


@dataclass
class _Client:
    since: float
    body: StreamReader | None = None  # None until the headers of its first request arrive
    writer: AbstractStreamWriter | None = None
    progress: tuple[int, ...] = ()

    def stalled_for(self, transport: asyncio.Transport, now: float) -> float:
        """Waiting for llama-server or the scorer does not count, however long it takes."""
        if self.body is not None and self.writer:
            unsent = transport.get_write_buffer_size()
            progress = self.body.total_bytes, self.writer.output_size - unsent
            owes_body = not self.body.is_eof() and transport.is_reading()
            if progress != self.progress or not (unsent or owes_body):
                self.progress, self.since = progress, now
        return now - self.since


class StallWatch:
    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._clients: dict[asyncio.Transport, _Client] = {}

    def follow(self, request: web.Request) -> None:
        if request.transport:
            client = _Client(time.monotonic(), request.content, request.writer)
            self._clients[request.transport] = client

    async def run(self, server: web.Server) -> None:
        while True:
            await asyncio.sleep(min(self._timeout / 4, 1))
            self._check(server)

    def _check(self, server: web.Server) -> None:
        now = time.monotonic()
        # A closed transport stays in memory until its buffer has been sent, so we watch it too.
        self._clients = {
            transport: client
            for transport, client in self._clients.items()
            if not transport.is_closing() or transport.get_write_buffer_size()
        }
        for connection in server.connections:
            if connection.transport:
                self._clients.setdefault(connection.transport, _Client(now))
        for transport, client in self._clients.items():
            if client.stalled_for(transport, now) > self._timeout:
                if client.writer:
                    log.warning("dropped a client that stalled for limits.client_timeout")
                system.reset_on_close(transport.get_extra_info("socket"))
                transport.abort()
