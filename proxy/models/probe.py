"""Compares log-probabilities with a llama-server whose settings or weights cannot be seen.

llama-server generates a few tokens, and the scorer scores them twice: as it is set up, and as a
control under a change that amounts to rounding. The distance between those two is this model's own
noise, and everything is judged against it.

If llama-server lies further off, the scorer tries the usual causes. A coarse cache rounds
chaotically, so the right type brings the scorer hardly closer. But it moves the scores in the same
direction as llama-server's have moved, so a cause is judged by that correlation.
"""

import contextlib
import logging
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from proxy.http.errors import ApiError, UpstreamError
from proxy.models.adapters import Active
from proxy.models.mirror import Mirror
from proxy.upstream.client import Caller, Upstream
from proxy.upstream.contents import is_real, to_entry
from scorer.errors import LoadError
from scorer.model import Model
from scorer.options import DEFAULT_CACHE_TYPE, Overrides, ScorerOptions
from scorer.text.vocabulary import Vocabulary
from scorer.work import Span, Trial, Work

log = logging.getLogger(__name__)

TEXT = (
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
OTHER_FILE = "Name llama-server's GGUF with --model, or restart it if its file was replaced."

_GENERATED = 32
_COMPARED, _KNOWN = 10, 256  # alternatives from llama-server, and from the scorer
_BATCH, _CONTROL_BATCH = 256, 32  # on either side of the change of attention kernel
_LEAST_NOISE = 0.01  # nats; what two builds may differ by, however exact the weights

# In multiples of the noise.
_NEEDS_NO_CAUSE = 1.3
_MOST_UNEXPLAINED = 2.0
_MOST_BETWEEN_OTHER_FILES = 1.5
# Correlations. Part of a cache's error is chaotic, and none of RoPE's is.
_EXPLAINS_CACHE, _EXPLAINS_ROPE = 0.25, 0.5
_SAME_SIZE = 1.6  # a cache type must also do about as much harm as is seen
_CACHE_TYPES = (  # the commonest first
    *(("q4_0", "q4_0"), ("q8_0", "q4_0"), ("q5_1", "q5_1"), ("q5_0", "q5_0")),
    *(("q4_1", "q4_1"), ("iq4_nl", "iq4_nl")),
)

Changes = dict[str, object]
Values = NDArray[np.float64]  # for each generated token, those of llama-server's alternatives


@dataclass(frozen=True)
class OurModel:
    """The scorer's side of a comparison with llama-server."""

    model: Model
    options: ScorerOptions
    vocabulary: Vocabulary
    adapters: Active


@dataclass(frozen=True)
class Verdict:
    difference: str = ""  # with its cure; empty if they agree
    changes: Changes = field(default_factory=dict)  # under which they agree


def distance(first: Values, second: Values) -> float:
    """The median over tokens, since one expert that flips moves a single token far."""
    return float(np.median(np.abs(first - second).mean(axis=1)))


def correlation(first: Values, second: Values) -> float:
    """Of two sets of differences, with their outliers tamed."""
    scales = [3 * np.median(np.abs(values)) for values in (first, second)]
    if not all(scales):
        return 0.0
    tamed = [np.tanh(v / scale).ravel() for v, scale in zip((first, second), scales, strict=True)]
    return float(np.corrcoef(tamed)[0, 1])


def _cache(key: str, value: str) -> Changes:
    return {"cache_type_k": key, "cache_type_v": value}


@dataclass
class Probe:
    upstream: Upstream
    caller: Caller
    ours: OurModel
    mirror: Mirror

    async def judge(self, prompt: list[int], tries_caches: bool, files_differ: bool) -> Verdict:
        log.info("comparing log-probabilities with llama-server's")
        theirs = await self._sample(prompt)
        ours = await self._score({})
        control, control_changes = await self._control()
        noise, gap = max(distance(ours, control), _LEAST_NOISE), distance(theirs, ours)
        # Only on exact weights does a q8_0 cache stand out from the rest of the rounding.
        is_q8 = gap > noise / 2 and distance(theirs, control) < gap / 2
        if tries_caches and control_changes and is_q8:
            return self._accept(gap, noise, control_changes)
        if gap <= _NEEDS_NO_CAUSE * noise:
            return self._accept(gap, noise, {})

        # The control stands in on one side, so that the two share no rounding.
        for changes in (_cache(*types) for types in _CACHE_TYPES if tries_caches):
            with contextlib.suppress(LoadError):  # not every type suits every model
                tried = await self._score(changes)
                is_same_size = gap / _SAME_SIZE < distance(tried, ours) < gap * _SAME_SIZE
                if is_same_size and correlation(theirs - ours, tried - control) > _EXPLAINS_CACHE:
                    return self._accept(gap, noise, changes)
        found = f"their log-probabilities differ by {gap / noise:.1f} times this model's rounding"
        for cause, changes in self._rope_causes():
            tried = await self._score(changes)
            if correlation(theirs - ours, tried - control) > _EXPLAINS_ROPE:
                return Verdict(
                    f"{found}, as with {cause}, so their RoPE values probably differ. Give "
                    "llama-server's flags as upstream_flags, or set scorer.rope_scaling, "
                    "rope_freq_base, rope_freq_scale and yarn_orig_ctx. If those agree, look for "
                    "a control vector (scorer.control_vector), which can move scores alike."
                )
        if gap <= (_MOST_BETWEEN_OTHER_FILES if files_differ else _MOST_UNEXPLAINED) * noise:
            return self._accept(gap, noise, {})
        if files_differ or self.mirror.is_certain:
            return Verdict(f"{found}, so it probably holds other weights. {OTHER_FILE}")
        longrope = (
            ", LongRoPE's other side (scorer.longrope)" if self.ours.vocabulary.longrope else ""
        )
        return Verdict(
            f"{found}, as with other weights, a control vector (scorer.control_vector){longrope}, "
            "--override-kv (scorer.override_kv) or a cache type (scorer.cache_type_k, "
            f"cache_type_v). Give llama-server's flags as upstream_flags. {OTHER_FILE}"
        )

    def _accept(self, gap: float, noise: float, changes: Changes) -> Verdict:
        found = f"they differ by {gap:.3f}, and this model's rounding is {noise:.3f}"
        if changes:
            key, value = changes.values()
            found += f", which points to a {key} and {value} cache, so the scorer uses one too"
        if self.mirror.theirs is None or changes:
            log.warning(
                "llama-server's settings cannot be read, so its logprobs were probed: %s. "
                "A similar type of cache, a small change of RoPE, a faint control vector "
                "or a light fine-tune cannot be ruled out; to be sure of the settings, give its "
                "flags as upstream_flags",
                found,
            )
        else:
            log.info(
                "llama-server's weights cannot be seen, so its logprobs were probed: %s. "
                "A light fine-tune cannot be ruled out",
                found,
            )
        return Verdict(changes=changes)

    async def _sample(self, prompt: list[int]) -> Values:
        """Has llama-server generate, and keeps the work that scores the same tokens."""
        max_length = self.ours.model.framing(self.ours.vocabulary).max_length
        prompt = prompt[: max(max_length - _GENERATED - 2, 1)]
        body = {
            "prompt": prompt,
            "n_predict": _GENERATED,
            "n_probs": _COMPARED,
            "return_tokens": True,
            "cache_prompt": False,
            # No early end, and no stray bytes, on which some builds fail.
            "grammar": "root ::= [ -~]{400}",
            "temperature": 1,
            "seed": 1,
            # An empty list would mean the server's own scales.
            "lora": [{"id": id, "scale": a.scale} for id, a in self.ours.adapters.items()]
            or [{"id": 0, "scale": 0}],
        }
        try:
            reply = await self.upstream.json("/completion", self.caller, body)
        except UpstreamError as error:
            if error.status not in (400, 500):
                raise
            raise _failure(str(error)) from None
        entries = zip(reply["tokens"], reply.get("completion_probabilities", ()), strict=False)
        self._tops = {
            index: dict(to_entry(content).top)
            for index, (token, content) in enumerate(entries)
            if content["id"] == token and is_real(content)
        }
        if not self._tops:
            raise _failure("llama-server gave no log-probabilities")
        span = Span.of(prompt + reply["tokens"], len(prompt))
        adapters = tuple(self.ours.adapters.values())
        self._work = Work([span], _KNOWN, use_cache=False, adapters=adapters, counted=False)
        return np.array([list(top.values()) for top in self._tops.values()])

    async def _score(self, changes: Changes, batch_size: int = _BATCH) -> Values:
        (result,) = await self.ours.model.score(
            Trial(self._work, self._served() | changes, batch_size)
        )
        entries, rows = result.scores.entries(), []
        for index, top in self._tops.items():
            known, lowest = dict(entries[index].top), entries[index].top[-1][1]
            rows.append([known.get(token, lowest) for token in top])
        return np.array(rows)

    def _served(self) -> Changes:
        """Where a setting of ours wins over one that was read, the weights are compared without."""
        theirs = self.mirror.theirs
        if theirs is None or not self.mirror.is_certain:
            return {}
        return {
            name: value for name, value in theirs if name.startswith(("rope", "yarn", "cache_t"))
        }

    async def _control(self) -> tuple[Values, Changes]:
        """q8_0 rounds about as much as quantised kernels do. A coarser cache is its own noise."""
        served = self.ours.options.settings.model_copy(update=self._served())
        other = DEFAULT_CACHE_TYPE if served.quantises_cache else "q8_0"
        try:
            return await self._score(_cache(other, other), _CONTROL_BATCH), _cache(other, other)
        except LoadError:
            return await self._score({}, _CONTROL_BATCH), {}

    def _rope_causes(self) -> Iterator[tuple[str, Changes]]:
        base = self.ours.model.info and self.ours.model.info.rope_freq_base
        if not base or self.mirror.is_certain:
            return
        own = {name: None for name in Overrides.model_fields if name.startswith(("rope", "yarn"))}
        if own.keys() & self.ours.options.settings.overrides():
            yield "the GGUF's own values", {**own}
        yield "YaRN", {**own, "rope_scaling": "yarn", "rope_freq_scale": 0.25}
        yield "a higher frequency base", {**own, "rope_freq_base": base * 2}
        yield "a lower frequency base", {**own, "rope_freq_base": base / 4}
        yield "linear scaling", {**own, "rope_scaling": "linear", "rope_freq_scale": 0.5}


def _failure(reason: str) -> ApiError:
    return ApiError(
        502, f"the check that both hold the same model failed ({reason}); see verify_model"
    )
