"""One version of a GGUF, held by a tokenizing and a scoring process."""

import asyncio
import logging
from collections.abc import Callable, Iterable
from typing import Concatenate, ParamSpec, TypeVar, cast

from scorer import identity
from scorer.identity import Adapter
from scorer.options import ScorerInfo, ScorerOptions
from scorer.text.prompts import Framing
from scorer.text.vocabulary import Tokenizer, Vocabulary
from scorer.work import Scored, Trial, Work
from scorer.worker.messages import Apply, Progress
from scorer.worker.supervisor import Supervisor

log = logging.getLogger(__name__)

P = ParamSpec("P")
T = TypeVar("T")


class Model:
    """Each process starts when it is first needed."""

    def __init__(self, options: ScorerOptions) -> None:
        self.options = options
        self.path = options.files[0].path
        self.info: ScorerInfo | None = None
        self._cache_bytes = 0
        settings = options.settings
        self.tokenizer = Supervisor(
            "tokenizer", "scorer.worker.tokenizing", options, settings.stall_timeout, None
        )
        self.scorer = Supervisor(
            "scorer",
            "scorer.worker.scoring",
            options,
            settings.stall_timeout,
            settings.idle_timeout,
            on_start=self._note_start,
            on_progress=self._note_progress,
        )

    @property
    def cache_bytes(self) -> int:
        return self._cache_bytes if self.scorer.pid else 0

    @property
    def is_running(self) -> bool:
        return self.scorer.is_running or self.tokenizer.is_running

    async def vocabulary(self) -> Vocabulary:
        return cast(Vocabulary, await self.tokenizer.ready())

    async def apply(
        self, rule: Callable[Concatenate[Tokenizer, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Runs a function of `scorer.text` in the tokenizing process."""
        return cast(T, await self.tokenizer.call(Apply(rule, args, kwargs)))

    async def load(self) -> ScorerInfo:
        return cast(ScorerInfo, await self.scorer.ready())

    async def score(self, work: Work | Trial) -> list[Scored]:
        return cast(list[Scored], await self.scorer.call(work))

    async def close(self) -> None:
        await asyncio.gather(self.scorer.stop(), self.tokenizer.stop())

    def framing(self, vocabulary: Vocabulary) -> Framing:
        options, settings = self.options, self.options.settings
        limits = (options.served_context or vocabulary.trained_context, settings.max_context)
        adds_bos = vocabulary.asks_for_bos if options.add_bos is None else options.add_bos
        return Framing(
            max_length=min(filter(None, limits), default=settings.initial_context),
            bos=vocabulary.bos if adds_bos else None,
        )

    async def fingerprint(self, vocabulary: Vocabulary, adapters: Iterable[Adapter]) -> str:
        overrides = self.options.settings.overrides()
        if self.options.add_bos not in (None, vocabulary.asks_for_bos):
            overrides["add_bos"] = self.options.add_bos
        return await identity.fingerprint(self.options.files, adapters, overrides)

    def _note_start(self, hello: object) -> None:
        first, self.info, self._cache_bytes = self.info is None, cast(ScorerInfo, hello), 0
        log.info("scorer %s has loaded %s", self.scorer.pid, self.path)
        for warning in self.info.warnings if first else ():
            log.warning("%s", warning)

    def _note_progress(self, progress: Progress) -> None:
        self._cache_bytes = progress.cache_bytes
