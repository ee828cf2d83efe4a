"""What the library returns. Log-probabilities are natural logarithms."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from scorer.scores import Entry
from scorer.text.labels import Answer
from scorer.text.vocabulary import Vocabulary


@dataclass(frozen=True, slots=True)
class Alternative:
    id: int
    text: str
    logprob: float


@dataclass(frozen=True, slots=True)
class TokenScore:
    id: int
    text: str  # distinct for each id; a part of a character is `bytes:\xe2\x80`
    offset: int  # of the character in which the token starts
    logprob: float | None  # None for a first token with nothing before it
    rank: int | None  # 1 for the likeliest token; None on a llama-server beyond the top 20
    top: tuple[Alternative, ...]  # the likeliest tokens at this position, best first


@dataclass(frozen=True, slots=True)
class Score:
    """Of a continuation, given its context."""

    logprob: float
    is_greedy: bool
    n_tokens: int
    tokens: tuple[TokenScore, ...] | None = None  # only if `top` was given


@dataclass(frozen=True, slots=True)
class LabelScores:
    """Of the labels after one prompt, in the order given."""

    logprobs: tuple[float, ...]  # in the whole vocabulary
    probabilities: tuple[float, ...]  # among the labels, so they sum to 1
    mass: float  # the probability of all labels together; if it is low, the model says other things

    @classmethod
    def of(cls, answer: Answer) -> "LabelScores":
        shares = answer.among_labels().tolist()
        return cls(tuple(answer.logprobs.tolist()), tuple(shares), answer.mass)


@dataclass(frozen=True, slots=True)
class Perplexity:
    perplexity: float  # per token, so it compares only models with the same vocabulary
    bits_per_byte: float
    logprob: float
    n_tokens: int
    window: int
    stride: int

    @classmethod
    def of(cls, scores: Sequence[Score], n_bytes: int, window: int, stride: int) -> "Perplexity":
        logprob = math.fsum(score.logprob for score in scores)
        n_tokens = sum(score.n_tokens for score in scores)
        try:
            perplexity = math.exp(-logprob / n_tokens)
        except OverflowError:
            perplexity = math.inf
        bits_per_byte = -logprob / math.log(2) / n_bytes if n_bytes else math.nan
        return cls(perplexity, bits_per_byte, logprob, n_tokens, window, stride)


def token_scores(
    vocabulary: Vocabulary, entries: Sequence[Entry], offsets: Sequence[int]
) -> list[TokenScore]:
    keys, scores = vocabulary.keys, []
    for (token, logprob, rank, top), offset in zip(entries, offsets, strict=True):
        alternatives = tuple(Alternative(other, keys[other], value) for other, value in top)
        scores.append(TokenScore(token, keys[token], offset, logprob, rank, alternatives))
    return scores
