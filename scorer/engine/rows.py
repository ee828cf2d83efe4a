"""Reduces each row of logits to a summary: the requested scores, and its likeliest tokens if asked.

Every number depends only on its own row, so its bits are the same whatever else was asked. A score
costs two passes over the row, for its maximum and for its sum. A rank costs a third.

Sorting a row for its top would be slow. So the first pass cuts the row into stripes of about 32
logits, and finds the maximum of each. The top k can only lie in the k stripes of highest maxima.

A device gives each row's best token and normaliser. For plain scores, the host then reads only the
logits of the tokens that were asked for.
"""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from scorer.engine.decoder import Rows
from scorer.errors import ScorerError
from scorer.scores import LOWEST_LOGPROB, UNKNOWN_RANK, Floats, Ids
from scorer.work import Draws

T = TypeVar("T")

SumOfExps = Callable[[Floats, float, Floats], float]  # see `Decoder.sum_of_exps`
Ranked = tuple[float, int]  # a log-probability and a rank; a rank of 1 is always known

# One of a row's likeliest tokens. The best come first; ties are in id order and share a rank.
TOP_ENTRY = np.dtype([("token", np.int32), ("logprob", np.float32), ("rank", np.int32)])

# All passes over one row run together, while it is in the core's cache. The many small numpy calls
# run once for a block of rows, because otherwise the threads would mostly wait for the GIL.
_ROWS_PER_BLOCK = 64
_TOP_TOKENS_PER_BLOCK = 2**18  # bounds the memory when a request asks for the whole vocabulary
_STRIPE = 32
_NOT_FINITE = "the model computed NaN or infinite logits; the GGUF may be damaged"


@dataclass(slots=True)
class Summary:
    normaliser: float  # the row's log-sum-exp, by which two versions of a row are told apart
    top: bytes  # of `TOP_ENTRY`s; unlike arrays, bytes are quick to cut and join
    scores: dict[int, Ranked]  # of the tokens that were asked for or drawn

    def score(self, token: int) -> Ranked | None:
        return self.scores.get(token) or self._in_top(token)

    def _in_top(self, token: int) -> Ranked | None:
        entries = np.frombuffer(self.top, TOP_ENTRY)
        found = entries[entries["token"] == token].tolist()
        return found[0][1:] if found else None


@dataclass(slots=True)
class Query:
    row: int  # an index into the batch's logits
    top: int = 0
    tokens: tuple[int, ...] = ()
    ranked: tuple[int, ...] = ()  # those of `tokens` whose ranks are wanted
    draws: tuple[Draws, ...] = ()
    readers: tuple[Callable[[Floats, float], object], ...] = ()

    @property
    def needs_whole_row(self) -> bool:
        return bool(self.top > 1 or self.ranked or self.draws or self.readers)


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

    def take(
        self, rows: Rows, queries: Sequence[Query], copies: bool = False
    ) -> Callable[[], list[Reduced]]:
        """Returns a function that answers the queries.

        With `copies`, it first copies what they need, so that the next decode may start before it.
        """
        is_whole = [rows.best is None or query.needs_whole_row for query in queries]
        picked = _Picked(rows, [q for q, whole in zip(queries, is_whole, strict=True) if not whole])
        others = [query for query, whole in zip(queries, is_whole, strict=True) if whole]
        if copies and others:
            rows = self._copied(rows, [query.row for query in others])
            others = [replace(query, row=row) for row, query in enumerate(others)]

        def answer() -> list[Reduced]:
            answers = iter(picked.answer()), iter(self._reduce(rows, others))
            return [next(answers[whole]) for whole in is_whole]

        return answer

    def _reduce(self, rows: Rows, queries: Sequence[Query]) -> list[Reduced]:
        most = _TOP_TOKENS_PER_BLOCK / max([1, *(query.top for query in queries)])
        height = math.ceil(min(_ROWS_PER_BLOCK, most, len(queries) / self._threads))
        parts = self._each(lambda part: self._block(rows, queries[part]), len(queries), height)
        return [reduced for part in parts for reduced in part]

    def _copied(self, rows: Rows, chosen: list[int]) -> Rows:
        """The next call reuses the buffer."""
        if len(self._copy) < len(chosen):
            self._copy = np.empty((len(rows.logits), rows.logits.shape[1]), np.float32)
        copy = self._copy[: len(chosen)]

        def fill(part: slice) -> None:
            rows.logits.take(chosen[part], 0, copy[part], "clip")  # "raise" would copy them twice

        self._each(fill, len(chosen), math.ceil(len(chosen) / self._threads))
        if rows.best is None or rows.normalisers is None:
            return Rows(copy)
        return Rows(copy, rows.best[chosen], rows.normalisers[chosen])

    def _each(self, function: Callable[[slice], T], count: int, height: int) -> list[T]:
        if count <= 2:
            return [function(slice(None))] if count else []
        starts = range(0, count, height)
        parts = [self._pool.submit(function, slice(start, start + height)) for start in starts]
        wait(parts)  # even if one part fails, the others must stop reading before the logits go
        return [part.result() for part in parts]

    def _block(self, rows: Rows, queries: Sequence[Query]) -> list[Reduced]:
        logits, best, known = rows
        width, topped = logits.shape[1], [n for n, query in enumerate(queries) if query.top]
        count = min(max(1, *(query.top for query in queries)), width)
        stripes = width // _STRIPE if count < width // _STRIPE else width
        maxima, scratch = np.empty((len(topped), stripes), np.float32), np.empty(width, np.float32)
        unfilled, results = iter(maxima), []
        for query in queries:
            row = logits[query.row]
            if query.top:
                peak = _peak(row, next(unfilled))
            else:
                peak = float(row.max() if best is None else row[best[query.row]])
            if not math.isfinite(peak):
                raise ScorerError(_NOT_FINITE)
            if known is None:
                normaliser = peak + math.log(self._sum_of_exps(row, peak, scratch))
            else:
                normaliser = float(known[query.row])
            results.append(_without_top(row, query, peak, normaliser))
        if topped:
            places = [queries[n].row for n in topped]
            normalisers = [results[n].summary.normaliser for n in topped]
            tops = _tops(logits, places, normalisers, maxima, count)
            for n, top in zip(topped, tops, strict=True):
                results[n].summary.top = top[: queries[n].top].tobytes()
        return results


class _Picked:
    """The few logits that plain scores need, from rows that a device has normalised."""

    def __init__(self, rows: Rows, queries: Sequence[Query]) -> None:
        self._queries = queries
        if queries:
            assert rows.best is not None and rows.normalisers is not None
            places = np.array([query.row for query in queries])
            tokens = np.array([token for query in queries for token in query.tokens], np.intp)
            self._owners = np.repeat(np.arange(len(places)), [len(q.tokens) for q in queries])
            self._logits = rows.logits[places[self._owners], tokens]
            self._best, self._normalisers = rows.best[places], rows.normalisers[places]
            self._peaks = rows.logits[places, self._best]

    def answer(self) -> list[Reduced]:
        if not self._queries:
            return []
        logprobs = np.maximum(self._logits - self._normalisers[self._owners], LOWEST_LOGPROB)
        ranks = np.where(self._logits == self._peaks[self._owners], 1, UNKNOWN_RANK)
        scores = zip(logprobs.tolist(), ranks.tolist(), strict=True)
        tops = np.ones(len(self._best), TOP_ENTRY)
        tops["token"], tops["logprob"] = self._best, self._peaks - self._normalisers
        data, size, answers = tops.tobytes(), TOP_ENTRY.itemsize, []
        for n, normaliser in enumerate(self._normalisers.tolist()):
            query = self._queries[n]
            top = data[n * size : (n + query.top) * size]
            own = dict(zip(query.tokens, scores, strict=False))
            answers.append(Reduced(Summary(normaliser, top, own), {}, []))
        return answers


def _without_top(row: Floats, query: Query, peak: float, normaliser: float) -> Reduced:
    drawn, scores = {draws: _draw(row, draws) for draws in query.draws}, {}
    for token in {*query.tokens}.union(*drawn.values()):
        logit = row.item(token)
        rank = 1 if logit == peak else UNKNOWN_RANK
        if not rank and (drawn or token in query.ranked):
            rank = 1 + int(np.count_nonzero(row > logit))
        scores[token] = max(logit - normaliser, LOWEST_LOGPROB), rank
    values = [read(row, normaliser) for read in query.readers]
    return Reduced(Summary(normaliser, b"", scores), drawn, values)


def _peak(row: Floats, maxima: Floats) -> float:
    """Returns the row's maximum and fills in `maxima`. Token t is in stripe t % len(maxima)."""
    rest = len(row) % len(maxima)
    np.maximum.reduce(row[: len(row) - rest].reshape(-1, len(maxima)), out=maxima)
    if rest:
        np.maximum(maxima[:rest], row[-rest:], out=maxima[:rest])
    return float(maxima.max())


def _tops(
    logits: Floats, rows: list[int], normalisers: list[float], maxima: Floats, count: int
) -> NDArray[np.void]:
    tokens, values = _best(logits, np.array(rows), maxima, count)
    tops = np.empty(tokens.shape, TOP_ENTRY)
    # The subtraction is in float64, as for a single score, so that the two have the same bits.
    logprobs = np.maximum(values - np.array(normalisers)[:, None], LOWEST_LOGPROB)
    tops["token"], tops["logprob"], tops["rank"] = tokens, logprobs, _ranks(values)
    return tops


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
