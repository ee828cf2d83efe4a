"""Reduces a row of logits to the few numbers that are kept.

Every number is a function of its row alone, so that its bits do not depend on what else was asked.
"""

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from scorer.errors import ScorerError
from scorer.messages import Draws
from scorer.scores import LOWEST_LOGPROB, Floats, Ids

# Fewer logits than this are reduced before another thread would have woken.
_LOGITS_PER_THREAD = 400_000
_STRIPES = 1024


class Top(NamedTuple):
    """The likeliest tokens of a row, best first; ties go to the lower id."""

    tokens: Ids
    logprobs: Floats


class Score(NamedTuple):
    logprob: float
    rank: int


class Query(NamedTuple):
    row: int
    top: int
    tokens: Sequence[int]
    draws: Sequence[Draws]


class Answer(NamedTuple):
    top: Top
    scores: dict[int, Score]  # of the tokens that were asked for or drawn
    drawn: dict[Draws, list[int]]


def look_up(top: Top, token: int) -> Score | None:
    """A token's score, if it is among the top."""
    found = np.flatnonzero(top.tokens == token)
    if not found.size:
        return None
    logprob = top.logprobs[found[0]]
    return Score(float(logprob), 1 + int(np.count_nonzero(top.logprobs > logprob)))


def _best(logits: Floats, count: int) -> Ids:
    # The count-th highest of the stripes' maxima is a lower bound for the count-th highest logit.
    # Finding it is several times faster than partitioning the row.
    whole = len(logits) // _STRIPES * _STRIPES
    pool = logits[:whole].reshape(-1, _STRIPES).max(axis=0) if count < _STRIPES < whole else logits
    candidates = np.flatnonzero(logits >= np.partition(pool, -count)[-count])
    order = np.argsort(-logits[candidates], kind="stable")
    return candidates[order[:count]].astype(np.int32)


def _draw(shifted: Floats, draws: Draws) -> list[int]:
    with np.errstate(over="ignore"):
        cumulative = np.cumsum(np.exp(shifted.astype(np.float64) / draws.temperature))
    points = np.array(draws.uniforms) * cumulative[-1]
    return [int(token) for token in np.searchsorted(cumulative, points, side="right")]


def _reduce(logits: Floats, query: Query, buffers: Floats) -> Answer:
    best = _best(logits, min(query.top, len(logits)))
    shifted, scratch = buffers
    total = math.nan
    if best.size and math.isfinite(peak := logits[best[0]]):
        np.subtract(logits, peak, out=shifted)
        total = float(np.exp(shifted, out=scratch).sum())
    if not math.isfinite(total):
        raise ScorerError("the model computed NaN or infinite logits; the GGUF may be damaged")
    normaliser = np.float32(math.log(total))
    top = Top(best, np.maximum(shifted[best] - normaliser, np.float32(LOWEST_LOGPROB)))
    drawn = {draws: _draw(shifted, draws) for draws in query.draws}

    scores = {}
    for token in set(query.tokens).union(*drawn.values()):
        score = look_up(top, token)
        if score is None:
            logprob = max(float(shifted[token] - normaliser), LOWEST_LOGPROB)
            # Ranks compare the rounded scores, as `look_up` does.
            np.subtract(shifted, normaliser, out=scratch)
            score = Score(logprob, 1 + int(np.count_nonzero(scratch > np.float32(logprob))))
        scores[token] = score
    return Answer(top, scores, drawn)


def _reduce_all(logits: Floats, queries: Sequence[Query]) -> list[Answer]:
    # Row by row in reused buffers, which stay in the processor's cache.
    buffers = np.empty((2, logits.shape[1]), np.float32)
    return [_reduce(logits[query.row], query, buffers) for query in queries]


class Reducer:
    """Reduces the rows of a batch, on several threads when they are many."""

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._pool = ThreadPoolExecutor(threads, thread_name_prefix="rows")

    def reduce(self, logits: Floats, queries: Sequence[Query]) -> list[Answer]:
        threads = min(self._threads, len(queries) * logits.shape[1] // _LOGITS_PER_THREAD)
        if threads < 2:
            return _reduce_all(logits, queries)
        share = math.ceil(len(queries) / threads)
        parts = [
            self._pool.submit(_reduce_all, logits, queries[start : start + share])
            for start in range(0, len(queries), share)
        ]
        for part in parts:
            part.exception()  # even after a failure, no thread may outlive the logits
        return [answer for part in parts for answer in part.result()]
