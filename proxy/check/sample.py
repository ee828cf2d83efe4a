"""The text that the checks score, and the ways in which they send it to a model."""

import time
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from scorer import agreement
from scorer.errors import InputError
from scorer.identity import Adapter
from scorer.model import Model
from scorer.scores import Floats, Ids
from scorer.text import prompts
from scorer.work import Scored, Span, Trial, Work

TOP = 10
_SCORED = 16  # tokens of each span
# A context of 256 tokens or more is decoded in large batches, and a shorter one in small batches.
_CONTEXTS = {"short prompts": 40, "long prompts": 260}
_TIMED, _CHOICES = 256, 4


@dataclass(frozen=True)
class Subject:
    """A loaded model, with the sample text in its own tokens."""

    model: Model
    adapters: tuple[Adapter, ...]
    ids: Ids

    @classmethod
    async def of(cls, model: Model, adapters: tuple[Adapter, ...] = ()) -> Self:
        await model.load()
        vocabulary = await model.vocabulary()
        framing = model.framing(vocabulary)
        ids = await model.apply(prompts.encode, agreement.TEXT)
        bos = [] if framing.bos is None else [framing.bos]
        # The second half runs backwards, since a model predicts a repeated text too easily.
        sample = np.array([*bos, *ids, *reversed(ids)][: framing.max_length - 1], np.int32)
        if len(sample) < min(_CONTEXTS.values()) + 2 * _SCORED:
            raise InputError(f"a context of {framing.max_length} tokens is too short to check")
        return cls(model, adapters, sample)

    def questions(self) -> dict[str, list[Span]]:
        """For each length, two answers after one context, and one after a part of that context."""
        found = {}
        for name, length in _CONTEXTS.items():
            if length + 2 * _SCORED <= len(self.ids):
                context, answers = self.ids[:length], self.ids[length : length + 2 * _SCORED]
                pairs = [(context, answer) for answer in np.split(answers, 2)]
                pairs.append((context[:-3], answers[:_SCORED]))
                found[name] = [Span(np.concatenate(pair), len(pair[0])) for pair in pairs]
        return found

    def _work(self, spans: list[Span], use_cache: bool = False) -> Work:
        return Work(spans, TOP, use_cache, self.adapters, bulk=True)

    async def together(self, spans: list[Span]) -> list[Scored]:
        return await self.model.score(self._work(spans))

    async def alone(self, spans: list[Span]) -> list[Scored]:
        return [(await self.together([span]))[0] for span in spans]

    async def from_the_cache(self, spans: list[Span]) -> list[Scored]:
        """One at a time and backwards, so that each finds another's context in the KV cache."""
        works = (self._work([span], use_cache=True) for span in reversed(spans))
        return [(await self.model.score(work))[0] for work in works][::-1]

    async def rounded_otherwise(self, spans: list[Span], quantises_cache: bool) -> list[Scored]:
        trial = Trial(self._work(spans), {}, 0)
        return await agreement.rounded_otherwise(self.model, trial, quantises_cache)

    async def speeds(self) -> dict[str, float]:
        """Tokens a second, with nothing cached. Earlier checks have warmed the model up."""
        text = self.ids[:_TIMED][::-1].copy()
        half = len(text) // 2
        endings = np.array_split(text[half:], 2 * _CHOICES)[:_CHOICES]
        choices = [Span(np.concatenate([text[:half], ending]), half) for ending in endings]
        speeds = {}
        for name, spans, tokens in (
            ("text", [Span(text, 1)], len(text)),
            ("multiple_choice", choices, half + sum(map(len, endings))),
        ):
            started = time.perf_counter()
            await self.model.score(replace(self._work(spans), top=0))
            speeds[name] = round(tokens / (time.perf_counter() - started), 1)
        return speeds


def tops(results: list[Scored]) -> Floats:
    return np.concatenate([result.scores.top_logprobs for result in results])


def named(results: list[Scored]) -> Floats:
    return np.concatenate([result.named for result in results])


def naming_tops(spans: list[Span], results: list[Scored]) -> list[Span]:
    """The same spans, which also ask for the scores of the likeliest tokens in these results."""
    pairs = zip(spans, results, strict=True)
    return [span._replace(named=result.scores.top_tokens) for span, result in pairs]
