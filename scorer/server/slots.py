"""Limits how much of llama-server we use: its slots, and the KV cache that they may share."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

import numpy as np

from scorer.scores import Ids, shared_length


@dataclass
class Slot:
    """llama-server gives a request the free slot with the most similar prompt. So do we."""

    cached: Ids


class Slots:
    """By default all slots share one KV cache, and if it fills up, every running request fails.

    No route says whether they do. So our requests together stay within `cells`.
    """

    def __init__(self, count: int, cells: int) -> None:
        self._free = [Slot(np.zeros(0, np.int32)) for _ in range(count)]
        self.share = self._cells = cells
        self._queue = asyncio.Lock()
        self._released = asyncio.Event()

    @property
    def are_wanted(self) -> bool:
        return self._queue.locked()

    def has_room(self, size: int) -> bool:
        return bool(self._free) and size <= self._cells

    def cached(self, prompt: Ids) -> int:
        """The most tokens of this prompt that a free slot holds."""
        return max((shared_length(slot.cached, prompt) for slot in self._free), default=0)

    @asynccontextmanager
    async def hold(self, size: int, prompt: Ids) -> AsyncIterator[Slot]:
        size = min(size, self.share)  # a token that is only sampled takes no cell
        async with self._queue:
            while not self.has_room(size):
                self._released.clear()
                await self._released.wait()
            shared = [shared_length(slot.cached, prompt) for slot in self._free]
            slot = self._free.pop(shared.index(max(shared)))
            self._cells -= size
        try:
            yield slot
        finally:
            self._cells += size
            self._free.append(slot)
            self._released.set()
