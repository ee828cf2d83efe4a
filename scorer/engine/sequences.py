"""What the decoder holds, and its way to and from host memory.

A sequence of the decoder is known here by the nodes that it holds. KV stays in its sequence,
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
from scorer.engine.planner import Branch
from scorer.engine.shapes import PAGE
from scorer.engine.tree import Node, PrefixTree, Saved
from scorer.errors import ScorerError


class NoRoom(Exception):
    pass


class Sequences(ABC):
    def __init__(self, decoder: Decoder, tree: PrefixTree, count: int) -> None:
        self.count = count
        self.scratch = count  # the sequence for transfers and padding; empty in between
        self.nodes: list[list[Node]] = []
        self.used = 0
        # For a batch, and for the whole pages that pass through the scratch sequence.
        self.headroom = decoder.batch_size + 2 * PAGE
        self._decoder = decoder
        self._tree = tree
        self._holders: dict[Node, int] = {}  # the nodes that can be resumed from a sequence

    def resumable(self, node: Node) -> bool:
        """Whether decoding can go on from just after this token."""
        return node in self._holders or node.saved is not None or node.depth == 0

    def ending_at(self, node: Node) -> int | None:
        sequence = self._holders.get(node)
        return sequence if sequence is not None and self.nodes[sequence][-1] is node else None

    def require(self, cells: int) -> None:
        if self.used + cells + self.headroom > self._decoder.cells:
            raise NoRoom

    def clear(self, wipe: bool = False) -> None:
        self._decoder.clear(wipe)
        self.nodes, self._holders, self.used = [], {}, 0

    def check(self, sequence: int) -> None:
        if not self._is_intact(sequence):
            held, length = self._decoder.positions(sequence), len(self.nodes[sequence])
            raise ScorerError(f"the context holds positions {held} where {length} were expected")

    def _is_intact(self, sequence: int) -> bool:
        """libllama loses cells silently, so ask what it really holds."""
        held = self._decoder.positions(sequence)
        return held.stop == len(self.nodes[sequence]) and not (self._decoder.rewinds and held.start)

    @abstractmethod
    def open(self, anchor: Node, source: int | None, copies_page: bool) -> int:
        """Adds a sequence that ends at the anchor. `source` is a sequence that is known to hold it."""

    @abstractmethod
    def resume(self, sequence: int) -> None:
        """Prepares a sequence for more tokens."""

    @abstractmethod
    def extend(self, sequence: int, branch: Branch) -> None:
        """Notes what a batch has added."""

    @abstractmethod
    def save(self, jobs: Iterable[Job], spoilt: Collection[Node]) -> None:
        """Copies to the host what the jobs need, and what else the cache has room for."""


class AttentionSequences(Sequences):
    """Any position can be resumed. KV is saved in segments, none of which crosses a page."""

    def __init__(self, decoder: Decoder, tree: PrefixTree, count: int) -> None:
        super().__init__(decoder, tree, count)
        self._reusable = [0] * count  # how much of each sequence a later request may well want
        self._cell_bytes = 0

    def open(self, anchor: Node, source: int | None, copies_page: bool) -> int:
        segments, node = [], anchor
        while node.depth and source is None and (source := self._holders.get(node)) is None:
            assert node.saved
            segments.append((node.saved.data, node.depth))
            node = node.saved.first.parent
        shared = node.depth - (node.depth % PAGE if copies_page else 0)
        self.require(anchor.depth - shared)

        sequence, decoder = len(self.nodes), self._decoder
        if source is not None:
            decoder.copy(source, sequence, 0, shared)
            if shared < node.depth:
                segments.append((self._state(source, shared, node.depth), node.depth))
        for data, stop in reversed(segments):
            # What is not used of a segment is its end, so dropping it leaves no hole.
            decoder.restore(self.scratch, data)
            decoder.copy(self.scratch, sequence, 0, stop)
            decoder.remove(self.scratch)
        self.used += anchor.depth - shared
        own = _ancestry(anchor, shared)
        self.nodes.append(([] if source is None else self.nodes[source][:shared]) + own)
        self._holders.update(dict.fromkeys(own, sequence))
        self._reusable[sequence] = 0
        return sequence

    def resume(self, sequence: int) -> None:
        pass

    def extend(self, sequence: int, branch: Branch) -> None:
        self.nodes[sequence] += branch.inherited + branch.nodes
        self.used += len(branch.nodes)
        self._holders.update(dict.fromkeys(branch.nodes, sequence))
        self._reusable[sequence] = max(
            self._reusable[sequence], *(job.reusable for job in {*branch.owners})
        )

    def save(self, jobs: Iterable[Job], spoilt: Collection[Node]) -> None:
        def is_gone(node: Node) -> bool:
            return node not in self._holders or node.is_evicted

        lengths = [self._sound_length(sequence, spoilt) for sequence in range(len(self.nodes))]
        for job in jobs:
            if held := bisect_left(job.path, True, key=is_gone):
                sequence = self._holders[job.path[held - 1]]
                self._save(sequence, self.nodes[sequence][: min(held, lengths[sequence])])
        room = self._tree.budget
        for sequence, nodes in reversed(list(enumerate(self.nodes))):
            stop = bisect_left(
                nodes, True, hi=min(lengths[sequence], self._reusable[sequence]), key=is_gone
            )
            if unsaved := _unsaved(nodes[:stop]):
                each = self._bytes_per_cell(sequence)
                if len(unsaved) * each <= room and stop * each <= self._tree.budget:
                    self._save(sequence, unsaved)
                    room -= len(unsaved) * each

    def _sound_length(self, sequence: int, spoilt: Collection[Node]) -> int:
        nodes = self.nodes[sequence]
        first_spoilt = (n for n, node in enumerate(nodes if spoilt else ()) if node in spoilt)
        return next(first_spoilt, len(nodes)) if self._is_intact(sequence) else 0

    def _save(self, sequence: int, nodes: list[Node]) -> None:
        # libllama saves no cell outside the window of a sequence's last one.
        window = self._decoder.window or PAGE

        def segment(node: Node) -> tuple[int, int]:
            return (node.depth - 1) // PAGE, (node.depth - 1) // window

        for _, group in groupby(_unsaved(nodes), segment):
            chain = list(group)
            data = self._state(sequence, chain[0].depth - 1, chain[-1].depth)
            self._tree.keep(Saved(data, chain[0]), chain)

    def _state(self, sequence: int, start: int, stop: int) -> State:
        self._decoder.copy(sequence, self.scratch, start, stop)
        data = self._decoder.save(self.scratch)
        self._decoder.remove(self.scratch)
        return data

    def _bytes_per_cell(self, sequence: int) -> int:
        if not self._cell_bytes:
            sizes = []
            for cells in (0, 1):  # the difference leaves out the header
                self._decoder.copy(sequence, self.scratch, 0, cells)
                sizes.append(self._decoder.state_size(self.scratch))
                self._decoder.remove(self.scratch)
            self._cell_bytes = sizes[1] - sizes[0]
        return self._cell_bytes


class RecurrentSequences(Sequences):
    """Only a sequence's end can be resumed, so its whole state is saved at forks."""

    def open(self, anchor: Node, source: int | None, copies_page: bool) -> int:
        self.require(anchor.depth)
        if (holder := self._holders.get(anchor)) is not None:
            self._checkpoint(holder, temporary=False)
        if anchor.saved:
            self._decoder.restore(len(self.nodes), anchor.saved.data)
        self.used += anchor.depth
        self.nodes.append(_ancestry(anchor, 0))
        return len(self.nodes) - 1

    def resume(self, sequence: int) -> None:
        if len(self.nodes[sequence][-1].children) > 1:
            self._checkpoint(sequence, temporary=False)

    def extend(self, sequence: int, branch: Branch) -> None:
        anchor = branch.anchor
        if self._holders.get(anchor) == sequence:
            del self._holders[anchor]
        if anchor.saved and anchor.saved.temporary and len(anchor.children) == 1:
            self._tree.drop_checkpoint(anchor)
        self.nodes[sequence] += branch.nodes
        self.used += len(branch.nodes)
        self._holders[branch.nodes[-1]] = sequence
        if branch.ends_at_fork:
            self._checkpoint(sequence, temporary=False)

    def save(self, jobs: Iterable[Job], spoilt: Collection[Node]) -> None:
        for node in spoilt:
            self._tree.drop_checkpoint(node)
        for job in jobs:
            for tip, sequence in self._holders.items():
                goes_on = tip.depth < len(job.path) and job.path[tip.depth - 1] is tip
                if (
                    goes_on
                    and self._is_intact(sequence)
                    and not any(map(spoilt.__contains__, self.nodes[sequence]))
                ):
                    self._checkpoint(sequence, temporary=True)

    def _checkpoint(self, sequence: int, temporary: bool) -> None:
        tip = self.nodes[sequence][-1]
        if tip.saved:
            tip.saved.temporary &= temporary
        elif not tip.is_evicted:
            self._tree.keep(Saved(self._decoder.save(sequence), tip, temporary), [tip])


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
