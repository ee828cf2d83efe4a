"""Decides which jobs exist and in what order they are served.

This is weighted fair queueing. A virtual clock counts the tokens that each request would have had
under equal shares, and jobs run in the order in which they would have finished. So a short request
overtakes a long one, nobody starves, and long prompts run one after another instead of all holding
memory at once. A request is charged for all that it lacks, whoever else may decode it.
"""

from collections.abc import Callable

import numpy as np

from scorer.engine.decoder import Decoder
from scorer.engine.jobs import Job, Request
from scorer.engine.shapes import Shapes
from scorer.engine.tree import Node, PrefixTree
from scorer.scores import Ids
from scorer.work import Work

# A request's spans enter the tree only this far ahead, which bounds the tree's size.
_JOBS_AHEAD = 256
_TOKENS_AHEAD = 1024
# A row that is cached, or shared with another span, needs no decode. It still takes about 10 µs,
# for which all others wait. So a step hands out few, and more only in proportion to its decode.
_ROWS_PER_STEP, _ROWS_PER_DECODE_SECOND = 1024, 50_000
_WAITING_ROWS_PER_ROW = 8  # those of a job that still waits for a decode are only listed


class Scheduler:
    def __init__(
        self, tree: PrefixTree, shapes: Shapes, decoder: Decoder, resumable: Callable[[Node], bool]
    ) -> None:
        self.requests: dict[int, Request] = {}
        self._tree = tree
        self._shapes = shapes
        self._decoder = decoder
        self._resumable = resumable
        self._tokens_ahead = _TOKENS_AHEAD + 2 * (shapes.large or shapes.usual).size
        self._clock = 0.0
        self.last_decode_seconds = 0.0

    def add(self, id: int, work: Work) -> None:
        # Sorted, spans with a common prefix are neighbours, however small the cache is.
        shapes = [self._shapes.of(span, work.bulk) for span in work.spans]
        order = sorted(
            range(len(shapes)), key=lambda n: (shapes[n], work.spans[n].tokens.tobytes())
        )
        # Where a batch's shape moves scores, only a batch of one's own is repeatable.
        alone = not (work.use_cache or self._shapes.repeatable)
        self.requests[id] = Request(id, work, shapes, order[::-1], alone=alone)

    def remove(self, id: int) -> Request | None:
        request = self.requests.pop(id, None)
        for job in request.jobs if request else ():
            self._tree.release(job.path[-1], keep=job.request.work.use_cache)
        return request

    def jobs(self) -> list[Job]:
        """Those that lack a row."""
        return [job for request in self.requests.values() for job in request.jobs if job.missing]

    def batchable(self) -> list[Job]:
        """The most urgent job, and those that may share a batch with it."""
        jobs = sorted(self.jobs(), key=lambda job: job.finish_time)
        if not jobs or jobs[0].request.alone:
            return jobs[:1]
        kind = jobs[0].shape, jobs[0].request.work.adapters
        return [
            j for j in jobs if (j.shape, j.request.work.adapters) == kind and not j.request.alone
        ]

    def admit(self) -> None:
        """Tops up every request's jobs."""
        for request in self.requests.values():
            if not request.waiting:
                continue
            # The running job is left out, so that a long context is joined by its continuations.
            open_jobs = [job for job in request.jobs if job.missing]
            count, ahead = len(open_jobs), sum(job.cost for job in open_jobs[1:])
            free_rows = 0
            for _ in range(min(len(request.waiting), _JOBS_AHEAD - len(request.jobs))):
                if self._is_full_share(free_rows) or ahead >= self._tokens_ahead:
                    break
                job = self._job(request, request.waiting.pop())
                request.finish_time = max(request.finish_time, self._clock) + job.cost
                job.finish_time = request.finish_time
                ahead += job.cost if count else 0
                count += 1
                rows = max(len(job.path) - job.span.first - job.cost, 0)
                free_rows += rows // _WAITING_ROWS_PER_ROW if job.missing else rows
                request.jobs.append(job)

    def _is_full_share(self, rows: int) -> bool:
        allowed = _ROWS_PER_STEP + _ROWS_PER_DECODE_SECOND * self.last_decode_seconds
        return rows * len(self.requests) >= allowed

    def _job(self, request: Request, index: int) -> Job:
        work = request.work
        span, shape = work.spans[index], request.shapes[index]
        last = request.jobs[-1] if request.jobs and work.use_cache else None
        path, key = [], (work.adapters, shape) if work.use_cache else None
        if last and last.shape == shape:
            path = last.path[: _common_length(last.span.tokens, span.tokens)]
        shared, root = len(path), path[-1] if path else self._tree.root(key)
        path += self._tree.extend(root, span.tokens[shared:].tolist())
        reusable = len(path)
        if work.bulk and self._decoder.is_device:
            # A device decodes about as fast as it copies, so only a preamble is worth keeping.
            reusable = last.reusable if last and shared >= span.first else shared
        elif work.bulk:
            reusable = span.first  # it comes back to its contexts at most
        job = Job(request, index, path, reusable, self._decoder.vocabulary)
        if job.missing:
            node = deepest = next(reversed(job.missing))
            # What it shares with the job before it is charged to that one.
            paid = shared if last and last.missing else 0
            while node.depth > paid and not (node not in job.missing and self._resumable(node)):
                node = node.parent
            job.cost = max(deepest.depth - node.depth, 1)
        return job

    def charge(self, tokens: int) -> None:
        self._clock += tokens / max(len(self.requests), 1)

    def collect(self) -> list[Request]:
        """Takes the results of finished jobs, and returns the requests that are now complete."""
        for request in self.requests.values():
            rows = 0
            for job in request.jobs:
                if not (job.missing or self._is_full_share(rows)):
                    rows += len(job.path) - job.span.first
                    request.results[job.index] = job.result()
                    self._tree.release(job.path[-1], keep=request.work.use_cache)
            request.jobs = [job for job in request.jobs if job.index not in request.results]
        done = [r for r in self.requests.values() if not r.jobs and not r.waiting]
        for request in done:
            del self.requests[request.id]
        return done


def _common_length(first: Ids, second: Ids) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if differences.size else length
