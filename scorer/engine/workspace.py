"""Uses a decoder as a workspace: gives each run of a batch a lane."""

from collections.abc import Collection, Container, Iterable
from contextlib import suppress

from scorer.engine import pages
from scorer.engine.batch import Batch
from scorer.engine.decoder import Decoder, Feed
from scorer.engine.jobs import Job
from scorer.engine.lanes import AttentionLanes, Lanes, NoRoom, RecurrentLanes
from scorer.engine.pages import Pages
from scorer.engine.planner import Planner, Run
from scorer.engine.shapes import PAGE, Shapes
from scorer.engine.tree import Node, PrefixTree
from scorer.errors import ScorerError

# Each run adds a page to the cells that its neighbours' queries pay for.
_PAGED_RUNS = PAGE // 2


class Workspace:
    def __init__(self, decoder: Decoder, tree: PrefixTree, shapes: Shapes) -> None:
        is_tiled = (shapes.large or shapes.usual).tiled
        count = decoder.sequences - 1 - (pages.SEQUENCES if is_tiled else 0)
        kind = AttentionLanes if decoder.rewinds else RecurrentLanes
        self._lanes: Lanes = kind(decoder, tree, count)
        self.resumable = self._lanes.resumable
        self.decoder = decoder
        self._pages = Pages(decoder, self._lanes.scratch)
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
        self.decoder.remove(self._lanes.scratch)
        with suppress(ScorerError):  # what cannot be saved is decoded again
            self._lanes.save(live, spoilt)
        self._lanes.clear(wipe=True)  # a NaN left in a masked cell can still spread

    def can_hold(self, tokens: int) -> bool:
        return tokens + self._lanes.headroom <= self.decoder.cells

    def grow(self, tokens: int) -> None:
        """It must be empty."""
        self.decoder.grow(tokens + self._lanes.headroom)

    def place(self, jobs: list[Job], in_flight: Container[Node]) -> Batch | None:
        """The next batch for these jobs. Raises `NoRoom` if it takes an empty workspace."""
        batch, rewinds, was_empty = Batch(jobs), self.decoder.rewinds, self.is_empty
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
        planned = planner.plan(jobs)
        if planned and not was_empty and (job := planned[0].owners[0]).decoded < shape.size:
            # To find the room too small halfway would cost a copy of that half.
            self._lanes.require(len(job.path) - planned[0].anchor.depth)
        try:
            (self._open_pages if shape.paged else self._open_all)(planned, batch.lanes)
        except NoRoom:
            if not was_empty:
                raise
            if not batch.lanes:
                raise ScorerError("the context has no room for this prompt") from None
        return batch if batch.lanes else None

    def feeds(self, batch: Batch, wanted: Container[Node]) -> list[Feed]:
        start = self._pages.release() if batch.shape.tiled else 0
        return batch.feeds(wanted, (self._lanes.scratch, self._pages.filler), start)

    def commit(self, batch: Batch) -> None:
        self.decoder.remove(self._lanes.scratch)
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
