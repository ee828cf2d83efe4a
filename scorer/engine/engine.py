"""The engine's loop. A step schedules a batch, runs it, and postprocesses its logits.

A GPU should not wait for the CPU. So on a device, a step only starts its batch. While that runs,
the engine hands out the rows of the batch before it, and plans the batch after it.
"""

import time
from collections.abc import Callable, Container, Mapping
from contextlib import suppress

from scorer.engine.attention import AttentionWorkspace
from scorer.engine.batch import Batch, Workspace
from scorer.engine.decoder import Decoder
from scorer.engine.jobs import Job, Request, jobs_lacking, query
from scorer.engine.lockstep import LockstepWorkspace
from scorer.engine.recurrent import RecurrentWorkspace
from scorer.engine.rows import Reducer
from scorer.engine.scheduler import Scheduler
from scorer.engine.shapes import Shapes
from scorer.engine.sliding import SlidingWorkspace, needs_own_decoder
from scorer.engine.tree import Node, PrefixTree
from scorer.engine.workspace import NoRoom, SharedWorkspace
from scorer.errors import ScorerError
from scorer.work import Part, Reply, Scored, Work


class Engine:
    def __init__(self, decoder: Decoder, cache_size: int, threads: int, shapes: Shapes) -> None:
        self.tree = PrefixTree(cache_size)
        self.tokens_decoded = 0
        self.decode_seconds = 0.0
        self._decoder = decoder
        self._repeatable = shapes.repeatable
        self._shared = _shared_workspace(decoder, self.tree, shapes)
        self._sliding: SlidingWorkspace | None = None
        self._scheduler = Scheduler(self.tree, shapes, decoder, self._shared.resumable)
        self._reducer = Reducer(threads, decoder.sum_of_exps)
        self._running: Batch | None = None  # it has started, and no job has its rows yet
        self._started = 0.0

    @property
    def busy(self) -> bool:
        return bool(self._scheduler.requests or self._running)

    def submit(self, id: int, work: Work) -> None:
        self._scheduler.add(id, work)

    def cancel(self, id: int) -> None:
        self._scheduler.remove(id)
        self._run(None)  # the running batch may be on a decoder that is about to be closed
        self._close_sliding()
        self.tree.evict()

    def step(self) -> list[Reply]:
        """Decodes at most one batch, and returns the replies of the requests that ended."""
        batch = self._schedule()
        self._scheduler.tokens_in_last_batch = len(batch.tokens) if batch else 0
        self._run(batch)
        if not self._decoder.is_device:
            self._run(None)
        self._scheduler.collect()
        self._close_sliding()
        self.tree.evict()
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
                # KV that holds a NaN must not be saved, and only a batch's rows can tell.
                unchecked = self._running.nodes if self._running else ()
                if not self._shared.trim(self._jobs_to_decode(), unchecked):
                    self._run(None)
                    self._shared.clear(self._scheduler.jobs())
            except ScorerError as error:
                self._run(None)
                self._fail(error, {jobs[0].request})
        return None

    @property
    def _in_flight(self) -> Mapping[Node, int]:
        return self._running.rows if self._running else {}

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

    def _run(self, batch: Batch | None) -> None:
        """Waits for the running batch, starts this one, and then hands out the former's rows."""
        previous, self._running = self._running, None
        try:
            hand_out = self._wait(previous, copies=bool(batch)) if previous else lambda: None
            failure = self._start(batch) if batch else None
            hand_out()
        except ScorerError as error:
            assert previous
            if self._running:  # it may have built on the failed batch, so it is discarded too
                with suppress(ScorerError):
                    self._running.workspace.decoder.rows()
                self._running = None
            self._fail(error, previous.requests, previous, *filter(None, [batch]))
            return
        if batch and failure:
            self._fail(failure, batch.requests, batch)

    def _start(self, batch: Batch) -> ScorerError | None:
        self._started = time.perf_counter()
        try:
            batch.workspace.decoder.decode(batch.tokens)
            batch.workspace.commit(batch)
        except ScorerError as error:
            return error.with_traceback(None)
        self._running = batch
        self.tokens_decoded += sum(map(self._scheduler.charge, batch.sequences))
        return None

    def _wait(self, batch: Batch, copies: bool) -> Callable[[], None]:
        """Returns a function that gives the rows to the prefix tree and the jobs that lack them."""
        waiting = jobs_lacking(self._scheduler.jobs(), batch.rows)
        queries = [query(batch.rows[node], node, jobs) for node, jobs in waiting.items()]
        rows = batch.workspace.decoder.rows()
        self.decode_seconds += time.perf_counter() - self._started
        answer = self._reducer.take(rows, queries, copies)

        def hand_out() -> None:
            for (node, jobs), reduced in zip(waiting.items(), answer(), strict=True):
                self.tree.record(node, reduced.summary)
                for job in jobs:
                    job.take(node, reduced)

        return hand_out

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


def _shared_workspace(decoder: Decoder, tree: PrefixTree, shapes: Shapes) -> SharedWorkspace:
    if not decoder.is_recurrent:
        return AttentionWorkspace(decoder, tree, shapes)
    if decoder.is_device:
        return LockstepWorkspace(decoder, tree)
    return RecurrentWorkspace(decoder, tree, shapes)
