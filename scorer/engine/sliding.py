"""Decodes a lone long prompt of a sliding-window model without a full-size cache.

The workspace can resume at any position, so its windowed layers keep every cell. A prompt that
nothing forks from needs only their last window, and gets a decoder of its own while it runs.

Left to itself, libllama would use that small cache as a ring, and sum the cells in another order.
So before it is full, the window is moved to its start. Batches end where the window starts on a
page, which keeps the cells in their tiles: the bits are those of the workspace.
"""

from collections.abc import Container, Sequence

from scorer.engine.batch import Batch
from scorer.engine.decoder import Decoder, Feed
from scorer.engine.jobs import Job
from scorer.engine.planner import Branch
from scorer.engine.shapes import PAGE
from scorer.engine.tree import Node
from scorer.errors import ScorerError

_PROMPT, _PADDING = 0, (1, 2)
_SEQUENCES = 3  # libllama gives the cache a window for each
_NEGLIGIBLE_SHARE = 8  # a prefix of less than one part in this many may be decoded twice


def is_lone(job: Job, jobs: Sequence[Job], decoder: Decoder) -> bool:
    """Whether a pass of its own saves memory, and decodes little that others would again."""
    path = job.path
    if not (decoder.window and decoder.rewinds):
        return False
    if len(path) <= decoder.cells + _SEQUENCES * decoder.window:
        return False
    early = path[len(path) // _NEGLIGIBLE_SHARE]
    sharers = (other for other in jobs if _lies_on(early, other.path))
    return not early.decoded and all(_serves(job, other) for other in sharers)


class SlidingPass:
    def __init__(self, job: Job, parent: Decoder, keeps_order: bool) -> None:
        self.job = job
        self.decoder = parent.with_small_window_cache(len(job.path) + PAGE * 2, _SEQUENCES)
        self._keeps_order = keeps_order
        self._length = 0
        self._window_cells = 0

    def serves(self, job: Job) -> bool:
        """Rows that lie behind the batch in flight are out of its reach."""
        return _serves(self.job, job) and _last_row(job).depth > self._length - job.shape.size

    def place(self, jobs: list[Job]) -> Batch | None:
        job, start, window = self.job, self._length, self.decoder.window
        stop = start + job.shape.size - job.shape.tiled
        if job.shape.tiled:
            stop -= (stop - window) % PAGE
        nodes = job.path[start : min(stop, _last_row(job).depth)]
        if not nodes:
            return None
        self.decoder.use_adapters(job.request.work.adapters)
        if self._keeps_order and self._window_cells > _SEQUENCES * window:
            self.decoder.rewrite_window(_PROMPT)
            self._window_cells = window
        branch = Branch(nodes[0].parent, nodes=nodes, owners=[job] * len(nodes))
        return Batch([job, *(other for other in jobs if other is not job)], {branch: _PROMPT})

    def feeds(self, batch: Batch, wanted: Container[Node]) -> list[Feed]:
        return batch.feeds(wanted, _PADDING, 0)

    def commit(self, batch: Batch) -> None:
        for sequence in _PADDING:
            self.decoder.remove(sequence)
        count = len(batch.nodes())
        self._length += count
        self._window_cells += count
        if (held := self.decoder.positions(_PROMPT)).stop != self._length:
            raise ScorerError(f"the context holds positions {held} after {self._length} tokens")


def _serves(job: Job, other: Job) -> bool:
    """Whether a pass for this job comes by the other's last row."""
    row = _last_row(other)
    return row.depth <= _last_row(job).depth and _lies_on(row, job.path)


def _last_row(job: Job) -> Node:
    return next(reversed(job.missing))


def _lies_on(node: Node, path: list[Node]) -> bool:
    return node.depth <= len(path) and path[node.depth - 1] is node
