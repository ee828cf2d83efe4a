"""The loop's one step: plan a batch, decode it, and commit what it gave."""

import time
from collections.abc import Sequence
from itertools import chain

import numpy as np

from scorer.engine import planner
from scorer.engine.backend import Backend, Feed
from scorer.engine.jobs import Job, Request
from scorer.engine.planner import Run
from scorer.engine.rows import Answer, Query, Reducer
from scorer.engine.scheduler import Scheduler
from scorer.engine.tree import Node, PrefixTree
from scorer.engine.workspace import Workspace
from scorer.errors import ScorerError
from scorer.work import Draws, Reply, Scored, Work


class Engine:
    """`multiple` is what batches are padded to where that makes scores repeatable, else None."""

    def __init__(
        self, backend: Backend, cache_size: int, threads: int, multiple: int | None
    ) -> None:
        self.tree = PrefixTree(cache_size)
        self.tokens_decoded = 0
        self.decode_seconds = 0.0
        self._backend = backend
        self._repeatable = multiple is not None
        self._scheduler = Scheduler(self.tree, backend.vocabulary, backend.batch_size)
        self._workspace = Workspace(backend, self.tree, multiple or 1)
        self._reducer = Reducer(threads)
        self._sole_user: Job | None = None
        self._replies: list[Reply] = []

    @property
    def busy(self) -> bool:
        return bool(self._scheduler.requests or self._replies)

    def submit(self, id: int, work: Work) -> None:
        try:
            self._workspace.reserve(max((len(span.tokens) for span in work.spans), default=0))
        except ScorerError as error:
            self._replies.append(Reply(id, error))
        else:
            # Where a batch's shape moves scores, only a batch of one's own is repeatable.
            self._scheduler.add(id, work, alone=not (work.use_cache or self._repeatable))

    def cancel(self, id: int) -> None:
        self._scheduler.remove(id)
        self.tree.evict()

    def step(self) -> list[Reply]:
        """Decodes at most one batch, and returns the requests that ended."""
        if jobs := [job for job in self._scheduler.admit() if job.missing]:
            self._advance(jobs)
        for request in self._scheduler.collect():
            results = [request.results[index] for index in range(len(request.results))]
            self._replies.append(Reply(request.id, results))
        self.tree.evict()
        replies, self._replies = self._replies, []
        return replies

    def run(self, work: Work) -> list[Scored]:
        """Does one piece of work on an idle engine."""
        self.submit(0, work)
        while not (replies := self.step()):
            pass
        if isinstance(result := replies[0].value, ScorerError):
            raise result
        assert isinstance(result, list)
        return result

    def _advance(self, jobs: list[Job]) -> None:
        backend, workspace = self._backend, self._workspace
        batchable = self._batchable(jobs)
        runs = planner.plan(batchable, backend.batch_size, workspace.max_lanes, backend.rewinds)
        try:
            backend.use_adapters(batchable[0].request.work.adapters)
            lanes = workspace.place(runs)
            runs = list(lanes)
            answers = self._decode(workspace.batch(lanes), runs, jobs)
            workspace.commit(lanes)
        except ScorerError as error:
            self._fail({job.request for run in runs for job in run.owners}, error)
            return
        self._commit(runs, answers, jobs)

    def _batchable(self, jobs: list[Job]) -> list[Job]:
        """The jobs that may share a batch with the most urgent one."""
        first = jobs[0]
        if first.request.alone and first is not self._sole_user:
            self._workspace.clear()
        self._sole_user = first if first.request.alone else None
        if self._sole_user:
            return [first]
        adapters = first.request.work.adapters
        return [j for j in jobs if j.request.work.adapters == adapters and not j.request.alone]

    def _decode(
        self, batch: Sequence[Feed], runs: list[Run], jobs: list[Job]
    ) -> dict[Node, Answer]:
        draws: dict[Node, list[Draws]] = {}
        for job in jobs:
            if job.sampling:
                draws.setdefault(job.path[-1], []).append(job.sampling)
        nodes = [node for run in runs for node in run.nodes]
        with_rows = (node for node, feed in zip(nodes, batch, strict=False) if feed.wants_row)
        naming = [job for job in jobs if job.named]

        def tokens(node: Node) -> list[int]:
            named = (job.request.work.named for job in naming if node in job.named)
            return list(chain(node.children, *named))

        queries = {
            node: Query(row, node.wanted, tokens(node), draws.get(node, ()))
            for row, node in enumerate(with_rows)
            if node.wanted
        }
        started = time.perf_counter()
        logits = self._backend.decode(batch)
        self.decode_seconds += time.perf_counter() - started
        answers = self._reducer.reduce(logits, list(queries.values()))
        for job in naming:
            if reader := job.span.reader:
                for node in filter(job.named.__contains__, queries):
                    row, index = logits[queries[node].row], node.depth - job.span.first
                    total = np.exp(row - row.max()).sum()
                    job.readings[index] = reader(index, row, float(row.max() + np.log(total)))
        return dict(zip(queries, answers, strict=True))

    def _commit(self, runs: list[Run], answers: dict[Node, Answer], jobs: list[Job]) -> None:
        for run in runs:
            for node, owner in zip(run.nodes, run.owners, strict=True):
                node.decoded = True
                owner.decoded += 1
                self.tokens_decoded += owner.request.work.counted
            self._scheduler.charge(len(run.nodes))
        for node, answer in answers.items():
            self.tree.record(node, answer)
        for job in jobs:
            job.take(answers)

    def _fail(self, suspects: set[Request], error: ScorerError) -> None:
        """A failed batch leaves nothing. Its requests go on alone, so only the culprit fails."""
        self._workspace.clear(wipe=True)  # a NaN left in a masked cell can still spread
        for request in suspects:
            if request.alone:
                self._scheduler.remove(request.id)
                self._replies.append(Reply(request.id, error))
            request.alone = True
