"""A job is one span on its way through the tree: what it still needs, and then its result."""

from dataclasses import dataclass, field

import numpy as np

from scorer.engine.rows import Answer, Score, Top, look_up
from scorer.engine.tree import Node, PrefixTree
from scorer.scores import Scores
from scorer.work import Draws, Scored, Span, Work

# Every row keeps at least this many alternatives. A later prompt that forks to one of them
# needs no second decode.
STORED_TOP = 32


@dataclass(eq=False)
class Request:
    id: int
    work: Work
    waiting: list[int]  # indices of the spans that have no job yet, the next one last
    jobs: list["Job"] = field(default_factory=list)
    results: dict[int, Scored] = field(default_factory=dict)
    finish_time: float = 0.0
    alone: bool = False  # shares no batch with another job


class Job:
    def __init__(self, request: Request, index: int, tree: PrefixTree, vocabulary: int) -> None:
        work = request.work
        self.request = request
        self.index = index
        self.span: Span = work.spans[index]
        self.path = tree.insert(
            work.adapters if work.use_cache else None, self.span.tokens.tolist()
        )
        self.decoded = 0
        self.finish_time = 0.0
        self._top = min(work.top, vocabulary)
        self._drawn: Answer | None = None
        # A greedy choice can be read from a stored top; a sample takes the whole row.
        draws = self.span.draws
        self.sampling: Draws | None = draws if draws and draws.temperature else None
        # The tree keeps no scores of named tokens, so the job takes them from fresh rows.
        scored = self.path[self.span.first :] if work.named or self.span.reader else ()
        self.named: dict[Node, list[float]] = {node.parent: [] for node in scored}
        self.readings: list[object] = [None] * len(scored) if self.span.reader else []
        self.missing = self._find_missing_rows()  # the next one last
        self.cost = self._claim_tokens()

    def _find_missing_rows(self) -> list[Node]:
        missing = []
        for node in self.path[self.span.first :]:
            top = node.parent.top
            if top and node.score is None:
                node.score = look_up(top, node.token)
            if node.score is None or self.named or not self._has_top(node.parent):
                missing.append(node.parent)
        if self.span.draws and (self.sampling or not self._has_top(self.path[-1])):
            missing.append(self.path[-1])
        for node in missing:
            stored = len(node.top.tokens) if node.top else 0
            node.wanted = max(node.wanted, stored, self._top, STORED_TOP)
        return missing[::-1]

    def _has_top(self, node: Node) -> bool:
        return node.top is not None and len(node.top.tokens) >= self._top

    def _claim_tokens(self) -> int:
        """Marks the tokens to be fed, and estimates how many this job will decode itself."""
        fresh = 0
        if self.missing:
            node = self.missing[0]
            while node.depth and not node.fed:
                node.fed, node, fresh = True, node.parent, fresh + 1
        return max(fresh, sum(node.decoded for node in self.missing), 1)

    def take(self, answers: dict[Node, Answer]) -> None:
        if self.sampling and self.path[-1] in answers:
            self._drawn = answers[self.path[-1]]
        for node in self.named.keys() & answers.keys():
            scores = answers[node].scores
            self.named[node] = [scores[token].logprob for token in self.request.work.named]
        while self.missing and not self.missing[-1].wanted:
            self.missing.pop()

    def result(self) -> Scored:
        rows = []
        for node in self.path[self.span.first :]:
            assert node.score and node.parent.top
            rows.append((node.token, node.score, node.parent.top))
        fed = len(self.path) - (self.span.draws is None)
        return Scored(
            _columns(rows, self._top),
            _columns(self._drawn_rows(), self._top),
            cached_tokens=max(fed - self.decoded, 0) if rows or self.span.draws else 0,
            named=np.array([*self.named.values()], np.float32),
            readings=self.readings,
        )

    def _drawn_rows(self) -> list[tuple[int, Score, Top]]:
        draws, top = self.span.draws, self.path[-1].top
        if draws is None:
            return []
        if answer := self._drawn:
            return [(token, answer.scores[token], answer.top) for token in answer.drawn[draws]]
        assert top and not self.sampling
        return [(int(top.tokens[0]), Score(float(top.logprobs[0]), 1), top)] * len(draws.uniforms)


def _columns(rows: list[tuple[int, Score, Top]], count: int) -> Scores:
    shape = (len(rows), count)
    return Scores(
        tokens=np.array([token for token, _, _ in rows], np.int32),
        logprobs=np.array([score.logprob for _, score, _ in rows], np.float32),
        ranks=np.array([score.rank for _, score, _ in rows], np.int32),
        top_tokens=np.array([top.tokens[:count] for *_, top in rows], np.int32).reshape(shape),
        top_logprobs=np.array([top.logprobs[:count] for *_, top in rows], "f4").reshape(shape),
    )
