"""Reduces a row of logits to the few numbers that are kept.

Every number is a function of its row alone, so that its bits do not depend on what else was asked.
"""

import math
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import NamedTuple

import numpy as np

from scorer.errors import ScorerError
from scorer.scores import LOWEST_LOGPROB, Floats, Ids
from scorer.work import Draws

# Row by row, threads spend more time handing over the interpreter lock than they save. A block of
# this size needs few numpy calls, and its reused buffers still fit the processor's cache.
_LOGITS_PER_BLOCK = 340_000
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


def _best(rows: Floats, count: int) -> Ids:
    # The count-th highest of the stripes' maxima is a lower bound for the count-th highest logit.
    # Finding it is several times faster than partitioning the row.
    height, width = rows.shape
    whole = width // _STRIPES * _STRIPES
    pool = rows
    if count < _STRIPES < whole:
        pool = rows[:, :whole].reshape(height, -1, _STRIPES).max(axis=1)
    bounds = np.partition(pool, -count)[:, -count, None]
    row, token = np.divmod(np.flatnonzero(rows >= bounds), width)
    ranked = token[np.lexsort((-rows[row, token], row))].astype(np.int32)
    starts = np.searchsorted(row, np.arange(height))
    return ranked.take(starts[:, None] + np.arange(count))


def _draw(shifted: Floats, draws: Draws) -> list[int]:
    with np.errstate(over="ignore"):
        cumulative = np.cumsum(np.exp(shifted.astype(np.float64) / draws.temperature))
    points = np.array(draws.uniforms) * cumulative[-1]
    return [int(token) for token in np.searchsorted(cumulative, points, side="right")]


def _answer(query: Query, best: Ids, shifted: Floats, total: float) -> Answer:
    normaliser = np.float32(math.log(total))
    top = Top(best, np.maximum(shifted[best] - normaliser, np.float32(LOWEST_LOGPROB)))
    drawn = {draws: _draw(shifted, draws) for draws in query.draws}

    scores = {}
    for token in set(query.tokens).union(*drawn.values()):
        score = look_up(top, token)
        if score is None:
            logprob = max(float(shifted[token] - normaliser), LOWEST_LOGPROB)
            # Ranks compare the rounded scores, as `look_up` does.
            higher = np.count_nonzero(shifted - normaliser > np.float32(logprob))
            score = Score(logprob, 1 + int(higher))
        scores[token] = score
    return Answer(top, scores, drawn)


def _reduce_block(logits: Floats, queries: Sequence[Query], buffers: Floats) -> list[Answer]:
    rows, scratch = buffers[:, : len(queries)]
    np.stack([logits[query.row] for query in queries], out=rows)
    peaks = rows.max(axis=1, keepdims=True)
    if not np.isfinite(peaks).all():
        raise ScorerError("the model computed NaN or infinite logits; the GGUF may be damaged")
    best = _best(rows, min(max(query.top for query in queries), rows.shape[1]))
    rows -= peaks
    totals = np.exp(rows, out=scratch).sum(axis=1)
    return [
        _answer(query, best[index, : query.top].copy(), rows[index], totals[index])
        for index, query in enumerate(queries)
    ]


class Reducer:
    """Reduces the rows of a batch in blocks, on several threads when they are many."""

    def __init__(self, threads: int) -> None:
        self._pool = ThreadPoolExecutor(threads, thread_name_prefix="rows")
        self._local = threading.local()

    def reduce(self, logits: Floats, queries: Sequence[Query]) -> list[Answer]:
        height = math.ceil(_LOGITS_PER_BLOCK / logits.shape[1])
        shape = (2, height, logits.shape[1])

        def reduce_from(start: int) -> list[Answer]:
            if not hasattr(self._local, "buffers"):
                self._local.buffers = np.empty(shape, np.float32)
            return _reduce_block(logits, queries[start : start + height], self._local.buffers)

        if len(queries) <= height:
            return reduce_from(0) if queries else []
        parts = [self._pool.submit(reduce_from, start) for start in range(0, len(queries), height)]
        wait(parts)  # even after a failure, no thread may outlive the logits
        return [answer for part in parts for answer in part.result()]
