"""Checks that the scorer and llama-server hold the same model.

llama-server reveals no hash and none of its overrides, so after the metadata their
log-probabilities are compared. A large distance means other weights or a control vector. A
moderate one is either the noise of a quantised KV cache or a RoPE override. To tell those apart,
the scorer tries the usual overrides itself: under noise each takes it further from llama-server,
and under an override one brings it closer.
"""

import asyncio
import os
from dataclasses import dataclass
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from proxy.http.errors import ApiError, UpstreamError
from proxy.models import files
from proxy.models.adapters import Active
from proxy.upstream.client import Caller, Upstream
from proxy.upstream.contents import align
from proxy.upstream.props import Props
from scorer import identity
from scorer.errors import ModelMismatch
from scorer.identity import FileVersion
from scorer.options import ScorerInfo
from scorer.scores import Entry
from scorer.tasks import Once
from scorer.text import prompts
from scorer.text.vocabulary import Vocabulary
from scorer.work import Scored, Span, Trial, Work
from scorer.worker.model import Model

_TEXT = (
    "The lighthouse keeper counted 47 ships in March, 112 in April and only 9 in May. She wrote "
    "each name in a green ledger: Albatross, Marigold, Quince, Tern. Her brother Osric, who mended "
    "nets in the village of Pellworth, thought the habit a waste of ink.\n\n"
    "def total(ships):\n    return sum(month.count for month in ships if month.open)\n\n"
    "In the autumn a storm took the roof off the oil store, and the ledger lay in salt water for "
    "three days. She dried it page by page above the stove. Half of the ink had run, so she asked "
    "the pilots, the harbour master and even Osric what they remembered, and each told her "
    "something else. Der Winter war lang, und niemand kam.\n\n"
    "When the inspector came, he asked how many ships had passed in April, what the first of them "
    "was called, and where her brother lived. She answered that"
)
_SHORT_PROMPT = 3
_GENERATED = 16
_COMPARED, _KNOWN = 10, 256  # alternatives from llama-server, and from the scorer
# Mean distances in nats. docs/architecture.md has the measurements behind them.
_BATCH_NOISE = 0.13
_MOST_NOISE = 0.4
_MOST_NOISE_OF_OTHER_FILES = 0.16
_CLEARLY_CLOSER = 0.85

_OTHER_FILE = "Name llama-server's GGUF with --model, or restart it if its file was replaced."


class Verifier:
    """Remembers the verdicts on one run of llama-server."""

    def __init__(self, upstream: Upstream, props: Props, model: Model, replaced: bool) -> None:
        self._upstream = upstream
        self._props = props
        self._model = model
        self._replaced = replaced
        self._differences: dict[frozenset[FileVersion], Once[str]] = {}
        self._last_difference = ""
        self._first_versions: dict[str, FileVersion] = {}

    async def check_vocabulary(self, caller: Caller, vocabulary: Vocabulary) -> None:
        meta = await _metadata(self._upstream, caller)
        self._refuse(_compare(meta, n_vocab=len(vocabulary)))

    async def check_weights(self, caller: Caller, vocabulary: Vocabulary, active: Active) -> None:
        check = _Check(self._upstream, caller, self._props, self._model, vocabulary, active)
        key = frozenset(adapter.file for adapter in active.values())

        async def compare() -> str:
            return await check.find_difference(await self._files_differ(key))

        self._last_difference = await self._differences.setdefault(key, Once()).get(compare)
        self.raise_known_mismatch()

    def raise_known_mismatch(self) -> None:
        self._refuse(self._last_difference)

    async def _files_differ(self, adapter_files: frozenset[FileVersion]) -> bool:
        """Whether the files themselves suggest that llama-server holds other weights."""
        first = self._first_versions
        rewritten = [file for file in adapter_files if first.setdefault(file.path, file) != file]
        if self._replaced or rewritten:
            return True
        named = await asyncio.to_thread(files.find, self._props.model_path)
        if named is None or os.path.samefile(named, self._model.path):
            return False
        theirs = await identity.digest(identity.versions(named))
        return theirs != await identity.digest(self._model.options.files)

    def _refuse(self, difference: str) -> None:
        if difference:
            raise ModelMismatch(
                f"The scorer's model ({self._model.path}) is not the one that llama-server runs "
                f"({self._props.model_path}): {difference} To score anyway, set "
                "verify_model: false."
            )


async def _metadata(upstream: Upstream, caller: Caller) -> dict[str, Any]:
    listed = (await upstream.json("/v1/models", caller))["data"]
    entries = [e for e in listed if not caller.model or caller.model == e["id"]]
    return (entries[0].get("meta") if entries else None) or {}


def _compare(meta: dict[str, Any], **ours: int) -> str:
    for name, value in ours.items():
        if meta.get(name, value) != value:
            return f"its {name} is {value}, and llama-server's is {meta[name]}. {_OTHER_FILE}"
    return ""


class _Probe(NamedTuple):
    """What llama-server generated, and the work that scores the same tokens."""

    theirs: list[Entry]
    work: Work

    def distance(self, results: list[Scored]) -> float:
        distances = []
        for their, our in zip(self.theirs, results[0].scores.entries(), strict=True):
            known, lowest = dict(our.top), our.top[-1][1]
            distances += [abs(value - known.get(token, lowest)) for token, value in their.top]
        return fmean(distances) if distances else 0.0


@dataclass
class _Check:
    upstream: Upstream
    caller: Caller
    props: Props
    model: Model
    vocabulary: Vocabulary
    adapters: Active

    async def find_difference(self, files_differ: bool) -> str:
        """Names the difference and its cure, if any. Other files get less allowance."""
        info = await self.model.load()
        meta = await _metadata(self.upstream, self.caller)
        if difference := _compare(meta, n_params=info.parameters, size=info.tensor_bytes):
            return difference

        ids = await self.model.apply(prompts.encode, _TEXT)
        body = {"content": _TEXT, "add_special": True}
        theirs = (await self.upstream.json("/tokenize", self.caller, body))["tokens"]
        bos = theirs[:1] if theirs[:1] == [self.vocabulary.bos] else []
        if theirs[len(bos) :][: len(ids)] != ids:
            return f"they tokenize the same text differently. {_OTHER_FILE}"
        if self.model.options.add_bos is None and bool(bos) != self.vocabulary.asks_for_bos:
            return f"only one of them adds BOS. Set add_bos: {str(bool(bos)).lower()}."

        prompt = (bos + ids)[: max(self.props.n_ctx - _GENERATED - 2, 1)]
        short, long = await self._probe(prompt[:_SHORT_PROMPT]), await self._probe(prompt)
        distance = long.distance(await self.model.score(long.work))
        if distance > _BATCH_NOISE and (likely := await self._closer_rope(info, long, distance)):
            return (
                f"their log-probabilities differ by {distance:.2f} on average, and by less with "
                f"{likely}, so their RoPE values differ. Mirror llama-server's flags with "
                "scorer.rope_scaling, rope_freq_base, rope_freq_scale and yarn_orig_ctx."
            )
        distance = max(distance, short.distance(await self.model.score(short.work)))
        if distance > (_MOST_NOISE_OF_OTHER_FILES if files_differ else _MOST_NOISE):
            return (
                f"their log-probabilities differ by {distance:.2f} on average, as with other "
                "weights, a control vector (which cannot be mirrored) or a RoPE override "
                f"(see scorer.rope_freq_base). {_OTHER_FILE}"
            )
        return ""

    async def _closer_rope(self, info: ScorerInfo, probe: _Probe, distance: float) -> str | None:
        if info.rope_freq_base is None:
            return None
        trials: dict[str, dict[str, object]] = {
            "YaRN at 2": {"rope_scaling": "yarn", "rope_freq_scale": 0.5},
            "YaRN at 4": {"rope_scaling": "yarn", "rope_freq_scale": 0.25},
            "linear scaling": {"rope_scaling": "linear", "rope_freq_scale": 0.5},
            "a higher frequency base": {"rope_freq_base": info.rope_freq_base * 2},
            "a lower frequency base": {"rope_freq_base": info.rope_freq_base / 4},
        }
        if unset := dict.fromkeys(self.model.options.settings.overrides()):
            trials["the GGUF's own values"] = {}
        distances = {
            name: probe.distance(await self.model.score(Trial(probe.work, unset | rope)))
            for name, rope in trials.items()
        }
        best = min(distances, key=distances.__getitem__)
        return best if distances[best] < min(_CLEARLY_CLOSER * distance, _MOST_NOISE) else None

    async def _probe(self, prompt: list[int]) -> _Probe:
        body = {
            "prompt": prompt,
            "n_predict": _GENERATED,
            "n_probs": _COMPARED,
            "return_tokens": True,
            "cache_prompt": False,
            # No early end, and no stray bytes, on which some builds fail.
            "grammar": "root ::= [ -~]{200}",
            "temperature": 1,
            "seed": 1,
            # An empty list would mean the server's own scales.
            "lora": [{"id": id, "scale": a.scale} for id, a in self.adapters.items()]
            or [{"id": 0, "scale": 0}],
        }
        try:
            reply = await self.upstream.json("/completion", self.caller, body)
        except UpstreamError as error:
            if error.status not in (400, 500):
                raise
            message = f"the check that both hold the same model failed ({error}); see verify_model"
            raise ApiError(502, message) from None
        theirs = align(self.vocabulary, reply["tokens"], reply.get("completion_probabilities", []))
        span = Span(np.array(prompt + reply["tokens"], np.int32), len(prompt))
        adapters = tuple(self.adapters.values())
        work = Work([span], _KNOWN, use_cache=False, adapters=adapters, counted=False)
        return _Probe(theirs, work)
