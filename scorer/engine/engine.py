"""The loop's one step: plan a batch, decode it, and hand its rows to the jobs that lack them.

On a device, a batch's rows are reduced, and more jobs admitted, while the next batch is decoded.
"""

import time
from collections.abc import Container
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

from scorer.engine.batch import Batch
from scorer.engine.decoder import Decoder
from scorer.engine.jobs import Job, Request, demand, query
from scorer.engine.rows import Reducer
from scorer.engine.scheduler import Scheduler
from scorer.engine.sequences import NoRoom
from scorer.engine.shapes import Shapes
from scorer.engine.sliding import SlidingPass, is_lone
from scorer.engine.tree import PrefixTree
from scorer.engine.workspace import Workspace
from scorer.errors import ScorerError
from scorer.scores import Floats
from scorer.work import Part, Reply, Scored, Work


class _Decoded(NamedTuple):
    batch: Batch
    logits: Floats


class Engine:
    def __init__(self, decoder: Decoder, cache_size: int, threads: int, shapes: Shapes) -> None:
        self.tree = PrefixTree(cache_size)
        self.tokens_decoded = 0
        self.decode_seconds = 0.0
        self._decoder = decoder
        self._workspace = Workspace(decoder, self.tree, shapes)
        self._scheduler = Scheduler(self.tree, shapes, decoder, self._workspace.resumable)
        self._reducer = Reducer(threads, decoder.sum_of_exps)
        self._background = ThreadPoolExecutor(1, thread_name_prefix="overlap")
        self._repeatable = shapes.repeatable
        self._sliding: SlidingPass | None = None
        self._sole_user: Job | None = None
        self._unreduced: _Decoded | None = None
        self._replies: list[Reply] = []

    @property
    def busy(self) -> bool:
        return bool(self._scheduler.requests or self._replies or self._unreduced)

    def submit(self, id: int, work: Work) -> None:
        self._scheduler.add(id, work)

    def cancel(self, id: int) -> None:
        self._scheduler.remove(id)
        self._free_sliding()
        self.tree.evict()

    def step(self) -> list[Reply]:
        """Decodes at most one batch, and returns the requests that ended."""
        self._scheduler.admit()
        if batch := self._place():
            self._decode(batch)
        else:
            self._scheduler.last_decode_seconds = 0
        if not (batch and self._decoder.is_device):
            self._settle()
        self._collect()
        self._free_sliding()
        self.tree.evict()
        replies, self._replies = self._replies, []
        return replies

    def take_parts(self) -> list[Part]:
        """What unfinished requests have so far, so that no reply is long enough to block others."""
        parts = []
        for request in self._scheduler.requests.values():
            if request.results:
                parts.append(Part(request.id, request.results))
                request.results = {}
        return parts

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
            self._free_sliding()
            try:
                if not self._is_sliding(jobs):
                    with suppress(NoRoom):
                        return self._place_in_workspace(jobs)
                    self._empty()
                elif self._sliding:
                    jobs = [self._sliding.job]  # another long prompt waits for its end
                    return self._sliding.place(self._scheduler.jobs())
                else:
                    self._sliding = SlidingPass(jobs[0], self._decoder, self._repeatable)
            except ScorerError as error:
                self._settle()
                self._fail({jobs[0].request}, error)
        return None

    def _is_sliding(self, jobs: list[Job]) -> bool:
        if self._sliding and self._sliding.serves(jobs[0]):
            return True
        return is_lone(jobs[0], jobs, self._decoder)

    def _place_in_workspace(self, jobs: list[Job]) -> Batch | None:
        workspace, request = self._workspace, jobs[0].request
        sole_user = jobs[0] if request.alone else None
        fits = workspace.can_hold(len(jobs[0].path))
        if not (workspace.is_empty or (fits and sole_user in (None, self._sole_user))):
            raise NoRoom
        if not fits:
            workspace.grow(max(len(span.tokens) for span in request.work.spans))
        self._sole_user = sole_user
        self._decoder.use_adapters(request.work.adapters)
        jobs = [job for job in jobs if workspace.can_hold(len(job.path))]
        return workspace.place(jobs, self._unreduced.batch.rows if self._unreduced else ())

    def _free_sliding(self, failed: Container[Request] = ()) -> None:
        """Unless its job goes on."""
        if self._sliding:
            job, live = self._sliding.job, self._scheduler.requests
            if not job.missing or job.request.id not in live or job.request in failed:
                self._sliding.decoder.close()
                self._sliding = None

    def _empty(self) -> None:
        self._settle()  # KV goes to the cache only once its rows have proved finite
        self._collect()
        self.tree.evict()
        self._workspace.clear(self._scheduler.jobs())

    def _decode(self, batch: Batch) -> None:
        sliding = self._sliding
        space = sliding if sliding and sliding.job is batch.jobs[0] else self._workspace
        feeds = space.feeds(batch, demand(batch.jobs, dict.fromkeys(batch.nodes())))
        earlier, self._unreduced = self._unreduced, None
        overlap = self._background.submit(self._catch_up, earlier) if earlier else None
        culprit = batch
        try:
            started = time.perf_counter()
            try:
                logits = space.decoder.decode(feeds)
            finally:
                seconds = self._scheduler.last_decode_seconds = time.perf_counter() - started
                self.decode_seconds += seconds
                if earlier and overlap and overlap.exception():  # which waits for it
                    culprit = earlier.batch
                    overlap.result()
            space.commit(batch)
        except ScorerError as error:
            self._fail(culprit.requests(), error, culprit, batch)
            return
        self._charge(batch)
        # The decoder's own logits last only until its next decode.
        kept = self._reducer.copy(logits) if self._decoder.is_device else logits
        self._unreduced = _Decoded(batch, kept)

    def _charge(self, batch: Batch) -> None:
        for branch in batch.sequences:
            for node, owner in zip(branch.nodes, branch.owners, strict=True):
                node.decoded = True
                owner.decoded += 1
                self.tokens_decoded += owner.request.work.counted
            self._scheduler.charge(len(branch.nodes))

    def _catch_up(self, decoded: _Decoded) -> None:
        """All that needs no decoder, and so can run beside a decode."""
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
        queries = [query(rows[node], node, jobs) for node, jobs in waiting.items()]
        for node, reduced in zip(
            waiting, self._reducer.reduce(decoded.logits, queries), strict=True
        ):
            self.tree.record(node, reduced.row)
            for job in waiting[node]:
                job.take(node, reduced)

    def _collect(self) -> None:
        for request in self._scheduler.collect():
            results = [request.results.get(index) for index in range(len(request.work.spans))]
            self._replies.append(Reply(request.id, results))

    def _fail(self, suspects: set[Request], error: ScorerError, *spoilt: Batch) -> None:
        """A failed batch leaves nothing. Its requests go on alone, so only the culprit fails."""
        for request in suspects:
            if request.alone and self._scheduler.remove(request.id):
                self._replies.append(Reply(request.id, error))
            request.alone = True
        self._free_sliding(suspects.union(*map(Batch.requests, spoilt)))
        nodes = {node for batch in spoilt for node in batch.nodes()}
        self._workspace.recover(self._scheduler.jobs(), nodes)
