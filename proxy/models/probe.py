"""Tells whether a llama-server, whose settings we know, holds the same weights as we do.

llama-server generates a few tokens, and the scorer scores them twice: once with its real settings,
and once with a change that only affects rounding. The distance between those two runs is the
model's rounding noise. llama-server's scores should be no further from ours than that.
"""

import logging
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from proxy.http.errors import ApiError, UpstreamError
from proxy.models.adapters import Active
from proxy.models.mirror import Mirror
from proxy.upstream.client import Caller, Upstream
from proxy.upstream.contents import is_real, to_entry
from scorer.agreement import LEAST_NOISE, MOST_NOISES_ACROSS_DEVICES, distance, rounded_otherwise
from scorer.model import Model
from scorer.options import ScorerOptions
from scorer.text.vocabulary import Vocabulary
from scorer.work import Scored, Span, Trial, Work

log = logging.getLogger(__name__)

_GENERATED = 32
_COMPARED, _KNOWN = 10, 256  # alternatives from llama-server, and from the scorer
_BATCH = 256  # the control's smaller batches use another attention kernel
_MOST_NOISES = 1.3  # the distance between equal models; benchmarks gave 0.8 to 1.2

Values = NDArray[np.float64]  # for each generated token, those of llama-server's alternatives


@dataclass(frozen=True)
class OurModel:
    """The scorer's side of a comparison with llama-server."""

    model: Model
    options: ScorerOptions
    vocabulary: Vocabulary
    adapters: Active


@dataclass
class Probe:
    upstream: Upstream
    caller: Caller
    ours: OurModel
    mirror: Mirror

    async def difference(self, prompt: list[int]) -> str:
        """Empty if the two agree."""
        theirs, model = await self._sample(prompt), self.ours.model
        # With llama-server's own settings, so that an override of ours is no mismatch.
        served = self.mirror.theirs or self.ours.options.settings
        changes = {k: v for k, v in served if k.startswith(("rope", "yarn", "cache_t"))}
        trial = Trial(self._work, changes, _BATCH)
        ours = self._values(await model.score(trial))
        control = self._values(await rounded_otherwise(model, trial, served.quantises_cache))
        noise, gap = max(distance(ours, control), LEAST_NOISE), distance(theirs, ours)
        log.info("llama-server's weights were probed: distance %.3f, rounding %.3f", gap, noise)
        uses_a_gpu = self.mirror.gpu_layers or (await model.load()).gpu_layers
        if gap <= (MOST_NOISES_ACROSS_DEVICES if uses_a_gpu else _MOST_NOISES) * noise:
            return ""
        return f"their log-probabilities differ by {gap / noise:.1f} times this model's rounding"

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
        entries = zip(
            reply.get("tokens", ()), reply.get("completion_probabilities", ()), strict=False
        )
        self._tops = {
            index: dict(to_entry(content).top)
            for index, (token, content) in enumerate(entries)
            if content.get("id") == token and is_real(content)
        }
        if not self._tops:
            raise _failure("llama-server gave no tokens with log-probabilities")
        span = Span.of(prompt + reply["tokens"], len(prompt))
        adapters = tuple(self.ours.adapters.values())
        self._work = Work([span], _KNOWN, use_cache=False, adapters=adapters, counted=False)
        return np.array([list(top.values()) for top in self._tops.values()])

    def _values(self, results: list[Scored]) -> Values:
        entries, rows = results[0].scores.entries(), []
        for index, top in self._tops.items():
            known, lowest = dict(entries[index].top), entries[index].top[-1][1]
            rows.append([known.get(token, lowest) for token in top])
        return np.array(rows)


def _failure(reason: str) -> ApiError:
    return ApiError(
        502, f"the check that both hold the same model failed ({reason}); see verify_model"
    )
