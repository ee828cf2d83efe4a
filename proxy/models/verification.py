"""Checks that the scorer and llama-server hold the same model."""

import asyncio
import os
from typing import Any

from proxy.models import files
from proxy.models.mirror import Mirror
from proxy.models.probe import OTHER_FILE, TEXT, OurModel, Probe, Verdict
from proxy.upstream.client import Caller, Upstream
from proxy.upstream.props import Props, listing
from scorer import identity
from scorer.errors import ModelMismatch
from scorer.identity import FileVersion
from scorer.model import Model
from scorer.options import ScorerOptions
from scorer.tasks import Once
from scorer.text import prompts
from scorer.text.vocabulary import Vocabulary


class Verifier:
    """Remembers the verdicts on one run of llama-server."""

    def __init__(self, upstream: Upstream, props: Props, mirror: Mirror, replaced: bool) -> None:
        self._upstream = upstream
        self._props = props
        self._mirror = mirror
        self._replaced = replaced
        self._verdicts: dict[frozenset[FileVersion], Once[Verdict]] = {}
        self._last_mismatch = ""
        self._first_versions: dict[str, FileVersion] = {}
        is_named = mirror.settings.cache_type_k or mirror.settings.cache_type_v
        self.tries_caches = not (mirror.is_certain or is_named)  # until the first verdict

    async def check_vocabulary(self, caller: Caller, model: Model, vocabulary: Vocabulary) -> None:
        if difference := await self._compare_metadata(caller, n_vocab=len(vocabulary)):
            raise ModelMismatch(self._describe(model, difference))

    async def check_weights(self, caller: Caller, ours: OurModel) -> dict[str, object]:
        """Returns the settings that the scorer must change to agree."""
        self._mirror.require_faithful()
        once = self._verdicts.setdefault(frozenset(a.file for a in ours.adapters.values()), Once())
        verdict = await once.get(lambda: self._judge(caller, ours))
        self._last_mismatch = verdict.difference and self._describe(ours.model, verdict.difference)
        self.raise_known_mismatch()
        self.tries_caches = False
        return verdict.changes

    def raise_known_mismatch(self) -> None:
        self._mirror.require_faithful()
        if self._last_mismatch:
            raise ModelMismatch(self._last_mismatch)

    async def _judge(self, caller: Caller, ours: OurModel) -> Verdict:
        model, vocabulary = ours.model, ours.vocabulary
        info = await model.load()
        sizes = {"n_params": info.parameters, "size": info.tensor_bytes}
        if difference := await self._compare_metadata(caller, **sizes):
            return Verdict(difference)

        ids = await model.apply(prompts.encode, TEXT)
        body = {"content": TEXT, "add_special": True}
        theirs = (await self._upstream.json("/tokenize", caller, body))["tokens"]
        bos = theirs[:1] if theirs[:1] == [vocabulary.bos] else []
        if theirs[len(bos) :][: len(ids)] != ids:
            return Verdict(f"they tokenize the same text differently. {OTHER_FILE}")
        if ours.options.add_bos is None and bool(bos) != vocabulary.asks_for_bos:
            return Verdict(f"only one of them adds BOS. Set add_bos: {str(bool(bos)).lower()}.")

        adapter_files = [adapter.file for adapter in ours.adapters.values()]
        if self._is_seen_to_hold(ours.options, adapter_files):
            return Verdict()
        probe = Probe(self._upstream, caller, ours, self._mirror)
        files_differ = await self._files_differ(ours.options, adapter_files)
        return await probe.judge(bos + ids, self.tries_caches, files_differ)

    def _is_seen_to_hold(self, options: ScorerOptions, adapter_files: list[FileVersion]) -> bool:
        process = self._mirror.process
        copied = [*adapter_files, *(vector.file for vector in options.control_vectors)]
        return bool(
            process
            and self._mirror.is_certain
            and all(map(process.holds, options.files))
            and all(map(process.started_after, copied))
        )

    async def _files_differ(self, options: ScorerOptions, adapter_files: list[FileVersion]) -> bool:
        """Whether the files themselves suggest that llama-server holds other weights."""
        first = self._first_versions
        rewritten = [file for file in adapter_files if first.setdefault(file.path, file) != file]
        if self._replaced or rewritten:
            return True
        named = await asyncio.to_thread(files.find, self._props.model_path)
        if named is None:
            return False
        versions, process = identity.versions(named), self._mirror.process
        if process and not all(map(process.started_after, versions)):
            return True
        if os.path.samefile(named, options.files[0].path):
            return False
        return await identity.digest(versions) != await identity.digest(options.files)

    async def _compare_metadata(self, caller: Caller, **ours: int) -> str:
        meta: dict[str, Any] = (await listing(self._upstream, caller)).get("meta") or {}
        for name, value in ours.items():
            if meta.get(name, value) != value:
                return f"its {name} is {value}, and llama-server's is {meta[name]}. {OTHER_FILE}"
        return ""

    def _describe(self, model: Model, difference: str) -> str:
        return (
            f"The scorer's model ({model.path}) is not the one that llama-server runs "
            f"({self._props.model_path}): {difference} To score anyway, set verify_model: false."
        )
