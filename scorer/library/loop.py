"""Runs an event loop in a background thread, so the caller may block or have its own loop."""

import asyncio
import os
import threading
import weakref
from collections import deque
from collections.abc import (
    AsyncGenerator,
    Awaitable,
    Callable,
    Coroutine,
    Generator,
    Iterable,
    Iterator,
)
from concurrent.futures import CancelledError, Future, wait
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from scorer.errors import ScorerError
from scorer.library.streams import IN_FLIGHT, Stream

T = TypeVar("T")

_CLOSED_MEANWHILE = "this Scorer was closed while it worked"
_SIGNAL_CHECK = 0.1  # seconds


class BackgroundLoop:
    """Ctrl-C interrupts the caller's thread and never this loop, so no message is cut short."""

    def __init__(self, clean_up: Callable[[], Awaitable[None]]) -> None:
        self._clean_up = clean_up
        self._loop = asyncio.new_event_loop()
        self._closing = asyncio.Event()
        self._closed = False
        self._submitted = weakref.WeakSet[Coroutine[Any, Any, Any]]()
        self._streams: set[Stream[Any]] = set()
        self._pid = os.getpid()
        self._thread = threading.Thread(target=self._serve, name="scorer", daemon=True)
        self._thread.start()

    def _serve(self) -> None:
        async def until_closed() -> None:
            await self._closing.wait()
            for task in asyncio.all_tasks():
                if task.get_coro() in self._submitted:
                    task.cancel()
            for stream in list(self._streams):
                stream.cancel()
            await self._clean_up()

        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(until_closed())

    def submit(self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        if self._closed or os.getpid() != self._pid:
            coroutine.close()
            cause = "is closed" if self._closed else "belongs to the process that opened it"
            raise ScorerError(f"this Scorer {cause}")
        # This comes first, since Ctrl-C can land between the two lines. Work that `close` did not
        # know of would restart the process that `close` has just ended.
        self._submitted.add(coroutine)
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        future = self.submit(coroutine)
        try:
            return _result(future)
        finally:
            future.cancel()

    async def run_async(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """For a caller on another event loop. Cancelling the caller cancels the coroutine."""
        try:
            return await asyncio.wrap_future(self.submit(coroutine))
        except asyncio.CancelledError:
            if (caller := asyncio.current_task()) and self._closed and not caller.cancelling():
                raise ScorerError(_CLOSED_MEANWHILE) from None
            raise

    def read(self, stream: Stream[T]) -> Generator[tuple[int, T], None, None]:
        with self._reading(stream):
            while results := self.run(stream.take()):
                yield from results

    async def read_async(self, stream: Stream[T]) -> AsyncGenerator[tuple[int, T], None]:
        with self._reading(stream):
            while results := await self.run_async(stream.take()):
                for result in results:
                    yield result

    @contextmanager
    def _reading(self, stream: Stream[T]) -> Iterator[None]:
        """Stops the stream's work when its reader leaves, for whatever reason."""
        self._streams.add(stream)
        try:
            yield
        finally:
            self._streams.discard(stream)
            with suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(stream.cancel)

    def run_ahead(
        self, coroutines: Iterable[Coroutine[Any, Any, T]], replicas: int
    ) -> Generator[T, None, None]:
        """Yields the results in order. The next coroutine runs while the caller handles each."""
        in_flight: deque[Future[T]] = deque()
        try:
            for coroutine in coroutines:
                in_flight.append(self.submit(coroutine))
                if len(in_flight) == IN_FLIGHT * replicas:
                    yield _result(in_flight[0])
                    in_flight.popleft()
            for future in in_flight:
                yield _result(future)
        finally:
            for future in in_flight:
                future.cancel()

    def close(self) -> None:
        if self._closed or os.getpid() != self._pid:
            return
        self._closed = True
        self._loop.call_soon_threadsafe(self._closing.set)
        if threading.current_thread() is not self._thread:  # the collector can run in any thread
            self._thread.join()


def _result(future: Future[T]) -> T:
    # The system may deliver Ctrl-C to another thread, which does not wake this one. Python only
    # raises KeyboardInterrupt once this thread runs again.
    while not future.done():
        wait([future], _SIGNAL_CHECK)
    try:
        return future.result()
    except CancelledError:
        raise ScorerError(_CLOSED_MEANWHILE) from None
