"""The engine's loop. A step schedules a batch, runs it, and postprocesses its logits.

A GPU should not wait for the CPU. So on a device, a batch's logits are reduced one step late, on
another thread, while the next batch is being decoded.
"""

import time
from collections.abc import Container, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np

from scorer.engine.attention import AttentionWorkspace
from scorer.engine.batch import Batch, Workspace
from scorer.engine.decoder import Decoder
from scorer.engine.jobs import Job, Request, jobs_lacking, query
from scorer.engine.recurrent import RecurrentWorkspace
from scorer.engine.rows import Reducer
from scorer.engine.scheduler import Scheduler
from scorer.engine.shapes import Shapes
from scorer.engine.sliding import SlidingWorkspace, needs_own_decoder
from scorer.engine.tree import Node, PrefixTree
from scorer.engine.workspace import NoRoom
from scorer.errors import ScorerError
from scorer.work import Part, Reply, Scored, Work


class Engine:
    def __init__(self, decoder: Decoder, cache_size: int, threads: int, shapes: Shapes) -> None:
        self.tree = PrefixTree(cache_size)
        self.tokens_decoded = 0
        self.decode_seconds = 0.0
        self._decoder = decoder
        self._repeatable = shapes.repeatable
        kind = RecurrentWorkspace if decoder.is_recurrent else AttentionWorkspace
        self._shared = kind(decoder, self.tree, shapes)
        self._sliding: SlidingWorkspace | None = None
        self._scheduler = Scheduler(self.tree, shapes, decoder, self._shared.resumable)
        self._reducer = Reducer(threads, decoder.sum_of_exps)
        self._background = ThreadPoolExecutor(1, thread_name_prefix="overlap")
        self._unreduced: Batch | None = None  # it is decoded, but no job has its rows yet

    @property
    def busy(self) -> bool:
        return bool(self._scheduler.requests or self._unreduced)

    def submit(self, id: int, work: Work) -> None:
        self._scheduler.add(id, work)

    def cancel(self, id: int) -> None:
        self._scheduler.remove(id)
        self._close_sliding()
        self.tree.evict()

    def step(self) -> list[Reply]:
        """Decodes at most one batch, and returns the replies of the requests that ended."""
        if batch := self._schedule():
            self._run(batch)
        else:
            self._scheduler.last_decode_seconds = 0
        self._postprocess(defer_reduction=batch is not None and batch.is_copied)
        replies, self._scheduler.replies = self._scheduler.replies, []
        return replies

    def take_parts(self) -> list[Part]:
        """Returns early results of unfinished requests, so that no final reply is very long."""
        parts = []
        for request in self._scheduler.requests.values():
            if request.results:
                parts.append(Part(request.id, request.results))
                request.results = {}
        return parts

    def run(self, work: Work) -> list[Scored]:
        """Runs one request to its end. The engine must be idle."""
        self.submit(0, work)
        while not (replies := self.step()):
            pass
        if isinstance(result := replies[0].value, ScorerError):
            raise result
        assert isinstance(result, list)
        return result

    def _schedule(self) -> Batch | None:
        self._scheduler.admit()
        while jobs := self._scheduler.batchable():
            try:
                workspace, jobs = self._choose_workspace(jobs)
                with suppress(NoRoom):
                    return workspace.prepare(jobs, self._in_flight)
                # KV that holds a NaN must not be saved. It would show in every logit of a row.
                if self._unreduced and not np.isfinite(self._unreduced.logits[:, :1]).all():
                    self._reduce_pending()
                self._shared.clear(self._jobs_to_decode())
            except ScorerError as error:
                self._reduce_pending()
                self._fail(error, {jobs[0].request})
        return None

    @property
    def _in_flight(self) -> Mapping[Node, int]:
        return self._unreduced.rows if self._unreduced else {}

    def _jobs_to_decode(self) -> list[Job]:
        rows = self._in_flight.keys()
        return [job for job in self._scheduler.jobs() if not job.missing.keys() <= rows]

    def _choose_workspace(self, jobs: list[Job]) -> tuple[Workspace, list[Job]]:
        self._close_sliding()
        sliding = self._sliding
        if not ((sliding and sliding.serves(jobs[0])) or needs_own_decoder(jobs, self._decoder)):
            return self._shared, jobs
        # If another long prompt has the sliding workspace, that one is finished first.
        self._sliding = sliding or SlidingWorkspace(jobs[0], self._decoder, self._repeatable)
        return self._sliding, [self._sliding.job, *self._scheduler.jobs()]

    def _run(self, batch: Batch) -> None:
        previous, self._unreduced = self._unreduced, None
        overlap = self._background.submit(self._work_beside_decode, previous) if previous else None
        culprit, started = batch, time.perf_counter()
        try:
            try:
                logits = batch.workspace.decoder.decode(batch.tokens)
            finally:
                self._scheduler.last_decode_seconds = time.perf_counter() - started
                self.decode_seconds += self._scheduler.last_decode_seconds
                if previous and overlap and overlap.exception():  # this waits for the thread
                    culprit = previous
                    overlap.result()
            batch.workspace.commit(batch)
        except ScorerError as error:
            self._fail(error, culprit.requests, culprit, batch)
            return
        for branch in batch.sequences:
            self.tokens_decoded += self._scheduler.charge(branch)
        self._unreduced = batch
        # The next decode would overwrite these logits, so they are copied if it is to start first.
        is_waiting = any(request.waiting for request in self._scheduler.requests.values())
        batch.is_copied = self._decoder.is_device and bool(is_waiting or self._jobs_to_decode())
        batch.logits = self._reducer.copy(logits, batch.shape.size) if batch.is_copied else logits

    def _work_beside_decode(self, previous: Batch) -> None:
        """Runs on the background thread, and so must not touch a decoder."""
        self._reduce(previous)
        self._scheduler.collect()
        self._scheduler.admit()

    def _postprocess(self, defer_reduction: bool = False) -> None:
        if not defer_reduction:
            self._reduce_pending()
        self._scheduler.collect()
        self._close_sliding()
        self.tree.evict()

    def _reduce_pending(self) -> None:
        batch, self._unreduced = self._unreduced, None
        if batch:
            try:
                self._reduce(batch)
            except ScorerError as error:
                self._fail(error, batch.requests, batch)

    def _reduce(self, batch: Batch) -> None:
        """Summarises the batch's rows, for the prefix tree and for the jobs that lack them."""
        waiting = jobs_lacking(self._scheduler.jobs(), batch.rows)
        queries = [query(batch.rows[node], node, jobs) for node, jobs in waiting.items()]
        for node, reduced in zip(waiting, self._reducer.reduce(batch.logits, queries), strict=True):
            self.tree.record(node, reduced.summary)
            for job in waiting[node]:
                job.take(node, reduced)

    def _close_sliding(self, failed: Container[Request] = ()) -> None:
        """Frees the sliding workspace if its job has finished, was cancelled or has failed."""
        sliding = self._sliding
        if sliding and (sliding.job.request in failed or sliding.job not in self._scheduler.jobs()):
            sliding.decoder.close()
            self._sliding = None

    def _fail(self, error: ScorerError, suspects: set[Request], *discarded: Batch) -> None:
        """Discards the KV of these batches, and retries each suspect without the others."""
        # A traceback would tie the failed jobs into a reference cycle; see `stop_full_collections`.
        error.__traceback__ = error.__context__ = None
        for request in suspects:
            self._scheduler.isolate_or_fail(request, error)
        self._close_sliding(suspects.union(*(batch.requests for batch in discarded)))
        self._shared.recover(self._scheduler.jobs(), {n for b in discarded for n in b.nodes})
