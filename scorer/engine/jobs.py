"""A job scores one span. It follows a path in the prefix tree, and collects the rows that it needs.

A row is the logits that follow one node. The score of a token is in the row of its parent node.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import cast

import numpy as np

from scorer.engine.decoder import Decoder
from scorer.engine.rows import TOP_ENTRY, Query, Ranked, Reduced, Summary
from scorer.engine.shapes import Shape
from scorer.engine.tree import Node
from scorer.scores import UNKNOWN_RANK, Ids, Scores
from scorer.work import NO_TOKEN, Draws, Scored, Span, Work

# Where a later prompt may fork, a summary keeps this many of the likeliest tokens. If the prompt
# forks to one of them, its score is known without another decode. A device does without,
# because it decodes a token faster than the host finds them.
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
    def __init__(self, request: Request, index: int, path: list[Node], decoder: Decoder) -> None:
        self.request = request
        self.index = index
        self.shape = request.shapes[index]
        self.path = path
        self.span: Span = request.work.spans[index]
        self.decoded = 0  # how many tokens were decoded for it
        self.cost = 0  # how many tokens it was expected to need when it was admitted
        self.finish_time = 0.0
        self.worth_saving = len(path)  # how many leading tokens' KV a later request may reuse
        work, span = request.work, self.span
        self.top = min(work.top, decoder.vocabulary)
        self._stored_top = STORED_TOP if work.use_cache and not decoder.is_device else 0
        self._drawn: list[int] | None = None
        nodes = path[span.first - 1 : None if span.draws else -1]
        # For each row, the tokens whose scores it needs. The scored token is the first of them.
        self._tokens: list[tuple[int, ...]] = [*zip(span.tokens[span.first :].tolist())]
        if span.named is not None:
            self._tokens = [(*own, *span.named_at(n)) for n, own in enumerate(self._tokens)]
        self._rows = self._cached_summaries(nodes)
        if span.draws:
            last = nodes[-1].summary
            is_enough = last and len(last.top) >= max(self.top, 1) * TOP_ENTRY.itemsize
            self._rows.append(last if is_enough and not _needs_whole_row(span.draws) else None)
        self._row_values: list[object] = [None] * len(self._tokens) if span.reader else []
        # The nodes whose rows it lacks, in path order, each with its index in `_rows`.
        self.missing = {nodes[n]: n for n, row in enumerate(self._rows) if row is None}

    @property
    def last_missing(self) -> Node:
        return next(reversed(self.missing))

    def _cached_summaries(self, nodes: list[Node]) -> list[Summary | None]:
        """Returns the tree's summary of each row, where it has all that the job needs."""
        if self.span.reader:
            return [None] * len(self._tokens)
        size, needs_ranks = self.top * TOP_ENTRY.itemsize, self.request.work.ranks
        summaries: list[Summary | None] = []
        for node, tokens in zip(nodes, self._tokens, strict=False):
            summary = node.summary
            if summary and len(summary.top) >= size and (own := summary.score(tokens[0])):
                has_others = len(tokens) == 1 or all(map(summary.score, tokens))
                summaries.append(summary if has_others and (own[1] or not needs_ranks) else None)
            else:
                summaries.append(None)
        return summaries

    def ask(self, node: Node, query: Query) -> None:
        """Adds what it needs from this node's row to the query."""
        index, span, work = self.missing[node], self.span, self.request.work
        # A later request may fork anywhere from an echoed prompt, but from bulk work only where
        # its context ends.
        may_fork = not (work.bulk and index)
        query.top = max(query.top, self.top, self._stored_top * may_fork)
        if index < len(self._tokens):
            query.tokens += self._tokens[index]
            if work.ranks:
                query.ranked += self._tokens[index][:1]
            if span.reader:
                query.readers += (partial(span.reader, index),)
        elif span.draws and not _needs_whole_row(span.draws):
            query.top = max(query.top, 1)
        elif span.draws and span.draws not in query.draws:
            query.draws += (span.draws,)

    def take(self, node: Node, reduced: Reduced) -> None:
        """Jobs must call this in the order in which they asked: each pops its reader's value."""
        index = self.missing.pop(node)
        self._rows[index] = reduced.summary
        if index < len(self._row_values):
            self._row_values[index] = reduced.row_values.pop(0)
        elif index == len(self._tokens) and self.span.draws:
            self._drawn = reduced.drawn.get(self.span.draws)

    def result(self) -> Scored:
        span, rows = self.span, cast(list[Summary], self._rows)
        drawn: list[int] = []
        if span.draws:
            best = np.frombuffer(rows[-1].top, TOP_ENTRY)["token"][:1].tolist()
            drawn = self._drawn or best * len(span.draws.uniforms)
        scored, named = rows[: len(self._tokens)], span.blank_named()
        if span.named is not None:
            named[span.named != NO_TOKEN] = [
                cast(Ranked, row.score(token))[0]
                for row, tokens in zip(scored, self._tokens, strict=True)
                for token in tokens[1:]
            ]
        inputs = len(self.path) - (span.draws is None)
        return Scored(
            self._columns(span.tokens[span.first :], scored),
            self._columns(np.array(drawn, np.int32), rows[-1:] * len(drawn)),
            cached_tokens=max(inputs - self.decoded, 0) if rows else 0,
            named=named,
            row_values=self._row_values,
        )

    def _columns(self, tokens: Ids, rows: list[Summary]) -> Scores:
        scores = cast(list[Ranked], [*map(Summary.score, rows, tokens.tolist())])
        ranks = np.array([rank for _, rank in scores], np.int32)
        if not self.request.work.ranks:  # the cache may know more, and must not change a result
            ranks[ranks > 1] = UNKNOWN_RANK
        size = self.top * TOP_ENTRY.itemsize
        tops = np.frombuffer(b"".join([row.top[:size] for row in rows]), TOP_ENTRY)
        tops = tops.reshape(len(rows), self.top)
        logprobs = np.array([logprob for logprob, _ in scores], np.float32)
        return Scores(tokens.copy(), logprobs, ranks, tops["token"].copy(), tops["logprob"].copy())


def _needs_whole_row(draws: Draws) -> bool:
    """Plain greedy sampling needs only the likeliest token."""
    return bool(draws.temperature or draws.banned)


def jobs_lacking(jobs: Iterable[Job], nodes: Mapping[Node, object]) -> dict[Node, list[Job]]:
    """Groups the jobs by the nodes whose rows they lack, among these nodes."""
    waiting: dict[Node, list[Job]] = {}
    for job in jobs:
        for node in job.missing.keys() & nodes.keys():
            waiting.setdefault(node, []).append(job)
    return waiting


def query(row: int, node: Node, jobs: list[Job]) -> Query:
    asked = Query(row)
    for job in jobs:
        job.ask(node, asked)
    return asked
