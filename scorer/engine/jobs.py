"""A job is one span on its way through the tree: the rows that it still lacks, and those it has."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from scorer.engine.rows import Query, Ranked, Reduced, Row
from scorer.engine.shapes import Shape
from scorer.engine.tree import Node
from scorer.scores import Floats, Scores
from scorer.work import Draws, Scored, Span, Work

# Every row keeps at least this many alternatives. A later prompt that forks to one of them
# needs no second decode.
STORED_TOP = 32


@dataclass(eq=False)
class Request:
    id: int
    work: Work
    shapes: list[Shape]  # for each span
    waiting: list[int]  # indices of the spans that have no job yet, the next one last
    jobs: list["Job"] = field(default_factory=list)
    results: dict[int, Scored] = field(default_factory=dict)
    finish_time: float = 0.0
    alone: bool = False  # shares no batch with another job


class Job:
    """A row is known by the node that it follows."""

    def __init__(
        self, request: Request, index: int, path: list[Node], reusable: int, vocabulary: int
    ) -> None:
        self.request = request
        self.index = index
        self.shape = request.shapes[index]
        self.path = path
        self.span: Span = request.work.spans[index]
        self.decoded = 0
        self.cost = 0
        self.finish_time = 0.0
        self.top = min(request.work.top, vocabulary)
        self.reusable = reusable  # the tokens whose KV is worth a copy to the host
        self._drawn: list[int] | None = None
        nodes = path[self.span.first - 1 : None if self.span.draws else -1]
        self._rows: list[Row | None] = [self._stored_row(node) for node in nodes]
        self._row_values: list[object] = [None] * len(nodes) if self.span.reader else []
        # In the order of the path, with each one's place in `_rows`.
        self.missing = {node: n for n, node in enumerate(nodes) if self._rows[n] is None}

    def tokens_after(self, node: Node) -> tuple[int, ...]:
        """Those whose scores it needs from this row."""
        if node is self.path[-1]:
            return ()
        return (self.path[node.depth].token, *self.request.work.named)

    def draws_after(self, node: Node) -> Draws | None:
        """A greedy choice can be read from a stored top; any other takes the whole row."""
        draws = self.span.draws if node is self.path[-1] else None
        return draws if draws and (draws.temperature or draws.banned) else None

    def reader_of(self, node: Node) -> Callable[[Floats, float], object] | None:
        if self.span.reader is None or node is self.path[-1]:
            return None
        return partial(self.span.reader, node.depth - self.span.first)

    def _stored_row(self, node: Node) -> Row | None:
        row = node.row
        if row is None or len(row.top.tokens) < self.top:
            return None
        if self.draws_after(node) or self.reader_of(node):
            return None
        return row if all(map(row.score, self.tokens_after(node))) else None

    def take(self, node: Node, reduced: Reduced) -> None:
        """Jobs must take a row in the order in which they were given to `query`."""
        place = self.missing.pop(node)
        self._rows[place] = reduced.row
        if draws := self.draws_after(node):
            self._drawn = reduced.drawn[draws]
        if self.reader_of(node):
            self._row_values[place] = reduced.row_values.pop(0)

    def result(self) -> Scored:
        span, rows = self.span, [row for row in self._rows if row]
        tokens = span.tokens[span.first :].tolist()
        drawn = []
        if span.draws:
            drawn = self._drawn or [int(rows[-1].top.tokens[0])] * len(span.draws.uniforms)
        named = self.request.work.named
        scored = rows[: len(tokens)]
        fed = len(self.path) - (span.draws is None)
        return Scored(
            _columns(tokens, scored, self.top),
            _columns(drawn, rows[-1:] * len(drawn), self.top),
            cached_tokens=max(fed - self.decoded, 0) if rows else 0,
            named=np.array([[_score(r, t).logprob for t in named] for r in scored if named], "f4"),
            row_values=self._row_values[: len(tokens)],
        )


def demand(jobs: Iterable[Job], nodes: Mapping[Node, object]) -> dict[Node, list[Job]]:
    """The jobs that lack each of these nodes' rows."""
    waiting: dict[Node, list[Job]] = {}
    for job in jobs:
        for node in job.missing.keys() & nodes.keys():
            waiting.setdefault(node, []).append(job)
    return waiting


def query(row: int, node: Node, jobs: list[Job]) -> Query:
    return Query(
        row,
        top=max(STORED_TOP, *(job.top for job in jobs)),
        tokens={token for job in jobs for token in job.tokens_after(node)},
        draws={draws for job in jobs if (draws := job.draws_after(node))},
        readers=[reader for job in jobs if (reader := job.reader_of(node))],
    )


def _score(row: Row, token: int) -> Ranked:
    score = row.score(token)
    assert score
    return score


def _columns(tokens: list[int], rows: list[Row], top: int) -> Scores:
    scores, shape = list(map(_score, rows, tokens)), (len(rows), top)
    tops = [row.top for row in rows] if top else []
    return Scores(
        tokens=np.array(tokens, np.int32),
        logprobs=np.array([score.logprob for score in scores], np.float32),
        ranks=np.array([score.rank for score in scores], np.int32),
        top_tokens=np.array([best.tokens[:top] for best in tops], np.int32).reshape(shape),
        top_logprobs=np.array([best.logprobs[:top] for best in tops], np.float32).reshape(shape),
    )
