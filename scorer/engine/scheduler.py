"""Turns the spans of requests into jobs, orders the jobs, and gathers their results into replies.

The order is weighted fair queueing. A virtual clock counts the tokens that each request would have
got from an equal share of the decoder, and jobs run in the order in which they would then finish.
So a short request overtakes a long one, nobody starves, and long prompts run one after another and
do not all hold memory at once. A request is charged for every token that it lacks, even if another
request ends up decoding that token.
"""

from collections.abc import Callable

from scorer.engine.decoder import Decoder
from scorer.engine.jobs import Job, Request
from scorer.engine.planner import Branch
from scorer.engine.shapes import Shapes
from scorer.engine.tree import Node, PrefixTree
from scorer.errors import ScorerError
from scorer.scores import shared_length
from scorer.work import Reply, Work

# A request has only about this many jobs and undecoded tokens at a time, which bounds the tree.
# A device needs more, since one batch runs while the next is planned.
_JOBS_AHEAD, _JOBS_AHEAD_ON_A_DEVICE, _TOKENS_AHEAD = 256, 512, 1024
# A cached or shared row needs no decode, but takes about 10 µs while every other request waits. So
# a step hands out a limited number of them, and more after a long batch, which dwarfs their cost.
# The limit counts tokens and not seconds, so that the same run makes the same batches.
_ROWS_PER_STEP, _ROWS_PER_TOKEN, _ROWS_PER_TOKEN_ON_A_DEVICE = 1024, 64, 4
_WAITING_ROWS_PER_ROW = 8  # a job that must wait for a decode only lists its rows, which is cheaper


class Scheduler:
    def __init__(
        self, tree: PrefixTree, shapes: Shapes, decoder: Decoder, resumable: Callable[[Node], bool]
    ) -> None:
        self.requests: dict[int, Request] = {}
        self.replies: list[Reply] = []  # of the requests that have ended in this step
        self._tree = tree
        self._shapes = shapes
        self._decoder = decoder
        self._resumable = resumable
        batches, self._jobs_ahead, self._rows_per_token = 2, _JOBS_AHEAD, _ROWS_PER_TOKEN
        if decoder.is_device:
            batches, self._jobs_ahead = 3, _JOBS_AHEAD_ON_A_DEVICE
            self._rows_per_token = _ROWS_PER_TOKEN_ON_A_DEVICE
        self._tokens_ahead = _TOKENS_AHEAD + batches * (shapes.large or shapes.usual).size
        self._clock = 0.0
        self.tokens_in_last_batch = 0

    def add(self, id: int, work: Work) -> None:
        # Sorting puts spans with a common prefix next to each other, so a tiny cache is enough.
        shapes = [self._shapes.of(span, work.bulk) for span in work.spans]
        order = sorted(
            range(len(shapes)), key=lambda n: (shapes[n], work.spans[n].tokens.tobytes())
        )
        # If scores depend on the batch, `cache_prompt: false` still repeats, by running alone.
        isolated = not (work.use_cache or work.exclusive or self._shapes.repeatable)
        self.requests[id] = Request(id, work, shapes, order[::-1], isolated=isolated)

    def remove(self, id: int) -> Request | None:
        request = self.requests.pop(id, None)
        while request and request.jobs:  # emptying the list breaks the cycle with `Job.request`
            self._tree.release(request.jobs.pop(0).path[-1], keep=request.work.use_cache)
        return request

    def isolate_or_fail(self, request: Request, error: ScorerError) -> None:
        """Any request of a failed batch may be the cause, so it only fails if it was alone."""
        if request.isolated and self.remove(request.id):
            self.replies.append(Reply(request.id, error))
        request.isolated = True

    def jobs(self) -> list[Job]:
        """Returns the jobs that still lack a row."""
        return [job for request in self.requests.values() for job in request.jobs if job.missing]

    def batchable(self) -> list[Job]:
        """Returns the most urgent job, followed by those that may share a batch with it."""
        jobs = sorted(self.jobs(), key=lambda job: job.finish_time)
        if not jobs or jobs[0].request.isolated:
            return jobs[:1]
        kind = jobs[0].shape, jobs[0].request.work.adapters
        others = (job for job in jobs if not job.request.isolated)
        return [job for job in others if (job.shape, job.request.work.adapters) == kind]

    def admit(self) -> None:
        """Makes jobs of each request's next spans, up to the limits above."""
        started = self._started()
        for request in started:
            if not request.waiting:
                continue
            # The first job's tokens are not counted. Otherwise a long context would use up the
            # allowance, and its other continuations could not join its batch.
            open_jobs = [job for job in request.jobs if job.missing]
            count, ahead = len(open_jobs), sum(job.cost for job in open_jobs[1:])
            cached_rows = 0
            for _ in range(min(len(request.waiting), self._jobs_ahead - len(request.jobs))):
                if cached_rows >= self._row_share(started) or ahead >= self._tokens_ahead:
                    break
                job = self._job(request, request.waiting.pop())
                request.finish_time = max(request.finish_time, self._clock) + job.cost
                job.finish_time = request.finish_time
                ahead += job.cost if count else 0
                count += 1
                rows = max(len(job.path) - job.span.first - job.cost, 0)
                cached_rows += rows // _WAITING_ROWS_PER_ROW if job.missing else rows
                request.jobs.append(job)

    def _started(self) -> list[Request]:
        """Exclusive requests take turns, so that no batch depends on when the next one arrives."""
        requests = list(self.requests.values())
        if self._shapes.repeatable:
            return requests
        oldest = next((request for request in requests if request.work.exclusive), None)
        return [request for request in requests if request is oldest or not request.work.exclusive]

    def _row_share(self, started: list[Request]) -> float:
        return (_ROWS_PER_STEP + self._rows_per_token * self.tokens_in_last_batch) / len(started)

    def _job(self, request: Request, index: int) -> Job:
        work = request.work
        span, shape = work.spans[index], request.shapes[index]
        last = request.jobs[-1] if request.jobs and work.use_cache else None
        path, key = [], (work.adapters, shape) if work.use_cache else None
        if last and last.shape == shape:
            path = last.path[: shared_length(last.span.tokens, span.tokens)]
        shared, root = len(path), path[-1] if path else self._tree.root(key)
        path += self._tree.extend(root, span.tokens[shared:].tolist())
        job = Job(request, index, path, self._decoder)
        if work.bulk and self._decoder.is_device:
            # A GPU decodes about as fast as it copies KV to the host. So only a prefix that several
            # contexts share, such as few-shot examples, is saved.
            job.worth_saving = last.worth_saving if last and shared >= span.first else shared
        elif work.bulk:
            job.worth_saving = span.first  # bulk work may reuse a context, but no continuation
        if job.missing:
            # The cost is the distance from the last missing row up to existing KV. A prefix that
            # the request's previous job has yet to decode was charged to that job.
            node, paid = job.last_missing, shared if last and last.missing else 0
            while node.depth > paid and (node in job.missing or not self._resumable(node)):
                node = node.parent
            job.cost = max(job.last_missing.depth - node.depth, 1)
        return job

    def charge(self, branch: Branch) -> int:
        """Accounts for a decoded branch. Returns how many of its tokens count in the metrics."""
        for node, owner in zip(branch.nodes, branch.owners, strict=True):
            node.decoded = True
            owner.decoded += 1
        self._clock += len(branch.nodes) / max(len(self.requests), 1)
        return sum(owner.request.work.counted for owner in branch.owners)

    def collect(self) -> None:
        """Takes the results of finished jobs, and adds a reply for each complete request."""
        started = self._started()
        for request in started:
            rows = 0
            for job in request.jobs:
                if not (job.missing or rows >= self._row_share(started)):
                    rows += len(job.path) - job.span.first
                    request.results[job.index] = job.result()
                    self._tree.release(job.path[-1], keep=request.work.use_cache)
            request.jobs = [job for job in request.jobs if job.index not in request.results]
        for request in [r for r in self.requests.values() if not r.jobs and not r.waiting]:
            results = [request.results.get(index) for index in range(len(request.work.spans))]
            self.replies.append(Reply(request.id, results))
            del self.requests[request.id]
