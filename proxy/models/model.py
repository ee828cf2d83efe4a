"""One version of a GGUF, with its tokenizer and its scorer."""

import asyncio
import contextlib
import logging
import math
import os
from collections.abc import AsyncIterator
from pathlib import Path
from typing import cast

import psutil

from proxy.metrics import Metrics
from proxy.models.child import Child
from proxy.settings import ScorerSettings
from scorer.messages import (
    Encode,
    FileVersion,
    Progress,
    Rope,
    Scored,
    ScorerInfo,
    ScorerOptions,
    Trial,
    Work,
)
from scorer.vocabulary import Vocabulary

log = logging.getLogger(__name__)


def usable_cores() -> int:
    """More threads than this slow ggml badly, since its threads wait for each other."""
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    with contextlib.suppress(OSError, ValueError):  # a container's quota; "max" if it has none
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cores = min(cores, math.ceil(quota / period))
    return cores


def scorer_options(
    file: FileVersion, settings: ScorerSettings, served_context: int = 0
) -> ScorerOptions:
    return ScorerOptions(
        file=file,
        threads=settings.threads or usable_cores(),
        gpu_layers=settings.gpu_layers,
        repack=settings.repack,
        fast=settings.fast,
        batch_size=settings.batch_size,
        initial_context=settings.initial_context,
        served_context=served_context or settings.max_context,
        cache_size=int(settings.cache_size),
        rope=Rope(
            settings.rope_scaling,
            settings.rope_freq_base,
            settings.rope_freq_scale,
            settings.yarn_orig_ctx,
        ),
    )


class Model:
    def __init__(
        self,
        files: tuple[FileVersion, ...],
        served_context: int,
        settings: ScorerSettings,
        slots: "ScorerSlots",
        metrics: Metrics,
    ) -> None:
        self.files = files
        self.path = files[0].path
        self.info: ScorerInfo | None = None
        self.options = scorer_options(files[0], settings, served_context)
        self._cache_bytes = 0
        self._slots = slots
        self._metrics = metrics
        self.tokenizer = Child(
            "tokenizer", "scorer.tokenizing_process", files[0], settings.stall_timeout, None
        )
        self.scorer = Child(
            "scorer",
            "scorer.scoring_process",
            self.options,
            settings.stall_timeout,
            settings.idle_timeout,
            on_start=self._note_start,
            on_progress=self._note_progress,
            on_crash=metrics.restarts.inc,
        )

    @property
    def cache_bytes(self) -> int:
        return self._cache_bytes if self.scorer.pid else 0

    async def vocabulary(self) -> Vocabulary:
        return cast(Vocabulary, await self.tokenizer.ready())

    async def encode(self, texts: list[str], parse_special: bool = True) -> list[list[int]]:
        if not texts:
            return []
        return cast(list[list[int]], await self.tokenizer.call(Encode(texts, parse_special)))

    async def load(self) -> ScorerInfo:
        async with self._slots.hold(self):
            return cast(ScorerInfo, await self.scorer.ready())

    async def score(self, work: Work | Trial) -> list[Scored]:
        async with self._slots.hold(self):
            return cast(list[Scored], await self.scorer.call(work))

    @property
    def is_running(self) -> bool:
        return self.scorer.is_running or self.tokenizer.is_running

    def retire(self) -> None:
        """Ends the processes as soon as the requests that still use them are done."""
        for child in (self.tokenizer, self.scorer):
            child.idle_timeout = 0.5
            child.restart_idle_timer()

    def _note_start(self, hello: object) -> None:
        first, self.info, self._cache_bytes = self.info is None, cast(ScorerInfo, hello), 0
        log.info("scorer %s has loaded %s", self.scorer.pid, self.path)
        for warning in self.info.warnings if first else ():
            log.warning("%s", warning)

    def _note_progress(self, progress: Progress) -> None:
        self._metrics.tokens_decoded.inc(progress.decoded)
        self._metrics.decode_seconds.inc(progress.decode_seconds)
        self._cache_bytes = progress.cache_bytes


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
