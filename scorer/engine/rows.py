"""Reduces each row of logits to a summary: its likeliest tokens, and the requested scores.

Every number depends only on its own row, so its bits are the same whatever else was asked.

Sorting a row would be slow. So a row is cut into stripes of about 32 logits, and one pass finds the
maximum of each. The top k tokens can only lie in the k stripes that have the highest maxima.
"""

import math
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any, NamedTuple, TypeVar

import numpy as np

from scorer.errors import ScorerError
from scorer.scores import LOWEST_LOGPROB, Floats, Ids
from scorer.work import Draws

T = TypeVar("T")

SumOfExps = Callable[[Floats, float, Floats], float]  # see `Decoder.sum_of_exps`

# All passes over one row run together, while it is in the core's cache. The many small numpy calls
# run once for a block of rows, because otherwise the threads would mostly wait for the GIL.
_ROWS_PER_BLOCK = 32
_TOP_TOKENS_PER_BLOCK = 2**18  # bounds the memory when a request asks for the whole vocabulary
_STRIPE = 32


class Top(NamedTuple):
    """The likeliest tokens of a row, best first; tied tokens are in id order and share a rank."""

    tokens: Ids
    logprobs: Floats
    ranks: Ids


class Ranked(NamedTuple):
    logprob: float
    rank: int


class Summary(NamedTuple):
    top: Top
    scores: dict[int, Ranked]  # of the tokens that were asked for or drawn

    def score(self, token: int) -> Ranked | None:
        if known := self.scores.get(token):
            return known
        tokens = self.top.tokens.tolist()
        if token not in tokens:
            return None
        place = tokens.index(token)
        return Ranked(float(self.top.logprobs[place]), int(self.top.ranks[place]))


class Query(NamedTuple):
    row: int  # an index into the batch's logits
    top: int
    tokens: Collection[int]
    draws: Collection[Draws] = ()
    readers: Sequence[Callable[[Floats, float], object]] = ()


class Reduced(NamedTuple):
    summary: Summary
    drawn: dict[Draws, list[int]]
    row_values: list[object]  # one for each reader


def numpy_sum_of_exps(row: Floats, peak: float, scratch: Floats) -> float:
    np.subtract(row, np.float32(peak), out=scratch)
    return float(np.exp(scratch, out=scratch).sum())


class Reducer:
    """Reduces the rows of a batch in blocks, on several threads when they are many."""

    def __init__(self, threads: int, sum_of_exps: SumOfExps = numpy_sum_of_exps) -> None:
        self._threads = threads
        self._pool = ThreadPoolExecutor(threads, thread_name_prefix="rows")
        self._sum_of_exps = sum_of_exps
        self._copy: Floats = np.empty((0, 0), np.float32)

    def reduce(self, logits: Floats, queries: Sequence[Query]) -> list[Reduced]:
        most = _TOP_TOKENS_PER_BLOCK / max((query.top for query in queries), default=1)
        height = math.ceil(min(_ROWS_PER_BLOCK, most, len(queries) / self._threads))
        parts = self._each(lambda part: self._block(logits, queries[part]), len(queries), height)
        return [reduced for part in parts for reduced in part]

    def copy(self, logits: Floats) -> Floats:
        """Copies logits to a buffer that the next call reuses."""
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
        wait(parts)  # even if one part fails, the others must stop reading before the logits go
        return [part.result() for part in parts]

    def _block(self, logits: Floats, queries: Sequence[Query]) -> list[Reduced]:
        width = logits.shape[1]
        count = min(max(query.top for query in queries), width)
        stripes = width // _STRIPE if count < width // _STRIPE else width
        maxima, scratch = np.empty((len(queries), stripes), np.float32), np.empty(width, np.float32)
        totals, far_ranks = [], []
        for query, highest in zip(queries, maxima, strict=True):
            row = logits[query.row]
            totals.append(self._sum_of_exps(row, _peak(row, highest), scratch))
            # A token that is surely outside the top is ranked now, while the row is in the cache.
            far = (t for t in query.tokens if np.count_nonzero(highest > row[t]) >= query.top)
            far_ranks.append({token: _rank(row, token) for token in far})
        best, values = _best(logits, np.array([query.row for query in queries]), maxima, count)
        peaks = values[:, :1]
        log_totals = np.array([[math.log(total)] for total in totals], np.float32)
        tops = zip(best, _logprobs(values, peaks, log_totals), _ranks(values), strict=True)
        return [
            _reduced(query, Top(*(c[: query.top].copy() for c in top)), logits[query.row], *rest)
            for query, top, *rest in zip(
                queries, tops, far_ranks, peaks[:, 0], log_totals[:, 0], strict=True
            )
        ]


def _peak(row: Floats, maxima: Floats) -> float:
    """Returns the row's maximum and fills in `maxima`. Token t is in stripe t % len(maxima)."""
    rest = len(row) % len(maxima)
    np.maximum.reduce(row[: len(row) - rest].reshape(-1, len(maxima)), out=maxima)
    if rest:
        np.maximum(maxima[:rest], row[-rest:], out=maxima[:rest])
    if not math.isfinite(peak := float(maxima.max())):
        raise ScorerError("the model computed NaN or infinite logits; the GGUF may be damaged")
    return peak


def _best(logits: Floats, rows: Ids, maxima: Floats, count: int) -> tuple[Ids, Floats]:
    """Returns the `count` likeliest tokens of each row, and their logits."""
    width = logits.shape[1]
    bounds = np.partition(maxima, -count)[:, -count, None]
    place, stripe = np.divmod(np.flatnonzero(maxima >= bounds), maxima.shape[1])
    tokens = stripe[:, None] + np.arange(0, width, maxima.shape[1])
    values = logits.take(rows[place, None] * width + tokens, mode="clip")
    hit, level = np.nonzero((values >= bounds[place]) & (tokens < width))
    place, tokens, values = place[hit], tokens[hit, level], values[hit, level]
    order = np.lexsort((tokens, -values, place))
    starts = np.searchsorted(place[order], np.arange(len(rows)))
    chosen = order[starts[:, None] + np.arange(count)]
    return tokens[chosen].astype(np.int32), values[chosen]


def _rank(row: Floats, token: int) -> int:
    return 1 + int(np.count_nonzero(row > row[token]))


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


def _reduced(
    query: Query, top: Top, logits: Floats, ranks: dict[int, int], peak: Any, log_total: Any
) -> Reduced:
    summary, drawn = Summary(top, {}), {draws: _draw(logits, draws) for draws in query.draws}
    for token in set(query.tokens).union(*drawn.values()):
        summary.scores[token] = summary.score(token) or Ranked(
            float(_logprobs(logits[token], peak, log_total)),
            ranks.get(token) or _rank(logits, token),
        )
    normaliser = float(peak) + float(log_total)
    return Reduced(summary, drawn, [read(logits, normaliser) for read in query.readers])
