"""One run of llama-server, paired with our copy of its model."""

import asyncio
import os
from dataclasses import dataclass
from typing import Any

from proxy.errors import ApiError
from proxy.models import adapters, files, verification
from proxy.models.adapters import Active
from proxy.models.model import Model
from proxy.models.props import Props
from proxy.settings import Settings
from proxy.tasks import Once
from proxy.upstream import Caller, Upstream
from scorer.fim import FimTokens
from scorer.messages import FileVersion
from scorer.vocabulary import Vocabulary


@dataclass(eq=False)
class Serving:
    """Remembers what was learnt from this llama-server, if there is one."""

    settings: Settings
    upstream: Upstream | None
    props: Props
    model: Model
    replaced: bool = False

    def __post_init__(self) -> None:
        self.verified = False
        self._vocabulary: Once[Vocabulary] = Once()
        self._differences: dict[frozenset[FileVersion], Once[str]] = {}
        self._has_adapters = self.upstream is not None
        self._refusal = ""
        self._first_versions: dict[str, FileVersion] = {}
        self._adapter_paths: dict[str, str] = {}
        self._suffix_first: Once[bool] = Once()

    async def vocabulary(self, caller: Caller) -> Vocabulary:
        async def load() -> Vocabulary:
            vocabulary = await self.model.vocabulary()
            if self.upstream and self.settings.verify_model:
                meta = await verification.metadata(self.upstream, caller, self.props)
                self._refuse(verification.compare_vocabulary(meta, vocabulary))
            return vocabulary

        return await self._vocabulary.get(load)

    @property
    def known_vocabulary(self) -> Vocabulary | None:
        return self._vocabulary.peek()

    def context(self, vocabulary: Vocabulary) -> int:
        """The most tokens that a request may hold."""
        served = self.props.context or vocabulary.trained_context
        limits = [limit for limit in (served, self.settings.scorer.max_context) if limit]
        return min(limits, default=self.settings.scorer.initial_context)

    def bos(self, vocabulary: Vocabulary) -> int | None:
        """The token that prompts must start with, if any."""
        wanted = self.settings.add_bos
        return vocabulary.bos if (vocabulary.asks_for_bos if wanted is None else wanted) else None

    async def adapters(self, caller: Caller, requested: dict[int, float], asleep: bool) -> Active:
        listed: list[dict[str, Any]] = []
        # Asking wakes a sleeping server. One that started with no adapters cannot gain any.
        may_have_restarted = not (self.props.shows_restarts or asleep)
        if self.upstream and (self._has_adapters or may_have_restarted):
            listed = await self.upstream.json("/lora-adapters", caller)
            self._has_adapters = bool(listed)
        return await adapters.resolve(listed, requested, self._adapter_paths, self.model.path)

    async def verify(self, caller: Caller, active: Active) -> None:
        """Raises a 409 unless the scorer, with these adapter files, agrees with llama-server."""
        if upstream := self.upstream if self.settings.verify_model else None:
            vocabulary = await self.vocabulary(caller)
            check = verification.Check(upstream, caller, self.props, self.model, vocabulary, active)
            key = frozenset(adapter.file for adapter in active.values())

            async def compare() -> str:
                return await check.find_difference(self.settings.add_bos, await self._doubts(key))

            self._refusal = await self._differences.setdefault(key, Once()).get(compare)
            self._refuse(self._refusal)
        self.verified = True

    async def _doubts(self, adapter_files: frozenset[FileVersion]) -> bool:
        """Whether the files themselves suggest that llama-server holds other weights."""
        first = self._first_versions
        rewritten = [file for file in adapter_files if first.setdefault(file.path, file) != file]
        if self.replaced or rewritten:
            return True
        named = await asyncio.to_thread(files.find, self.props.model_path)
        if named is None or os.path.samefile(named, self.model.path):
            return False
        return await files.digest(files.versions(named)) != await files.digest(self.model.files)

    def _refuse(self, difference: str) -> None:
        if difference:
            raise ApiError(
                409,
                f"The scorer's model ({self.model.path}) is not the one that llama-server runs "
                f"({self.props.model_path}): {difference} To score anyway, set "
                "verify_model: false.",
            )

    def fim_tokens(self, vocabulary: Vocabulary) -> FimTokens:
        if not self.settings.fim.enabled:
            return FimTokens()
        overrides = {}
        for role, text in self.settings.fim.tokens:
            if text is not None:
                overrides[role] = _named_token(vocabulary, text, f"fim.tokens.{role}")
        return vocabulary.fim._replace(**overrides)

    async def suffix_first(self, caller: Caller, vocabulary: Vocabulary) -> bool:
        upstream, tokens = self.upstream, vocabulary.fim
        if self.settings.fim.order or upstream is None or tokens.missing():
            return self.settings.fim.order == "suffix_first"

        async def ask() -> bool:
            # Only the prompt that /infill builds shows whether --spm-infill is on.
            body = {"input_prefix": "", "input_suffix": "", "n_predict": 1}
            prompt: str = (await upstream.json("/infill", caller, body))["prompt"]
            pre, suf = (vocabulary.spelling(token) or "" for token in (tokens.pre, tokens.suf))
            return prompt.find(suf) < prompt.find(pre)

        return await self._suffix_first.get(ask)

    @property
    def known_fim_order(self) -> str | None:
        vocabulary = self.known_vocabulary
        if vocabulary is None or self.fim_tokens(vocabulary).missing():
            return None
        if self.settings.fim.order or self.upstream is None or vocabulary.fim.missing():
            return self.settings.fim.order or "prefix_first"
        return {True: "suffix_first", False: "prefix_first", None: None}[self._suffix_first.peek()]

    async def prepare(self, caller: Caller, asleep: bool) -> None:
        """Does ahead of time what the first request would wait for, without waking the server."""
        vocabulary = await self.vocabulary(caller)
        if not self.model.scorer.resting:
            await self.model.load()
            await adapters.fingerprint(self.model.files, {}, "")
        if not self.verified:
            self._refuse(self._refusal)
        if not (self.verified or asleep):
            await self.verify(caller, await self.adapters(caller, {}, asleep))
            if not self.fim_tokens(vocabulary).missing():
                await self.suffix_first(caller, vocabulary)


def _named_token(vocabulary: Vocabulary, text: str, setting: str) -> int:
    if text.isdecimal() and int(text) < len(vocabulary):
        return int(text)
    if text in vocabulary.keys:
        return vocabulary.keys.index(text)
    raise ApiError(501, f"{setting} is {text!r}, which is no token or id of this model")
