"""Uses a context as a workspace: brings saved prefixes in, and saves what was decoded.

Cells are only ever added at the end, and freed only at the end or all at once. That one rule
leaves no holes, which gives two things. A sequence's cells lie in position order, so attention sums
them in the same order whatever the cache held. And libllama never searches back over live cells,
so it never overwrites those that have left a sliding window.

A lane is a sequence of the context, known here by the nodes that it holds.
"""

from itertools import groupby

from scorer.engine.backend import Backend, Feed
from scorer.engine.planner import Run
from scorer.engine.tree import Node, PrefixTree, Saved
from scorer.errors import ScorerError


class _NoRoom(Exception):
    pass


class Workspace:
    def __init__(self, backend: Backend, tree: PrefixTree, multiple: int) -> None:
        self.max_lanes = backend.sequences - 1
        self._backend = backend
        self._tree = tree
        self._multiple = multiple
        self._scratch = self.max_lanes  # for transfers and padding; empty in between
        self._lanes: list[list[Node]] = []
        self._used = 0
        self.clear()

    def clear(self, wipe: bool = False) -> None:
        self._backend.clear(wipe)
        self._lanes, self._used = [], 0

    def reserve(self, tokens: int) -> None:
        """Makes sure that a prompt of this length fits beside a batch."""
        cells = tokens + self._backend.batch_size
        if cells > self._backend.cells:
            self._lanes, self._used = [], 0
            self._backend.grow(cells)

    def place(self, runs: list[Run]) -> dict[Run, int]:
        """Gives a lane to each of the runs, or to as many of the first as fit."""
        was_empty = not self._lanes
        lanes: dict[Run, int] = {}
        try:
            for run in runs:
                lanes[run] = self._open(run, lanes)
        except _NoRoom:
            if not was_empty:
                self.clear()
                return self.place(runs)
        if not lanes:
            raise ScorerError("the context has no room for this prompt")
        return lanes

    def batch(self, lanes: dict[Run, int]) -> list[Feed]:
        sharers: dict[Node, list[int]] = {}
        for run, lane in lanes.items():
            for node in run.inherited + run.nodes:
                sharers.setdefault(node, []).append(lane)
        feeds = [
            Feed(node.token, node.depth - 1, sharers[node], node.wanted > 0)
            for run in lanes
            for node in run.nodes
        ]
        # Matrix kernels are chosen by the number of tokens, and for the last layers by the number
        # of rows. Padding both keeps every token on the same kernels.
        padding = range(-len(feeds) % self._multiple)
        feeds += [Feed(feeds[0].token, position, [self._scratch], False) for position in padding]
        spare = [index for index, feed in enumerate(feeds) if not feed.wants_row]
        for index in spare[: len(spare) % self._multiple]:
            feeds[index] = feeds[index]._replace(wants_row=True)
        return feeds

    def commit(self, lanes: dict[Run, int]) -> None:
        self._backend.remove(self._scratch)
        for run, lane in lanes.items():
            self._lanes[lane] += run.inherited + run.nodes
            self._used += len(run.nodes)
            self._check(lane)
            if self._backend.rewinds:
                self._save_segments(run, lane)
            else:
                self._save_checkpoint(run, lane)

    def _open(self, run: Run, taken: dict[Run, int]) -> int:
        anchor = run.anchor
        for lane, nodes in enumerate(self._lanes):
            if nodes and nodes[-1] is anchor and not run.trunk and lane not in taken.values():
                self._require(0)
                return lane
        if len(self._lanes) == self.max_lanes:
            raise _NoRoom
        if self._backend.rewinds:
            source = taken[run.trunk] if run.trunk else None
            self._assemble(anchor, source)
        else:
            self._require(anchor.depth)
            if anchor.saved:
                self._backend.restore(len(self._lanes), anchor.saved.data)
            self._used += anchor.depth
            self._lanes.append(_ancestry(anchor, 0))
        self._check(len(self._lanes) - 1)
        return len(self._lanes) - 1

    def _require(self, cells: int) -> None:
        if self._used + cells + self._backend.batch_size > self._backend.cells:
            raise _NoRoom

    def _holder(self, node: Node) -> int | None:
        for lane, nodes in enumerate(self._lanes):
            if len(nodes) >= node.depth and nodes[node.depth - 1] is node:
                return lane
        return None

    def _assemble(self, anchor: Node, source: int | None) -> None:
        """Adds a lane that ends at the anchor, from resident cells and then saved segments."""
        segments = []
        node = anchor
        while node.depth and source is None and (source := self._holder(node)) is None:
            assert node.saved
            segments.append((node.saved, node.depth))
            node = node.saved.first.parent
        self._require(anchor.depth - node.depth)

        lane, backend = len(self._lanes), self._backend
        shared = []
        if source is not None:
            backend.copy(source, lane, 0, node.depth)
            shared = self._lanes[source][: node.depth]
        for saved, stop in reversed(segments):
            # What is not used of a segment is its end, so dropping it leaves no hole.
            backend.restore(self._scratch, saved.data)
            backend.copy(self._scratch, lane, 0, stop)
            backend.remove(self._scratch)
        self._used += anchor.depth - node.depth
        self._lanes.append(shared + _ancestry(anchor, node.depth))

    def _check(self, lane: int) -> None:
        """libllama loses cells silently, so ask what it really holds."""
        held, length = self._backend.positions(lane), len(self._lanes[lane])
        if held.stop != length or (self._backend.rewinds and held.start != 0):
            raise ScorerError(f"the context holds positions {held} where {length} were expected")

    def _save_segments(self, run: Run, lane: int) -> None:
        # libllama saves no cell outside the window of a sequence's last one, so a segment must
        # not cross a multiple of the window.
        window = self._backend.window or self._backend.cells
        fresh = [node for node in run.nodes if not node.saved]
        for _, group in groupby(fresh, lambda node: (node.depth - 1) // window):
            nodes = list(group)
            self._backend.copy(lane, self._scratch, nodes[0].depth - 1, nodes[-1].depth)
            self._tree.keep(Saved(self._backend.save(self._scratch), nodes[0]), nodes)
            self._backend.remove(self._scratch)

    def _save_checkpoint(self, run: Run, lane: int) -> None:
        anchor, tip = run.anchor, run.nodes[-1]
        if anchor.saved and anchor.saved.temporary and len(anchor.children) == 1:
            self._tree.drop_checkpoint(anchor)
        goes_on = any(child.fed for child in tip.children.values())
        if tip.saved:
            tip.saved.temporary &= not run.ends_at_fork
        elif run.ends_at_fork or goes_on:
            self._tree.keep(Saved(self._backend.save(lane), tip, not run.ends_at_fork), [tip])


def _ancestry(node: Node, above: int) -> list[Node]:
    """The nodes down to this one, without the first `above`."""
    nodes = []
    while node.depth > above:
        nodes.append(node)
        node = node.parent
    return nodes[::-1]
