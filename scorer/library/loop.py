"""An event loop in a thread of its own, so that the caller's thread may block, or run its own."""

import asyncio
import os
import threading
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Generator, Iterable
from concurrent.futures import Future
from typing import Any, TypeVar

from scorer.errors import ScorerError

T = TypeVar("T")

_IN_FLIGHT = 2  # so that the scorer never waits for the next


class BackgroundLoop:
    """Ctrl-C reaches only the thread that waits, so no message to a child is ever cut short."""

    def __init__(self, clean_up: Callable[[], Awaitable[None]]) -> None:
        self._clean_up = clean_up
        self._loop = asyncio.new_event_loop()
        self._closing = asyncio.Event()
        self._closed = False
        self._pending: set[Future[Any]] = set()
        self._pid = os.getpid()
        self._thread = threading.Thread(target=self._serve, name="scorer", daemon=True)
        self._thread.start()

    def _serve(self) -> None:
        async def until_closed() -> None:
            await self._closing.wait()
            await self._clean_up()

        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(until_closed())

    def submit(self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        if self._closed or os.getpid() != self._pid:
            coroutine.close()
            cause = "is closed" if self._closed else "belongs to the process that opened it"
            raise ScorerError(f"this Scorer {cause}")
        future = asyncio.run_coroutine_threadsafe(coroutine, self._loop)
        self._pending.add(future)
        future.add_done_callback(self._pending.discard)
        return future

    def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        future = self.submit(coroutine)
        try:
            return future.result()
        finally:
            future.cancel()

    def run_ahead(self, coroutines: Iterable[Coroutine[Any, Any, T]]) -> Generator[T, None, None]:
        """Their results in order. The next one runs while the caller takes each."""
        in_flight: deque[Future[T]] = deque()
        try:
            for coroutine in coroutines:
                in_flight.append(self.submit(coroutine))
                if len(in_flight) == _IN_FLIGHT:
                    yield in_flight[0].result()
                    in_flight.popleft()
            for future in in_flight:
                yield future.result()
        finally:
            for future in in_flight:
                future.cancel()

    def close(self) -> None:
        if self._closed or os.getpid() != self._pid:
            return
        self._closed = True
        for future in list(self._pending):
            future.cancel()
        self._loop.call_soon_threadsafe(self._closing.set)
        if threading.current_thread() is not self._thread:  # the collector can run in any thread
            self._thread.join()
