"""The loop's one step: plan a batch, decode it, and hand its rows to the jobs that lack them.

On a device, a batch's rows are reduced, and more jobs admitted, while the next batch is decoded.
"""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

from scorer.engine.backend import Backend
from scorer.engine.jobs import Job, Request, demand, query
from scorer.engine.lanes import NoRoom
from scorer.engine.rows import Reducer
from scorer.engine.scheduler import Scheduler
from scorer.engine.shapes import Shapes
from scorer.engine.tree import PrefixTree
from scorer.engine.workspace import Batch, Workspace
from scorer.errors import ScorerError
from scorer.scores import Floats
from scorer.work import Reply, Scored, Work


class _Decoded(NamedTuple):
    batch: Batch
    logits: Floats


class Engine:
    def __init__(self, backend: Backend, cache_size: int, threads: int, shapes: Shapes) -> None:
        self.tree = PrefixTree(cache_size)
        self.tokens_decoded = 0
        self.decode_seconds = 0.0
        self._backend = backend
        self._workspace = Workspace(backend, self.tree, shapes)
        self._scheduler = Scheduler(
            self.tree, shapes, backend.vocabulary, self._workspace.resumable
        )
        self._reducer = Reducer(threads, backend.sum_of_exps)
        self._background = ThreadPoolExecutor(1, thread_name_prefix="overlap")
        self._sole_user: Job | None = None
        self._unreduced: _Decoded | None = None
        self._replies: list[Reply] = []

    @property
    def busy(self) -> bool:
        return bool(self._scheduler.requests or self._replies or self._unreduced)

    def submit(self, id: int, work: Work) -> None:
        longest = max((len(span.tokens) for span in work.spans), default=0)
        try:
            if not self._workspace.can_hold(longest):
                self._empty()
                self._workspace.grow(longest)
        except ScorerError as error:
            self._replies.append(Reply(id, error))
        else:
            self._scheduler.add(id, work)

    def cancel(self, id: int) -> None:
        self._scheduler.remove(id)
        self.tree.evict()

    def step(self) -> list[Reply]:
        """Decodes at most one batch, and returns the requests that ended."""
        self._scheduler.admit()
        if batch := self._place():
            self._decode(batch)
        if not (batch and self._backend.is_device):
            self._settle()
        self._collect()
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

    def _place(self) -> Batch | None:
        while jobs := self._scheduler.batchable():
            sole_user = jobs[0] if jobs[0].request.alone else None
            try:
                if sole_user in (None, self._sole_user) or self._workspace.is_empty:
                    self._sole_user = sole_user
                    self._backend.use_adapters(jobs[0].request.work.adapters)
                    in_flight = self._unreduced.batch.rows if self._unreduced else ()
                    with suppress(NoRoom):
                        return self._workspace.place(jobs, in_flight)
                self._empty()
            except ScorerError as error:
                self._settle()
                self._fail({jobs[0].request}, error)
        return None

    def _empty(self) -> None:
        self._settle()  # KV goes to the cache only once its rows have proved finite
        self._collect()
        self.tree.evict()
        self._workspace.clear(self._scheduler.jobs())

    def _decode(self, batch: Batch) -> None:
        feeds = self._workspace.feeds(batch, demand(batch.jobs, dict.fromkeys(batch.nodes())))
        earlier, self._unreduced = self._unreduced, None
        overlap = self._background.submit(self._catch_up, earlier) if earlier else None
        culprit = batch
        try:
            started = time.perf_counter()
            try:
                logits = self._backend.decode(feeds)
            finally:
                self.decode_seconds += time.perf_counter() - started
                if earlier and overlap and overlap.exception():  # which waits for it
                    culprit = earlier.batch
                    overlap.result()
            self._workspace.commit(batch)
        except ScorerError as error:
            self._fail(culprit.requests(), error, culprit, batch)
            return
        self._charge(batch)
        # The backend's own logits last only until its next decode.
        kept = self._reducer.copy(logits) if self._backend.is_device else logits
        self._unreduced = _Decoded(batch, kept)

    def _charge(self, batch: Batch) -> None:
        for run in batch.lanes:
            for node, owner in zip(run.nodes, run.owners, strict=True):
                node.decoded = True
                owner.decoded += 1
                self.tokens_decoded += owner.request.work.counted
            self._scheduler.charge(len(run.nodes))

    def _catch_up(self, decoded: _Decoded) -> None:
        """All that needs no backend, and so can run beside a decode."""
        self._reduce(decoded)
        self._collect()
        self._scheduler.admit()

    def _settle(self) -> None:
        decoded, self._unreduced = self._unreduced, None
        if decoded:
            try:
                self._reduce(decoded)
            except ScorerError as error:
                self._fail(decoded.batch.requests(), error, decoded.batch)

    def _reduce(self, decoded: _Decoded) -> None:
        rows = decoded.batch.rows
        waiting = demand(self._scheduler.jobs(), rows)
        nodes = sorted(waiting, key=rows.__getitem__)
        queries = [query(rows[node], node, waiting[node]) for node in nodes]
        for node, answer in zip(nodes, self._reducer.reduce(decoded.logits, queries), strict=True):
            self.tree.record(node, answer.row)
            for job in waiting[node]:
                job.take(node, answer)

    def _collect(self) -> None:
        for request in self._scheduler.collect():
            results = [request.results[index] for index in range(len(request.results))]
            self._replies.append(Reply(request.id, results))

    def _fail(self, suspects: set[Request], error: ScorerError, *spoilt: Batch) -> None:
        """A failed batch leaves nothing. Its requests go on alone, so only the culprit fails."""
        for request in suspects:
            if request.alone and self._scheduler.remove(request.id):
                self._replies.append(Reply(request.id, error))
            request.alone = True
        nodes = {node for batch in spoilt for node in batch.nodes()}
        self._workspace.recover(self._scheduler.jobs(), nodes)
