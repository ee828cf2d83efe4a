"""Decides which jobs exist and in what order they are served.

This is weighted fair queueing. A virtual clock counts the tokens that each request would have had
under equal shares, and jobs run in the order in which they would have finished. So a short request
overtakes a long one, nobody starves, and long prompts run one after another instead of all holding
memory at once.
"""

from scorer.engine.jobs import Job, Request
from scorer.engine.tree import PrefixTree
from scorer.work import Work

# A request's spans enter the tree only this far ahead, which bounds the tree's size.
_JOBS_AHEAD = 256
_TOKENS_AHEAD = 1024


class Scheduler:
    def __init__(self, tree: PrefixTree, vocabulary: int, batch_size: int) -> None:
        self.requests: dict[int, Request] = {}
        self._tree = tree
        self._vocabulary = vocabulary
        self._tokens_ahead = _TOKENS_AHEAD + batch_size
        self._clock = 0.0

    def add(self, id: int, work: Work, alone: bool) -> None:
        # Sorted, spans with a common prefix are neighbours, however small the cache is.
        order = sorted(range(len(work.spans)), key=lambda i: work.spans[i].tokens.tobytes())
        self.requests[id] = Request(id, work, order[::-1], alone=alone)

    def remove(self, id: int) -> None:
        if request := self.requests.pop(id, None):
            for job in request.jobs:
                self._tree.release(job.path[-1], keep=request.work.use_cache and job.decoded > 0)

    def admit(self) -> list[Job]:
        """Tops up every request's jobs, and returns all jobs, the most urgent first."""
        for request in self.requests.values():
            # The running job is left out, so that a long context is joined by its continuations.
            ahead = sum(job.cost for job in request.jobs[1:])
            while request.waiting and len(request.jobs) < _JOBS_AHEAD:
                if ahead >= self._tokens_ahead:
                    break
                job = Job(request, request.waiting.pop(), self._tree, self._vocabulary)
                request.finish_time = max(request.finish_time, self._clock) + job.cost
                job.finish_time = request.finish_time
                ahead += job.cost if request.jobs else 0
                request.jobs.append(job)
        jobs = [job for request in self.requests.values() for job in request.jobs]
        return sorted(jobs, key=lambda job: job.finish_time)

    def charge(self, tokens: int) -> None:
        self._clock += tokens / len(self.requests)

    def collect(self) -> list[Request]:
        """Takes the results of finished jobs, and returns the requests that are now complete."""
        for request in self.requests.values():
            for job in request.jobs:
                if not job.missing:
                    request.results[job.index] = job.result()
                    self._tree.release(job.path[-1], keep=request.work.use_cache)
            request.jobs = [job for job in request.jobs if job.missing]
        done = [r for r in self.requests.values() if not r.jobs and not r.waiting]
        for request in done:
            del self.requests[request.id]
        return done
