"""Fills a stream's gaps in the background, so that a slow scorer delays entries and never text."""

import asyncio
import time
from typing import Generic, TypeVar

from proxy.generation.alignment import Group
from proxy.generation.gaps import GapFiller
from proxy.upstream.contents import Content
from scorer.tasks import spawn

Event = TypeVar("Event")

# A stream has a budget of this many seconds for which text may wait for its entries. Waiting uses
# it up, and it refills by half a second per second, so a slow scorer cannot hold up every token.
_WAIT_BUDGET = 1.0


class Backlog(Generic[Event]):
    def __init__(self, filler: GapFiller) -> None:
        self._filler = filler
        self._events: list[Event] = []  # those whose entries are not ready yet, oldest first
        self._queued: list[Group] = []  # for the next task
        self._task: asyncio.Task[list[list[Content]]] | None = None
        self._budget, self._waited_until = _WAIT_BUDGET, time.monotonic()

    async def push(self, group: Group, event: Event) -> list[tuple[Event, list[Content]]]:
        """Returns the events whose entries are ready now, in order. The last call waits for all."""
        if not self._events and (complete := self._filler.take_complete(group)) is not None:
            return [(event, complete)]
        self._events.append(event)
        self._queued.append(group)
        ready = []
        while self._events:
            if self._task is None:
                if self._filler.has_decoded_again(passes=1) and not group.is_last:
                    break  # the scorer cannot cache this reply, so all gaps share a pass at its end
                self._task, self._queued = spawn(self._filler.fill(self._queued)), []
            if not (group.is_last or await self._ends_in_time(self._task)):
                break
            ready += [(self._events.pop(0), contents) for contents in await self._task]
            self._task = None
        return ready

    async def _ends_in_time(self, task: asyncio.Task[list[list[Content]]]) -> bool:
        started = time.monotonic()
        budget = min(self._budget + (started - self._waited_until) / 2, _WAIT_BUDGET)
        await asyncio.wait([task], timeout=max(budget, 0))
        self._waited_until = time.monotonic()
        self._budget = budget - (self._waited_until - started)
        return task.done()

    def close(self) -> None:
        if self._task:
            self._task.cancel()
