"""Runs a long list of jobs a few at a time, and hands over each result as soon as it is known."""

import asyncio
from collections.abc import Callable, Coroutine, Iterable
from itertools import islice
from typing import Any, Generic, TypeVar

from scorer.tasks import spawn

T = TypeVar("T")

Report = Callable[[int, T], None]  # takes an item's index and its result
Job = Callable[[Report[T]], Coroutine[Any, Any, None]]

IN_FLIGHT = 2  # batches for each replica, so that it has the next one ready


class Stream(Generic[T]):
    """Jobs start only within `take`, so the work never gets far ahead of its reader."""

    def __init__(
        self, jobs: Iterable[Job[T]], replicas: int = 1, known: Iterable[tuple[int, T]] = ()
    ) -> None:
        self._in_flight = IN_FLIGHT * replicas
        self._jobs = iter(jobs)
        self._known = list(known)
        self._running: list[asyncio.Task[None]] = []
        self._changed = asyncio.Event()

    async def take(self) -> list[tuple[int, T]]:
        """Waits for some results. There are none at the end. A failure follows earlier results."""
        while True:
            self._changed.clear()
            failed = [task for task in self._running if task.done() and task.exception()]
            if not failed:
                self._start_more()
            if self._known or not self._running:
                known, self._known = self._known, []
                return known
            for task in failed:
                task.result()
            await self._changed.wait()

    def cancel(self) -> None:
        for task in self._running:
            task.cancel()

    def _start_more(self) -> None:
        self._running = [task for task in self._running if not task.done()]
        for job in islice(self._jobs, self._in_flight - len(self._running)):
            self._running.append(spawn(job(self._report)))
            self._running[-1].add_done_callback(lambda _: self._changed.set())

    def _report(self, index: int, result: T) -> None:
        self._known.append((index, result))
        self._changed.set()
