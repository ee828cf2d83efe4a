"""A workspace for one long prompt of a sliding-window model, which needs no full-size KV cache.

The shared workspace must be able to resume from any position, so even its windowed layers keep
every cell. A prompt that nothing forks from needs only the last window in those layers. So it gets
a second, smaller decoder for as long as it runs, and none of its KV is saved.

libllama would use that small cache as a ring buffer, and sum the cells in another order. So the
window is moved to the start of the cache before it wraps around. A tiled batch ends where the
window starts on a page, which keeps each cell in its tile. So both workspaces give the same bits.
"""

from collections.abc import Container

from scorer.engine.batch import Batch
from scorer.engine.decoder import Decoder
from scorer.engine.jobs import Job
from scorer.engine.planner import Branch
from scorer.engine.shapes import PAGE
from scorer.engine.tree import Node
from scorer.errors import ScorerError

_PROMPT, _PADDING = 0, (1, 2)  # sequence ids
_SEQUENCES = 3  # libllama sizes the cache at one window per sequence


def needs_own_decoder(jobs: list[Job], decoder: Decoder) -> bool:
    """Tells whether a `SlidingWorkspace` for the first job would save memory at little cost."""
    path, window = jobs[0].path, decoder.window
    if not window or decoder.is_recurrent or len(path) <= decoder.cells + _SEQUENCES * window:
        return False
    # Decoding up to an eighth of the prompt twice is acceptable. So the token at that point must be
    # new, and every job that shares it must get all its rows from the same pass over the prompt.
    early = path[len(path) // 8]
    sharers = (job for job in jobs if early.lies_on(job.path))
    return not early.decoded and all(_passes_last_row(jobs[0], job) for job in sharers)


class SlidingWorkspace:
    """A `Workspace` that decodes its job's prompt once, from start to end."""

    def __init__(self, job: Job, parent: Decoder, repeatable: bool) -> None:
        self.job = job
        self.decoder = parent.with_small_window_cache(len(job.path) + 2 * PAGE, _SEQUENCES)
        self._repeatable = repeatable
        self._length = 0  # how many tokens are decoded
        self._window_start = 0  # the position in the first cell of the windowed layers

    def serves(self, job: Job) -> bool:
        """Tells whether the last row that this job lacks is still to come, or in the last batch."""
        is_ahead = job.last_missing.depth > self._length - job.shape.size
        return is_ahead and _passes_last_row(self.job, job)

    def prepare(self, jobs: list[Job], in_flight: Container[Node]) -> Batch | None:
        job, window = self.job, self.decoder.window
        stop = self._length + min(job.shape.capacity, self.decoder.most_rows)
        if job.shape.tiled:
            stop -= (stop - window) % PAGE
        if not (nodes := job.path[self._length : min(stop, job.last_missing.depth)]):
            return None
        self.decoder.use_adapters(job.request.work.adapters)
        if self._repeatable and self._length - self._window_start > _SEQUENCES * window:
            self.decoder.compact_window(_PROMPT)
            self._window_start = self._length - window
        branch = Branch(nodes[0].parent, nodes=nodes, owners=[job] * len(nodes))
        return Batch(self, jobs, {branch: _PROMPT}, _PADDING)

    def commit(self, batch: Batch) -> None:
        for sequence in batch.padding_sequences:
            self.decoder.remove(sequence)
        self._length += len(batch.nodes)
        if (held := self.decoder.positions(_PROMPT)).stop != self._length:
            raise ScorerError(f"the KV cache holds positions {held} after {self._length} tokens")


def _passes_last_row(job: Job, other: Job) -> bool:
    """Tells whether decoding `job` also decodes the last node whose row `other` lacks."""
    node = other.last_missing
    return node.depth <= job.last_missing.depth and node.lies_on(job.path)
