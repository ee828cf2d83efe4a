"""What the decoder holds, and its way to and from host memory.

A lane is a sequence of the decoder, known here by the nodes that it holds. KV stays in its lane,
and is copied to the host only when the decoder must be emptied, and only if it will be kept.

Cells are only ever added at the end, and freed only at the end or all at once. That one rule
leaves no holes, which gives two things. A sequence's cells lie in position order, so attention sums
them in the same order whatever the cache held. And libllama never searches back over live cells,
so it never overwrites those that have left a sliding window.
"""

from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Collection, Iterable
from itertools import groupby

from scorer.engine.decoder import Decoder, State
from scorer.engine.jobs import Job
from scorer.engine.planner import Run
from scorer.engine.shapes import PAGE
from scorer.engine.tree import Node, PrefixTree, Saved
from scorer.errors import ScorerError


class NoRoom(Exception):
    pass


class Lanes(ABC):
    def __init__(self, decoder: Decoder, tree: PrefixTree, count: int) -> None:
        self.count = count
        self.scratch = count  # the sequence for transfers and padding; empty in between
        self.nodes: list[list[Node]] = []
        self.used = 0
        # For a batch, and for the whole pages that pass through the scratch sequence.
        self.headroom = decoder.batch_size + 2 * PAGE
        self._decoder = decoder
        self._tree = tree
        self._holders: dict[Node, int] = {}  # the nodes that can be resumed from a lane

    def resumable(self, node: Node) -> bool:
        """Whether decoding can go on from just after this token."""
        return node in self._holders or node.saved is not None or node.depth == 0

    def ending_at(self, node: Node) -> int | None:
        lane = self._holders.get(node)
        return lane if lane is not None and self.nodes[lane][-1] is node else None

    def require(self, cells: int) -> None:
        if self.used + cells + self.headroom > self._decoder.cells:
            raise NoRoom

    def clear(self, wipe: bool = False) -> None:
        self._decoder.clear(wipe)
        self.nodes, self._holders, self.used = [], {}, 0

    def check(self, lane: int) -> None:
        if not self._is_intact(lane):
            held, length = self._decoder.positions(lane), len(self.nodes[lane])
            raise ScorerError(f"the context holds positions {held} where {length} were expected")

    def _is_intact(self, lane: int) -> bool:
        """libllama loses cells silently, so ask what it really holds."""
        held = self._decoder.positions(lane)
        return held.stop == len(self.nodes[lane]) and not (self._decoder.rewinds and held.start)

    @abstractmethod
    def open(self, anchor: Node, source: int | None, copies_page: bool) -> int:
        """Adds a lane that ends at the anchor. `source` is a lane that is known to hold it."""

    @abstractmethod
    def resume(self, lane: int) -> None:
        """Prepares a lane for more tokens."""

    @abstractmethod
    def extend(self, lane: int, run: Run) -> None:
        """Notes what a batch has added."""

    @abstractmethod
    def save(self, jobs: Iterable[Job], spoilt: Collection[Node]) -> None:
        """Copies to the host what the jobs need, and what else the cache has room for."""


class AttentionLanes(Lanes):
    """Any position can be resumed. KV is saved in segments, none of which crosses a page."""

    def __init__(self, decoder: Decoder, tree: PrefixTree, count: int) -> None:
        super().__init__(decoder, tree, count)
        self._reusable = [0] * count  # how much of each lane a later request may well want
        self._cell_bytes = 0

    def open(self, anchor: Node, source: int | None, copies_page: bool) -> int:
        segments, node = [], anchor
        while node.depth and source is None and (source := self._holders.get(node)) is None:
            assert node.saved
            segments.append((node.saved.data, node.depth))
            node = node.saved.first.parent
        shared = node.depth - (node.depth % PAGE if copies_page else 0)
        self.require(anchor.depth - shared)

        lane, decoder = len(self.nodes), self._decoder
        if source is not None:
            decoder.copy(source, lane, 0, shared)
            if shared < node.depth:
                segments.append((self._state(source, shared, node.depth), node.depth))
        for data, stop in reversed(segments):
            # What is not used of a segment is its end, so dropping it leaves no hole.
            decoder.restore(self.scratch, data)
            decoder.copy(self.scratch, lane, 0, stop)
            decoder.remove(self.scratch)
        self.used += anchor.depth - shared
        own = _ancestry(anchor, shared)
        self.nodes.append(([] if source is None else self.nodes[source][:shared]) + own)
        self._holders.update(dict.fromkeys(own, lane))
        self._reusable[lane] = 0
        return lane

    def resume(self, lane: int) -> None:
        pass

    def extend(self, lane: int, run: Run) -> None:
        self.nodes[lane] += run.inherited + run.nodes
        self.used += len(run.nodes)
        self._holders.update(dict.fromkeys(run.nodes, lane))
        self._reusable[lane] = max(self._reusable[lane], *(job.reusable for job in {*run.owners}))

    def save(self, jobs: Iterable[Job], spoilt: Collection[Node]) -> None:
        def is_gone(node: Node) -> bool:
            return node not in self._holders or node.is_evicted

        lengths = [self._sound_length(lane, spoilt) for lane in range(len(self.nodes))]
        for job in jobs:
            if held := bisect_left(job.path, True, key=is_gone):
                lane = self._holders[job.path[held - 1]]
                self._save(lane, self.nodes[lane][: min(held, lengths[lane])])
        room = self._tree.budget
        for lane, nodes in reversed(list(enumerate(self.nodes))):
            stop = bisect_left(
                nodes, True, hi=min(lengths[lane], self._reusable[lane]), key=is_gone
            )
            if unsaved := _unsaved(nodes[:stop]):
                each = self._bytes_per_cell(lane)
                if len(unsaved) * each <= room and stop * each <= self._tree.budget:
                    self._save(lane, unsaved)
                    room -= len(unsaved) * each

    def _sound_length(self, lane: int, spoilt: Collection[Node]) -> int:
        nodes = self.nodes[lane]
        first_spoilt = (n for n, node in enumerate(nodes if spoilt else ()) if node in spoilt)
        return next(first_spoilt, len(nodes)) if self._is_intact(lane) else 0

    def _save(self, lane: int, nodes: list[Node]) -> None:
        # libllama saves no cell outside the window of a sequence's last one.
        window = self._decoder.window or PAGE

        def segment(node: Node) -> tuple[int, int]:
            return (node.depth - 1) // PAGE, (node.depth - 1) // window

        for _, group in groupby(_unsaved(nodes), segment):
            chain = list(group)
            data = self._state(lane, chain[0].depth - 1, chain[-1].depth)
            self._tree.keep(Saved(data, chain[0]), chain)

    def _state(self, lane: int, start: int, stop: int) -> State:
        self._decoder.copy(lane, self.scratch, start, stop)
        data = self._decoder.save(self.scratch)
        self._decoder.remove(self.scratch)
        return data

    def _bytes_per_cell(self, lane: int) -> int:
        if not self._cell_bytes:
            sizes = []
            for cells in (0, 1):  # the difference leaves out the header
                self._decoder.copy(lane, self.scratch, 0, cells)
                sizes.append(self._decoder.state_size(self.scratch))
                self._decoder.remove(self.scratch)
            self._cell_bytes = sizes[1] - sizes[0]
        return self._cell_bytes


class RecurrentLanes(Lanes):
    """Only a lane's end can be resumed, so its whole state is saved at forks."""

    def open(self, anchor: Node, source: int | None, copies_page: bool) -> int:
        self.require(anchor.depth)
        if (holder := self._holders.get(anchor)) is not None:
            self._checkpoint(holder, temporary=False)
        if anchor.saved:
            self._decoder.restore(len(self.nodes), anchor.saved.data)
        self.used += anchor.depth
        self.nodes.append(_ancestry(anchor, 0))
        return len(self.nodes) - 1

    def resume(self, lane: int) -> None:
        if len(self.nodes[lane][-1].children) > 1:
            self._checkpoint(lane, temporary=False)

    def extend(self, lane: int, run: Run) -> None:
        anchor = run.anchor
        if self._holders.get(anchor) == lane:
            del self._holders[anchor]
        if anchor.saved and anchor.saved.temporary and len(anchor.children) == 1:
            self._tree.drop_checkpoint(anchor)
        self.nodes[lane] += run.nodes
        self.used += len(run.nodes)
        self._holders[run.nodes[-1]] = lane
        if run.ends_at_fork:
            self._checkpoint(lane, temporary=False)

    def save(self, jobs: Iterable[Job], spoilt: Collection[Node]) -> None:
        for node in spoilt:
            self._tree.drop_checkpoint(node)
        for job in jobs:
            for tip, lane in self._holders.items():
                goes_on = tip.depth < len(job.path) and job.path[tip.depth - 1] is tip
                if (
                    goes_on
                    and self._is_intact(lane)
                    and not any(map(spoilt.__contains__, self.nodes[lane]))
                ):
                    self._checkpoint(lane, temporary=True)

    def _checkpoint(self, lane: int, temporary: bool) -> None:
        tip = self.nodes[lane][-1]
        if tip.saved:
            tip.saved.temporary &= temporary
        elif not tip.is_evicted:
            self._tree.keep(Saved(self._decoder.save(lane), tip, temporary), [tip])


def _unsaved(nodes: list[Node]) -> list[Node]:
    """A saved node's ancestors are all saved."""
    return nodes[bisect_left(nodes, True, key=lambda node: node.saved is None) :]


def _ancestry(node: Node, above: int) -> list[Node]:
    """The nodes down to this one, without the first `above`."""
    nodes = []
    while node.depth > above:
        nodes.append(node)
        node = node.parent
    return nodes[::-1]
