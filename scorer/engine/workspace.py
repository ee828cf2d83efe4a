"""Uses a backend as a workspace: gives each run of a batch a lane, and pads the batch."""

from collections.abc import Collection, Container, Iterable
from contextlib import suppress
from dataclasses import dataclass, field

from scorer.engine import pages
from scorer.engine.backend import Backend, Feed
from scorer.engine.jobs import Job, Request
from scorer.engine.lanes import AttentionLanes, Lanes, NoRoom, RecurrentLanes
from scorer.engine.pages import Pages
from scorer.engine.planner import Planner, Run
from scorer.engine.shapes import PAGE, Shape, Shapes
from scorer.engine.tree import Node, PrefixTree
from scorer.errors import ScorerError

# Each run adds a page to the cells that its neighbours' queries pay for.
_PAGED_RUNS = PAGE // 2


@dataclass(eq=False)
class Batch:
    jobs: list[Job]  # all that could have had a place in it
    lanes: dict[Run, int] = field(default_factory=dict)
    rows: dict[Node, int] = field(default_factory=dict)  # the place of each among the logits

    @property
    def shape(self) -> Shape:
        return self.jobs[0].shape

    def nodes(self) -> list[Node]:
        return [node for run in self.lanes for node in run.nodes]

    def requests(self) -> set[Request]:
        return {job.request for run in self.lanes for job in run.owners}


class Workspace:
    def __init__(self, backend: Backend, tree: PrefixTree, shapes: Shapes) -> None:
        is_tiled = (shapes.large or shapes.usual).tiled
        count = backend.sequences - 1 - (pages.SEQUENCES if is_tiled else 0)
        kind = AttentionLanes if backend.rewinds else RecurrentLanes
        self._lanes: Lanes = kind(backend, tree, count)
        self.resumable = self._lanes.resumable
        self._backend = backend
        self._pages = Pages(backend, self._lanes.scratch)
        self._open_page: int | None = None  # the last lane of the last paged batch
        self._lanes.clear()

    @property
    def is_empty(self) -> bool:
        return not self._lanes.nodes

    def clear(self, live: Iterable[Job]) -> None:
        """The KV of these jobs goes to the cache, and so does what else it has room for."""
        self._lanes.save(live, ())
        self._lanes.clear()

    def recover(self, live: Iterable[Job], spoilt: Collection[Node]) -> None:
        """Clears after a failure."""
        self._backend.remove(self._lanes.scratch)
        with suppress(ScorerError):  # what cannot be saved is decoded again
            self._lanes.save(live, spoilt)
        self._lanes.clear(wipe=True)  # a NaN left in a masked cell can still spread

    def can_hold(self, tokens: int) -> bool:
        return tokens + self._lanes.headroom <= self._backend.cells

    def grow(self, tokens: int) -> None:
        """It must be empty."""
        self._backend.grow(tokens + self._lanes.headroom)

    def place(self, jobs: list[Job], in_flight: Container[Node]) -> Batch | None:
        """The next batch for these jobs. Raises `NoRoom` if it takes an empty workspace."""
        batch, rewinds, was_empty = Batch(jobs), self._backend.rewinds, self.is_empty
        shape = batch.shape
        runs = _PAGED_RUNS if shape.paged else 1 if shape.tiled else shape.size
        planner = Planner(
            size=shape.size - shape.tiled,  # a tiled batch always has padding
            max_runs=min(runs, self._lanes.count),
            shares_tokens=rewinds and not shape.tiled,
            rewinds=rewinds,
            resumable=self.resumable,
            in_flight=in_flight,
        )
        try:
            (self._open_pages if shape.paged else self._open_all)(planner.plan(jobs), batch.lanes)
        except NoRoom:
            if not was_empty:
                raise
            if not batch.lanes:
                raise ScorerError("the context has no room for this prompt") from None
        return batch if batch.lanes else None

    def feeds(self, batch: Batch, wanted: Container[Node]) -> list[Feed]:
        """Also notes in the batch where the wanted rows will be."""
        sharers: dict[Node, list[int]] = {}
        for run, lane in batch.lanes.items():
            for node in run.inherited + run.nodes:
                sharers.setdefault(node, []).append(lane)
        nodes, shape = batch.nodes(), batch.shape
        feeds = [Feed(node.token, node.depth - 1, sharers[node], node in wanted) for node in nodes]
        # Matrix kernels are chosen by the number of tokens, and for the last layers by the number
        # of rows. Padding both keeps every token on the same kernels.
        size, start, owners = len(feeds), 0, [self._lanes.scratch]
        if shape.tiled:
            # Padding in two sequences keeps libllama from cutting the batch up by sequence. Its
            # low position keeps a sliding window from moving the start of the list.
            size, start = max(size + 1, PAGE), self._pages.release()
            owners.append(self._pages.filler)
        padding = range(start, start + size + -size % shape.multiple - len(feeds))
        feeds += [Feed(feeds[0].token, position, owners, False) for position in padding]
        spare = [index for index, feed in enumerate(feeds) if not feed.wants_row]
        for index in spare[: len(spare) % shape.multiple]:
            feeds[index] = feeds[index]._replace(wants_row=True)
        with_rows = (node for node, feed in zip(nodes, feeds, strict=False) if feed.wants_row)
        batch.rows = {node: row for row, node in enumerate(with_rows)}
        return feeds

    def commit(self, batch: Batch) -> None:
        self._backend.remove(self._lanes.scratch)
        if batch.shape.tiled:
            self._pages.finish()
        for run, lane in batch.lanes.items():
            self._lanes.extend(lane, run)
            self._lanes.check(lane)

    def _open_all(self, runs: list[Run], taken: dict[Run, int]) -> None:
        for run in runs:
            taken[run] = self._open(run, taken, self._lanes.ending_at(run.anchor), False)

    def _open_pages(self, runs: list[Run], taken: dict[Run, int]) -> None:
        # A lane can go on inside its last page only if no other page can have come in between.
        open_page = self._open_page
        runs.sort(
            key=lambda run: open_page is None or self._lanes.ending_at(run.anchor) != open_page
        )
        for run in runs:
            lane = self._lanes.ending_at(run.anchor)
            if run.anchor.depth % PAGE and (taken or lane != open_page):
                lane = None
            if before := next(reversed(taken), None):
                self._lanes.used += self._pages.hold(before.anchor.depth, len(before.nodes))
            taken[run] = self._open_page = self._open(run, taken, lane, True)

    def _open(self, run: Run, taken: dict[Run, int], lane: int | None, copies_page: bool) -> int:
        lanes = self._lanes
        if lane is not None and not run.trunk and lane not in taken.values():
            lanes.require(0)
            lanes.resume(lane)
            return lane
        if len(lanes.nodes) == lanes.count:
            raise NoRoom
        lane = lanes.open(run.anchor, taken[run.trunk] if run.trunk else None, copies_page)
        lanes.check(lane)
        return lane
