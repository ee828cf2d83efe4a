"""One version of a GGUF, held by a tokenizing and a scoring process."""

import asyncio
import logging
from collections.abc import Callable, Iterable
from typing import Concatenate, ParamSpec, TypeVar, cast

from scorer import identity
from scorer.identity import Adapter
from scorer.options import ScorerInfo, ScorerOptions
from scorer.tasks import SizeClasses, in_thread
from scorer.text.prompts import Framing
from scorer.text.vocabulary import Tokenizer, Vocabulary
from scorer.work import Scored, Trial, Work
from scorer.worker.messages import Apply, Progress, TooSlow, pickled
from scorer.worker.supervisor import Supervisor

log = logging.getLogger(__name__)

P = ParamSpec("P")
T = TypeVar("T")

# A GPU build opens its devices as it starts, which takes memory on each.
_NO_DEVICES = {
    "CUDA_VISIBLE_DEVICES": "-1",
    "HIP_VISIBLE_DEVICES": "-1",
    "GGML_DISABLE_VULKAN": "1",
}
_SHORT_COMMAND = 2**15  # bytes


class Model:
    """Each process starts when it is first needed."""

    def __init__(self, options: ScorerOptions) -> None:
        self.options = options
        self.path = options.files[0].path
        self.info: ScorerInfo | None = None
        self._cache_bytes = 0
        self._forks = SizeClasses(width=2)
        settings = options.settings
        self.tokenizer = Supervisor(
            "tokenizer", "scorer.worker.tokenizing", options, _NO_DEVICES, None
        )
        self.scorer = Supervisor(
            "scorer",
            "scorer.worker.scoring",
            options,
            (_NO_DEVICES if settings.is_cpu_only else {}) | settings.variables,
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
        """Runs a function of `scorer.text` in the tokenizing process, or if long in a fork."""
        command = Apply(rule, args, kwargs)
        if pieces := pickled(command, _SHORT_COMMAND):
            result = await self.tokenizer.call(b"".join(pieces))
            if not isinstance(result, TooSlow):
                return cast(T, result)
        pieces = pieces or await in_thread(pickled, command)
        async with self._forks.for_size(sum(map(len, pieces))):
            return cast(T, await self.tokenizer.call_in_fork(pieces))

    async def load(self) -> ScorerInfo:
        return cast(ScorerInfo, await self.scorer.ready())

    async def score(self, work: Work | Trial) -> list[Scored]:
        return cast(list[Scored], await self.scorer.call(work))

    async def close(self) -> None:
        await asyncio.gather(self.scorer.stop(), self.tokenizer.stop())

    def framing(self, vocabulary: Vocabulary) -> Framing:
        options, settings = self.options, self.options.settings
        served = options.server.n_ctx if options.server else None
        limits = (served or vocabulary.trained_context, settings.max_context)
        adds_bos = vocabulary.asks_for_bos if options.add_bos is None else options.add_bos
        return Framing(
            max_length=min(filter(None, limits), default=settings.initial_context),
            bos=vocabulary.bos if adds_bos else None,
        )

    def effective_settings(self, vocabulary: Vocabulary) -> dict[str, object]:
        key, value = self.options.settings.cache_types
        return {"cache_type_k": key, "cache_type_v": value} | self._overrides(vocabulary)

    async def fingerprint(self, vocabulary: Vocabulary, adapters: Iterable[Adapter]) -> str:
        overrides = self._overrides(vocabulary)
        if overrides.get("longrope") == "long":  # the side of a model's own context
            del overrides["longrope"]
        if vectors := self.options.control_vectors:
            overrides["control_vector"] = await identity.describe(vectors)
        return await identity.fingerprint(self.options.files, adapters, overrides)

    def _overrides(self, vocabulary: Vocabulary) -> dict[str, object]:
        options, overrides = self.options, self.options.settings.overrides()
        overrides.pop("longrope", None)
        if vocabulary.longrope:
            overrides["longrope"] = options.longrope(vocabulary.longrope.switch)
        if options.add_bos not in (None, vocabulary.asks_for_bos):
            overrides["add_bos"] = options.add_bos
        return overrides

    def _note_start(self, hello: object) -> None:
        logged = self.info.warnings if self.info else ()
        self.info, self._cache_bytes = cast(ScorerInfo, hello), 0
        log.info("scorer %s has loaded %s", self.scorer.pid, self.path)
        for warning in self.info.warnings:
            if warning not in logged:
                log.warning("%s", warning)

    def _note_progress(self, progress: Progress) -> None:
        self._cache_bytes = progress.cache_bytes
