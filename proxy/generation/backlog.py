"""Fills a stream's gaps in the background, so that a slow scorer delays entries and never text."""

import asyncio
import time
from typing import Generic, TypeVar

from proxy.generation.alignment import Run
from proxy.generation.gaps import GapFiller
from proxy.upstream.contents import Content

Tag = TypeVar("Tag")

# The seconds for which text may wait for its entries. They are earned back while none waits.
_PATIENCE = 1.0


class Backlog(Generic[Tag]):
    def __init__(self, filler: GapFiller) -> None:
        self.filler = filler
        self._tags: list[Tag] = []  # of the runs whose entries have not been handed out
        self._waiting: list[Run] = []
        self._task: asyncio.Task[list[list[Content]]] | None = None
        self._patience, self._waited_until = _PATIENCE, time.monotonic()

    async def push(
        self, run: Run, tag: Tag
    ) -> tuple[list[tuple[Tag, list[Content]]], list[Content]]:
        """The entries of earlier runs that are ready by now, and this run's, if they are too.

        The last run waits for all.
        """
        if not self._tags and (whole := self.filler.take_whole(run)) is not None:
            return [], whole
        self._tags.append(tag)
        self._waiting.append(run)
        ready: list[list[Content]] = []
        while len(ready) < len(self._tags):
            if self._task is None:
                if self.filler.is_wasteful and not run.is_last:
                    break
                self._task, self._waiting = asyncio.create_task(self.filler.fill(self._waiting)), []
            if not (run.is_last or await self._ends_in_time(self._task)):
                break
            ready += await self._task
            self._task = None
        done, self._tags = list(zip(self._tags, ready, strict=False)), self._tags[len(ready) :]
        return (done, []) if self._tags else (done[:-1], ready[-1])

    async def _ends_in_time(self, task: asyncio.Task[list[list[Content]]]) -> bool:
        started = time.monotonic()
        # At half the rate, so that a scorer that stays behind costs the text little.
        patience = min(self._patience + (started - self._waited_until) / 2, _PATIENCE)
        await asyncio.wait([task], timeout=max(patience, 0))
        self._waited_until = time.monotonic()
        self._patience = patience - (self._waited_until - started)
        return task.done()

    def close(self) -> None:
        if self._task and not self._task.cancel() and not self._task.cancelled():
            self._task.exception()  # nobody is left to tell
