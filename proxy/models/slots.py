"""Limits how many models are loaded at once, and lets a router's models take turns.

A turn is measured in multiples of the model's load time, which suits small and huge models alike.
"""

import asyncio
import contextlib
import math
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from scorer.worker.replicas import Replicas

_TURN = 5.0  # a busy model stays this long while others wait, so little time goes to loading
_LINGER = 0.25  # an idle model stays this long, since its client's next request is on its way


@dataclass
class _Slot:
    model: Replicas
    users: int = 0
    is_stopping: bool = False
    taken: float = field(default_factory=time.monotonic)
    released: float = 0.0

    @property
    def turn_end(self) -> float:
        seconds = self.model.load_seconds
        return math.inf if seconds is None else self.taken + _TURN * seconds

    @property
    def free_at(self) -> float:
        if self.users:
            return math.inf
        return min(self.turn_end, self.released + _LINGER * (self.model.load_seconds or 0))


class ScorerSlots:
    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._slots: dict[Replicas, _Slot] = {}
        self._groups: WeakKeyDictionary[Replicas, asyncio.Lock] = WeakKeyDictionary()
        self._queue = asyncio.Lock()
        self._released = asyncio.Event()

    @contextlib.asynccontextmanager
    async def hold(self, model: Replicas) -> AsyncIterator[None]:
        # Only one request of each model joins the queue. The rest enter as soon as it has.
        async with self._groups.setdefault(model, asyncio.Lock()):
            slot = self._slots.get(model)
            if slot is None or not self._admits(slot):
                async with self._queue:
                    slot = await self._take(model)
            slot.users += 1
        try:
            yield
        finally:
            slot.users -= 1
            slot.released = time.monotonic()
            self._released.set()

    def _admits(self, slot: _Slot) -> bool:
        is_wanted = self._queue.locked()
        return not (is_wanted and (slot.is_stopping or time.monotonic() > slot.turn_end))

    async def _take(self, model: Replicas) -> _Slot:
        while model not in self._slots and len(self._slots) >= self._limit:
            first = min(self._slots.values(), key=lambda slot: (slot.free_at, slot.released))
            if (wait := first.free_at - time.monotonic()) > 0:
                self._released.clear()
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._released.wait(), min(wait, 3600))
                continue
            first.is_stopping = True
            try:
                await first.model.stop()
            finally:
                del self._slots[first.model]
        return self._slots.setdefault(model, _Slot(model))
