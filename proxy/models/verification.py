"""Checks that the local engine and llama-server hold the same model."""

import asyncio
import os
from typing import Any, NamedTuple

from proxy.models import files
from proxy.models.mirror import Mirror
from proxy.models.probe import OurModel, Probe
from proxy.upstream.client import Caller, Upstream
from proxy.upstream.process import ServerProcess
from scorer import identity
from scorer.agreement import TEXT
from scorer.errors import ModelMismatch, OtherModel
from scorer.identity import FileVersion
from scorer.model import Model
from scorer.server.props import Props
from scorer.tasks import Once
from scorer.text import prompts
from scorer.text.vocabulary import Vocabulary

_OTHER_FILE = "Name llama-server's GGUF with --model, or restart it if its file was replaced."
_OTHER_FLAGS = "Check that upstream_flags holds its flags and variables, or use --engine server."


class _Mismatch(NamedTuple):
    difference: str  # with its cure
    error: type[ModelMismatch] = OtherModel


class Verifier:
    """Each check is made once for a llama-server process, and its result is kept.

    The probe cannot tell a light fine-tune from its base. So with `needs_proof`, a file that has
    changed since llama-server read it is a mismatch, and the server engine takes over.
    """

    def __init__(
        self, upstream: Upstream, props: Props, mirror: Mirror, replaced: bool, needs_proof: bool
    ) -> None:
        self._needs_proof = needs_proof
        self._upstream = upstream
        self._props = props
        self._mirror = mirror
        self._replaced = replaced
        self._verdicts: dict[frozenset[FileVersion], Once[_Mismatch | None]] = {}
        self._last_mismatch: ModelMismatch | None = None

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

        return await self._compare_weights(caller, ours, bos + ids)

    async def _compare_weights(
        self, caller: Caller, ours: OurModel, prompt: list[int]
    ) -> _Mismatch | None:
        process, weights = self._mirror.process, ours.options.files
        files = (*ours.options.every_file, *(adapter.file for adapter in ours.adapters.values()))
        are_older = all(map(process.started_after, files)) if process else not self._replaced
        if process and are_older and all(map(process.holds, weights)):
            return None
        if await is_served_file(weights[0].path, self._props, process) is False:
            return _Mismatch(f"the two files hold other weights or metadata. {_OTHER_FILE}")
        if self._needs_proof and not are_older:
            return _Mismatch(f"a file has changed since it started. {_OTHER_FILE}", ModelMismatch)
        if found := await Probe(self._upstream, caller, ours, self._mirror).difference(prompt):
            cure = _OTHER_FILE if process else f"{_OTHER_FILE} {_OTHER_FLAGS}"
            return _Mismatch(f"{found}, so it may hold other weights. {cure}", ModelMismatch)
        return None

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


async def is_served_file(
    path: str, props: Props, process: ServerProcess | None = None
) -> bool | None:
    """Whether this GGUF equals the one that llama-server names. None if we cannot tell."""
    given = str(process.inside(props.model_path)) if process else props.model_path
    named = await asyncio.to_thread(files.find, given)
    if named is None or not os.path.isfile(path):
        return None
    if os.path.samefile(named, path):
        return True
    ours, theirs = identity.versions(path), identity.versions(named)
    return await identity.digest(ours) == await identity.digest(theirs)
