"""The proxy's models: each counts its work, and they share a limited number of loaded scorers."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from dataclasses import replace

from proxy.metrics import Metrics
from scorer.options import ScorerInfo, ScorerOptions
from scorer.scores import Ids
from scorer.text import prompts
from scorer.work import Scored, Trial, Work
from scorer.worker.messages import Progress
from scorer.worker.model import Model

_REMEMBERED_TEXTS = 8
_REMEMBERED_LENGTH = 2**18


class PooledModel(Model):
    def __init__(self, options: ScorerOptions, slots: "ScorerSlots", metrics: Metrics) -> None:
        super().__init__(options)
        self.metrics = metrics
        self.scorer.on_crash = metrics.restarts.inc
        self._slots = slots
        self._encoded: dict[tuple[str, int | None], Ids] = {}  # least recently used first

    async def encode(self, text: str, bos: int | None) -> Ids:
        """Remembers the last few texts, since lm-eval sends a context again for each choice."""
        if (ids := self._encoded.pop((text, bos), None)) is None:
            ids = await self.apply(prompts.encode_packed, text, bos)
        if len(text) <= _REMEMBERED_LENGTH:
            self._encoded[text, bos] = ids
        if len(self._encoded) > _REMEMBERED_TEXTS:
            del self._encoded[next(iter(self._encoded))]
        return ids

    async def load(self) -> ScorerInfo:
        async with self._slots.hold(self):
            return await super().load()

    async def score(self, work: Work | Trial) -> list[Scored]:
        async with self._slots.hold(self):
            return await super().score(work)

    def note_sleep(self, asleep: bool) -> None:
        """For the scorer's next start, which must leave a sleeping llama-server its memory."""
        if neighbour := self.options.neighbour:
            self.scorer.options = replace(
                self.options, neighbour=neighbour._replace(is_asleep=asleep)
            )

    def retire(self) -> None:
        """Ends the processes as soon as the requests that still use them are done."""
        for child in (self.tokenizer, self.scorer):
            child.idle_timeout = 0.5
            child.restart_idle_timer()

    def _note_progress(self, progress: Progress) -> None:
        super()._note_progress(progress)
        self.metrics.tokens_decoded.inc(progress.decoded)
        self.metrics.decode_seconds.inc(progress.decode_seconds)


class ScorerSlots:
    """Limits how many scorers are loaded. One gives way only when its requests are done."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._users: dict[Model, int] = {}  # least recently used first
        self._turn = asyncio.Lock()
        self._released = asyncio.Event()

    @contextlib.asynccontextmanager
    async def hold(self, model: Model) -> AsyncIterator[None]:
        # Later requests queue behind one that waits here, so a busy model cannot keep its slot.
        async with self._turn:
            while model not in self._users and len(self._users) >= self._limit:
                await self._free_one()
            self._users[model] = self._users.pop(model, 0) + 1
        try:
            yield
        finally:
            self._users[model] -= 1
            self._released.set()

    async def _free_one(self) -> None:
        idle = next((model for model, users in self._users.items() if not users), None)
        if idle is None:
            self._released.clear()
            await self._released.wait()
        else:
            await idle.scorer.stop()
            del self._users[idle]
