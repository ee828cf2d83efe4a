"""Compares log-probabilities with a llama-server whose settings or weights cannot be seen.

llama-server generates a few tokens, and the scorer scores them twice: once with its real settings,
and once with a change that only affects rounding. The distance between those two runs is the
model's rounding noise. llama-server's scores should be no further from ours than that.
"""

import logging
import time
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from proxy.http.errors import ApiError, UpstreamError
from proxy.models.adapters import Active
from proxy.models.mirror import Mirror
from proxy.upstream.client import Caller, Upstream
from proxy.upstream.contents import is_real, to_entry
from scorer.agreement import LEAST_NOISE, MOST_NOISES_ACROSS_DEVICES, distance
from scorer.errors import LoadError
from scorer.model import Model
from scorer.options import DEFAULT_CACHE_TYPE, ScorerOptions
from scorer.text.vocabulary import Vocabulary
from scorer.work import Span, Trial, Work

log = logging.getLogger(__name__)

_GENERATED = 32
_COMPARED, _KNOWN = 10, 256  # alternatives from llama-server, and from the scorer
_BATCH, _CONTROL_BATCH = 256, 32  # these two sizes use different attention kernels
_MOST_NOISES = 1.3  # the distance between equal models; benchmarks gave 0.8 to 1.2
_MUCH_FASTER, _NOTICEABLE = 10, 1.0  # a ratio, and seconds

Changes = dict[str, object]
Values = NDArray[np.float64]  # for each generated token, those of llama-server's alternatives


@dataclass(frozen=True)
class OurModel:
    """The scorer's side of a comparison with llama-server."""

    model: Model
    options: ScorerOptions
    vocabulary: Vocabulary
    adapters: Active


def _cache(key: str, value: str) -> Changes:
    return {"cache_type_k": key, "cache_type_v": value}


@dataclass
class Probe:
    upstream: Upstream
    caller: Caller
    ours: OurModel
    mirror: Mirror
    server_is_much_faster: bool = False

    @property
    def kernels_differ(self) -> bool:
        """Whether one side seems to compute on a GPU and the other on the CPU."""
        info = self.ours.model.describe().info
        return (self.mirror.is_on_a_gpu or self.server_is_much_faster) != bool(
            info and info.gpu_layers
        )

    async def difference(self, prompt: list[int]) -> str:
        """Empty if the two agree."""
        log.info("comparing log-probabilities with llama-server's")
        theirs, started = await self._sample(prompt), time.monotonic()
        ours = await self._score({})
        seconds = time.monotonic() - started
        self.server_is_much_faster = seconds > max(_MUCH_FASTER * self._their_seconds, _NOTICEABLE)
        control = await self._control()
        noise, gap = max(distance(ours, control), LEAST_NOISE), distance(theirs, ours)
        # On unquantised weights, a q8_0 cache is within the noise but plainly nearer the control.
        if gap > noise / 2 and distance(theirs, control) < gap / 2:
            return "their log-probabilities differ, as with another type of KV cache"
        if gap > (MOST_NOISES_ACROSS_DEVICES if self.kernels_differ else _MOST_NOISES) * noise:
            return (
                f"their log-probabilities differ by {gap / noise:.1f} times this model's rounding"
            )
        found = f"they differ by {gap:.3f}, and this model's rounding is {noise:.3f}"
        if self.mirror.theirs is None:
            log.warning(
                "llama-server's settings cannot be read, so its logprobs were probed: %s. "
                "A q8_0 cache, a small change of RoPE, a faint control vector or a light fine-tune "
                "cannot be ruled out; to be sure, give its flags as upstream_flags, or use "
                "--engine server",
                found,
            )
        else:
            log.info(
                "llama-server's weights cannot be seen, so its logprobs were probed: %s. "
                "A light fine-tune cannot be ruled out",
                found,
            )
        return ""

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
            "ignore_eos": False,
            "logit_bias": [],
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
        self._their_seconds = reply["timings"]["prompt_ms"] / 1000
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
        """llama-server's own settings, so that an override of ours is not taken for a mismatch."""
        theirs = self.mirror.theirs
        if theirs is None or not self.mirror.is_certain:
            return {}
        return {
            name: value for name, value in theirs if name.startswith(("rope", "yarn", "cache_t"))
        }

    async def _control(self) -> Values:
        """The second run: with a q8_0 cache, or an f16 one if the served cache is quantised."""
        served = self.ours.options.settings.model_copy(update=self._served())
        other = DEFAULT_CACHE_TYPE if served.quantises_cache else "q8_0"
        try:
            return await self._score(_cache(other, other), _CONTROL_BATCH)
        except LoadError:
            return await self._score({}, _CONTROL_BATCH)


def _failure(reason: str) -> ApiError:
    return ApiError(
        502, f"the check that both hold the same model failed ({reason}); see verify_model"
    )
