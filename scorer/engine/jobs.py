"""A job scores one span. It follows a path in the prefix tree, and collects the rows that it needs.

A row is the logits that follow one node. The score of a token is in the row of its parent node.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from scorer.engine.rows import Query, Ranked, Reduced, Summary
from scorer.engine.shapes import Shape
from scorer.engine.tree import Node
from scorer.scores import Floats, Scores
from scorer.work import NO_TOKEN, Draws, Scored, Span, Work

# A summary keeps at least this many of the likeliest tokens. If a later prompt forks to one of
# them, its score is known without another decode.
STORED_TOP = 32


@dataclass(eq=False)
class Request:
    id: int
    work: Work
    shapes: list[Shape]  # for each span
    waiting: list[int]  # the indices of the spans that have no job yet; the last one is next
    jobs: list["Job"] = field(default_factory=list)
    results: dict[int, Scored] = field(default_factory=dict)
    finish_time: float = 0.0  # of its newest job, on the scheduler's virtual clock
    isolated: bool = False  # each of its jobs gets the batch and the KV cache to itself


class Job:
    def __init__(self, request: Request, index: int, path: list[Node], vocabulary: int) -> None:
        self.request = request
        self.index = index
        self.shape = request.shapes[index]
        self.path = path
        self.span: Span = request.work.spans[index]
        self.decoded = 0  # how many tokens were decoded for it
        self.cost = 0  # how many tokens it was expected to need when it was admitted
        self.finish_time = 0.0
        self.worth_saving = len(path)  # how many leading tokens' KV a later request may reuse
        self.top = min(request.work.top, vocabulary)
        self._drawn: list[int] | None = None
        nodes = path[self.span.first - 1 : None if self.span.draws else -1]
        self._rows = [self._cached_summary(node) for node in nodes]
        self._row_values: list[object] = [None] * len(nodes) if self.span.reader else []
        # The nodes whose rows it lacks, in path order, each with its index in `_rows`.
        self.missing = {node: n for n, node in enumerate(nodes) if self._rows[n] is None}

    @property
    def last_missing(self) -> Node:
        return next(reversed(self.missing))

    def tokens_after(self, node: Node) -> tuple[int, ...]:
        """Returns the tokens whose scores it needs from this node's row."""
        if node is self.path[-1]:
            return ()
        return (self.path[node.depth].token, *self.span.named_at(node.depth - self.span.first))

    def draws_after(self, node: Node) -> Draws | None:
        """Returns the sampling that needs this node's whole row. Plain greedy sampling does not."""
        draws = self.span.draws if node is self.path[-1] else None
        return draws if draws and (draws.temperature or draws.banned) else None

    def reader_of(self, node: Node) -> Callable[[Floats, float], object] | None:
        if self.span.reader is None or node is self.path[-1]:
            return None
        return partial(self.span.reader, node.depth - self.span.first)

    def _cached_summary(self, node: Node) -> Summary | None:
        """Returns the tree's summary of this node's row, if it has all that the job needs."""
        summary = node.summary
        if summary is None or len(summary.top.tokens) < self.top:
            return None
        if self.draws_after(node) or self.reader_of(node):
            return None
        return summary if all(map(summary.score, self.tokens_after(node))) else None

    def take(self, node: Node, reduced: Reduced) -> None:
        """Jobs must call this in the order given to `query`, since each pops its reader's value."""
        index = self.missing.pop(node)
        self._rows[index] = reduced.summary
        if draws := self.draws_after(node):
            self._drawn = reduced.drawn[draws]
        if self.reader_of(node):
            self._row_values[index] = reduced.row_values.pop(0)

    def result(self) -> Scored:
        span, rows = self.span, [row for row in self._rows if row]
        tokens = span.tokens[span.first :].tolist()
        drawn = []
        if span.draws:
            drawn = self._drawn or [int(rows[-1].top.tokens[0])] * len(span.draws.uniforms)
        scored, named = rows[: len(tokens)], span.blank_named()
        if span.named is not None:
            named[span.named != NO_TOKEN] = [
                _score(row, token).logprob
                for place, row in enumerate(scored)
                for token in span.named_at(place)
            ]
        inputs = len(self.path) - (span.draws is None)
        return Scored(
            _columns(tokens, scored, self.top),
            _columns(drawn, rows[-1:] * len(drawn), self.top),
            cached_tokens=max(inputs - self.decoded, 0) if rows else 0,
            named=named,
            row_values=self._row_values[: len(tokens)],
        )


def jobs_lacking(jobs: Iterable[Job], nodes: Mapping[Node, object]) -> dict[Node, list[Job]]:
    """Groups the jobs by the nodes whose rows they lack, among these nodes."""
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


def _score(row: Summary, token: int) -> Ranked:
    score = row.score(token)
    assert score
    return score


def _columns(tokens: list[int], rows: list[Summary], top: int) -> Scores:
    scores, shape = list(map(_score, rows, tokens)), (len(rows), top)
    tops = [row.top for row in rows] if top else []
    return Scores(
        tokens=np.array(tokens, np.int32),
        logprobs=np.array([score.logprob for score in scores], np.float32),
        ranks=np.array([score.rank for score in scores], np.int32),
        top_tokens=np.array([best.tokens[:top] for best in tops], np.int32).reshape(shape),
        top_logprobs=np.array([best.logprobs[:top] for best in tops], np.float32).reshape(shape),
    )
