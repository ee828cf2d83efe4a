"""Checks that the local engine and llama-server hold the same model."""

import asyncio
import os
from typing import Any, NamedTuple

from proxy.models import files
from proxy.models.mirror import Mirror
from proxy.models.probe import OurModel, Probe
from proxy.upstream.client import Caller, Upstream
from scorer import identity
from scorer.agreement import TEXT
from scorer.errors import ModelMismatch, OtherModel
from scorer.identity import FileVersion
from scorer.model import Model
from scorer.options import ScorerOptions
from scorer.server.props import Props
from scorer.tasks import Once
from scorer.text import prompts
from scorer.text.vocabulary import Vocabulary

_OTHER_FILE = "Name llama-server's GGUF with --model, or restart it if its file was replaced."
_OTHER_SETTINGS = (
    "That happens with other weights, another type of KV cache, other RoPE values, a control "
    "vector or --override-kv. Give llama-server's flags as upstream_flags, or score on it with "
    "--engine server."
)


class _Mismatch(NamedTuple):
    difference: str  # with its cure
    error: type[ModelMismatch] = OtherModel


class Verifier:
    """Each check is made once for a llama-server process, and its result is kept."""

    def __init__(self, upstream: Upstream, props: Props, mirror: Mirror, replaced: bool) -> None:
        self.server_is_much_faster = False
        self._upstream = upstream
        self._props = props
        self._mirror = mirror
        self._replaced = replaced
        self._verdicts: dict[frozenset[FileVersion], Once[_Mismatch | None]] = {}
        self._last_mismatch: ModelMismatch | None = None
        self._first_versions: dict[str, FileVersion] = {}

    async def check_vocabulary(self, caller: Caller, model: Model, vocabulary: Vocabulary) -> None:
        if mismatch := await self._compare_metadata(caller, n_vocab=len(vocabulary)):
            raise self._error(model, mismatch)

    async def check_weights(self, caller: Caller, ours: OurModel) -> None:
        self._mirror.require_faithful()
        once = self._verdicts.setdefault(frozenset(a.file for a in ours.adapters.values()), Once())
        mismatch = await once.get(lambda: self._judge(caller, ours))
        self._last_mismatch = self._error(ours.model, mismatch) if mismatch else None
        self.raise_known_mismatch()

    def raise_known_mismatch(self) -> None:
        self._mirror.require_faithful()
        if error := self._last_mismatch:
            raise type(error)(*error.args)

    async def _judge(self, caller: Caller, ours: OurModel) -> _Mismatch | None:
        model, vocabulary = ours.model, ours.vocabulary
        info = await model.load()
        sizes = {"n_params": info.parameters, "size": info.tensor_bytes}
        if mismatch := await self._compare_metadata(caller, **sizes):
            return mismatch

        ids = await model.apply(prompts.encode, TEXT)
        body = {"content": TEXT, "add_special": True}
        theirs = (await self._upstream.json("/tokenize", caller, body))["tokens"]
        bos = theirs[:1] if theirs[:1] == [vocabulary.bos] else []
        if theirs[len(bos) :][: len(ids)] != ids:
            return _Mismatch(f"they tokenize a text differently. {_OTHER_FILE}", ModelMismatch)
        if ours.options.add_bos is None and bool(bos) != vocabulary.asks_for_bos:
            cure = f"Set add_bos: {str(bool(bos)).lower()}."
            return _Mismatch(f"only one of them adds BOS. {cure}", ModelMismatch)

        adapter_files = [adapter.file for adapter in ours.adapters.values()]
        if self._is_seen_to_hold(ours.options, adapter_files):
            return None
        probe = Probe(self._upstream, caller, ours, self._mirror)
        found = await probe.difference(bos + ids)
        self.server_is_much_faster = probe.server_is_much_faster
        if not found:
            return None
        # Across devices a difference proves no other weights, so the server engine may take over.
        is_proof = self._mirror.is_certain and not probe.kernels_differ
        if is_proof or await self._files_differ(ours.options, adapter_files):
            return _Mismatch(f"{found}, so it probably holds other weights. {_OTHER_FILE}")
        return _Mismatch(f"{found}. {_OTHER_SETTINGS} {_OTHER_FILE}", ModelMismatch)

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
        is_served = await is_served_file(options.files[0].path, self._props)
        return self._replaced or bool(rewritten) or is_served is False

    async def _compare_metadata(self, caller: Caller, **ours: int) -> _Mismatch | None:
        meta: dict[str, Any] = (await self._upstream.listing(caller)).get("meta") or {}
        for name, value in ours.items():
            if meta.get(name, value) != value:
                found = f"its {name} is {value}, and llama-server's is {meta[name]}"
                return _Mismatch(f"{found}. {_OTHER_FILE}")
        return None

    def _error(self, model: Model, mismatch: _Mismatch) -> ModelMismatch:
        return mismatch.error(
            f"The scorer's model ({model.describe().path}) is not the one that llama-server runs "
            f"({self._props.model_path}): {mismatch.difference} To score anyway, set "
            "verify_model: false."
        )


async def is_served_file(path: str, props: Props) -> bool | None:
    """Whether this GGUF equals the one that llama-server names. None if we cannot tell."""
    named = await asyncio.to_thread(files.find, props.model_path)
    if named is None or not os.path.isfile(path):
        return None
    if os.path.samefile(named, path):
        return True
    ours, theirs = identity.versions(path), identity.versions(named)
    return await identity.digest(ours) == await identity.digest(theirs)
