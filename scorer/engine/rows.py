"""Reduces a row of logits to the few numbers that are kept.

Every number is a function of its row alone, so that its bits do not depend on what else was asked.
"""

import math
import threading
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any, NamedTuple, TypeVar

import numpy as np

from scorer.errors import ScorerError
from scorer.scores import LOWEST_LOGPROB, Floats, Ids
from scorer.work import Draws

T = TypeVar("T")

SumOfExps = Callable[[Floats, float, Floats], float]  # as `Backend.sum_of_exps`

# Row by row, threads spend more time handing over the interpreter lock than they save. A block of
# this size needs few numpy calls, and still fits the processor's cache.
_LOGITS_PER_BLOCK = 1_200_000
_STRIPES = 1024


class Top(NamedTuple):
    """The likeliest tokens of a row, best first; ties go to the lower id, and share a rank."""

    tokens: Ids
    logprobs: Floats
    ranks: Ids


class Score(NamedTuple):
    logprob: float
    rank: int


class Row(NamedTuple):
    top: Top
    scores: dict[int, Score]  # of the tokens that were asked for or drawn

    def score(self, token: int) -> Score | None:
        if known := self.scores.get(token):
            return known
        tokens = self.top.tokens.tolist()
        if token not in tokens:
            return None
        place = tokens.index(token)
        return Score(float(self.top.logprobs[place]), int(self.top.ranks[place]))


class Query(NamedTuple):
    row: int
    top: int
    tokens: Collection[int]
    draws: Collection[Draws] = ()
    readers: Sequence[Callable[[Floats, float], object]] = ()


class Answer(NamedTuple):
    row: Row
    drawn: dict[Draws, list[int]]
    readings: list[object]  # one for each reader


def numpy_sum_of_exps(row: Floats, peak: float, scratch: Floats) -> float:
    np.subtract(row, np.float32(peak), out=scratch)
    return float(np.exp(scratch, out=scratch).sum())


class Reducer:
    """Reduces the rows of a batch in blocks, on several threads when they are many."""

    def __init__(self, threads: int, sum_of_exps: SumOfExps = numpy_sum_of_exps) -> None:
        self._threads = threads
        self._pool = ThreadPoolExecutor(threads, thread_name_prefix="rows")
        self._sum_of_exps = sum_of_exps
        self._local = threading.local()
        self._copy: Floats = np.empty((0, 0), np.float32)

    def reduce(self, logits: Floats, queries: Sequence[Query]) -> list[Answer]:
        """The queries must be in the order of their rows."""
        height = math.ceil(min(_LOGITS_PER_BLOCK / logits.shape[1], len(queries) / self._threads))
        parts = self._each(lambda part: self._block(logits, queries[part]), len(queries), height)
        return [answer for part in parts for answer in part]

    def copy(self, logits: Floats) -> Floats:
        """For logits that must outlive the next decode. It is valid until the next copy."""
        if len(self._copy) < len(logits):
            self._copy = np.empty_like(logits)
        copy, height = self._copy[: len(logits)], math.ceil(len(logits) / self._threads)
        self._each(lambda part: np.copyto(copy[part], logits[part]), len(logits), height)
        return copy if len(logits) else logits

    def _each(self, function: Callable[[slice], T], count: int, height: int) -> list[T]:
        if count <= 2:
            return [function(slice(None))] if count else []
        starts = range(0, count, height)
        parts = [self._pool.submit(function, slice(start, start + height)) for start in starts]
        wait(parts)  # even after a failure, no thread may outlive the logits
        return [part.result() for part in parts]

    def _block(self, logits: Floats, queries: Sequence[Query]) -> list[Answer]:
        places = [query.row for query in queries]
        rows = logits[places[0] : places[-1] + 1]
        rows = rows if len(rows) == len(places) else logits[places]
        if len(getattr(self._local, "scratch", ())) != rows.shape[1]:
            self._local.scratch = np.empty(rows.shape[1], np.float32)
        best = _best(rows, min(max(query.top for query in queries), rows.shape[1]))
        values = np.take_along_axis(rows, best, axis=1)
        peaks = values[:, :1]
        totals = [
            self._sum_of_exps(row, peak, self._local.scratch)
            for row, peak in zip(rows, peaks[:, 0].tolist(), strict=True)
        ]
        log_totals = np.array([[math.log(total)] for total in totals], np.float32)
        tops = zip(best, _logprobs(values, peaks, log_totals), _ranks(values), strict=True)
        return [
            _answer(query, Top(*(column[: query.top].copy() for column in top)), row, peak, total)
            for query, top, row, peak, total in zip(
                queries, tops, rows, peaks[:, 0], log_totals[:, 0], strict=True
            )
        ]


def _best(rows: Floats, count: int) -> Ids:
    """Reads each row once. Only a stripe with one of the highest maxima can hold a top token."""
    height, width = rows.shape
    stripes = _STRIPES if count < _STRIPES < width else width
    whole = width // stripes * stripes
    grid, rest = rows[:, :whole].reshape(height, -1, stripes), rows[:, whole:]
    maxima = grid.max(axis=1)
    if not np.isfinite(np.maximum(maxima.max(axis=1), rest.max(axis=1, initial=-np.inf))).all():
        raise ScorerError("the model computed NaN or infinite logits; the GGUF may be damaged")
    bounds = np.partition(maxima, -count)[:, -count, None]
    row, stripe = np.nonzero(maxima >= bounds)
    hit, level = np.nonzero(grid[row, :, stripe] >= bounds[row])
    rest_row, rest_column = np.nonzero(rest >= bounds)
    token = np.concatenate([level * stripes + stripe[hit], whole + rest_column])
    row = np.concatenate([row[hit], rest_row])
    order = np.lexsort((token, -rows[row, token], row))
    starts = np.searchsorted(row[order], np.arange(height))
    return token[order].astype(np.int32).take(starts[:, None] + np.arange(count))


def _logprobs(logits: Any, peak: Any, log_total: Any) -> Any:
    return np.maximum(logits - peak - log_total, np.float32(LOWEST_LOGPROB))


def _ranks(values: Floats) -> Ids:
    ranks = np.tile(np.arange(1, values.shape[1] + 1, dtype=np.int32), (len(values), 1))
    ranks[:, 1:][values[:, 1:] == values[:, :-1]] = 0
    return np.maximum.accumulate(ranks, axis=1)


def _draw(logits: Floats, draws: Draws) -> list[int]:
    allowed = logits.astype(np.float64)
    allowed[list(draws.banned)] = -np.inf
    if not draws.temperature:
        return [int(allowed.argmax())] * len(draws.uniforms)
    with np.errstate(over="ignore"):
        cumulative = np.cumsum(np.exp((allowed - allowed.max()) / draws.temperature))
    points = np.array(draws.uniforms) * cumulative[-1]
    return [int(token) for token in np.searchsorted(cumulative, points, side="right")]


def _answer(query: Query, top: Top, logits: Floats, peak: Any, log_total: Any) -> Answer:
    row, drawn = Row(top, {}), {draws: _draw(logits, draws) for draws in query.draws}
    for token in set(query.tokens).union(*drawn.values()):
        row.scores[token] = row.score(token) or Score(
            float(_logprobs(logits[token], peak, log_total)),
            1 + int(np.count_nonzero(logits > logits[token])),
        )
    normaliser = float(peak) + float(log_total)
    return Answer(row, drawn, [read(logits, normaliser) for read in query.readers])
