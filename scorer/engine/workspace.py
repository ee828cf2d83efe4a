"""Uses a decoder as a workspace: gives each branch of a batch a sequence."""

from collections.abc import Collection, Container, Iterable
from contextlib import suppress

from scorer.engine import pages
from scorer.engine.batch import Batch
from scorer.engine.decoder import Decoder, Feed
from scorer.engine.jobs import Job
from scorer.engine.pages import Pages
from scorer.engine.planner import Branch, Planner
from scorer.engine.sequences import AttentionSequences, NoRoom, RecurrentSequences, Sequences
from scorer.engine.shapes import PAGE, Shapes
from scorer.engine.tree import Node, PrefixTree
from scorer.errors import ScorerError

# Each branch adds a page to the cells that its neighbours' queries pay for.
_PAGED_BRANCHES = PAGE // 2


class Workspace:
    def __init__(self, decoder: Decoder, tree: PrefixTree, shapes: Shapes) -> None:
        is_tiled = (shapes.large or shapes.usual).tiled
        count = decoder.sequences - 1 - (pages.SEQUENCES if is_tiled else 0)
        kind = AttentionSequences if decoder.rewinds else RecurrentSequences
        self._sequences: Sequences = kind(decoder, tree, count)
        self.resumable = self._sequences.resumable
        self.decoder = decoder
        self._pages = Pages(decoder, self._sequences.scratch)
        self._open_page: int | None = None  # the last sequence of the last paged batch
        self._sequences.clear()

    @property
    def is_empty(self) -> bool:
        return not self._sequences.nodes

    def clear(self, live: Iterable[Job]) -> None:
        """The KV of these jobs goes to the cache, and so does what else it has room for."""
        self._sequences.save(live, ())
        self._sequences.clear()

    def recover(self, live: Iterable[Job], spoilt: Collection[Node]) -> None:
        """Clears after a failure."""
        self.decoder.remove(self._sequences.scratch)
        with suppress(ScorerError):  # what cannot be saved is decoded again
            self._sequences.save(live, spoilt)
        self._sequences.clear(wipe=True)  # a NaN left in a masked cell can still spread

    def can_hold(self, tokens: int) -> bool:
        return tokens + self._sequences.headroom <= self.decoder.cells

    def grow(self, tokens: int) -> None:
        """It must be empty."""
        self.decoder.grow(tokens + self._sequences.headroom)

    def place(self, jobs: list[Job], in_flight: Container[Node]) -> Batch | None:
        """The next batch for these jobs. Raises `NoRoom` if it takes an empty workspace."""
        batch, rewinds, was_empty = Batch(jobs), self.decoder.rewinds, self.is_empty
        shape = batch.shape
        branches = _PAGED_BRANCHES if shape.paged else 1 if shape.tiled else shape.size
        planner = Planner(
            size=shape.size - shape.tiled,  # a tiled batch always has padding
            max_branches=min(branches, self._sequences.count),
            shares_tokens=rewinds and not shape.tiled,
            rewinds=rewinds,
            resumable=self.resumable,
            in_flight=in_flight,
        )
        planned = planner.plan(jobs)
        if planned and not was_empty and (job := planned[0].owners[0]).decoded < shape.size:
            # To find the room too small halfway would cost a copy of that half.
            self._sequences.require(len(job.path) - planned[0].anchor.depth)
        try:
            (self._open_pages if shape.paged else self._open_all)(planned, batch.sequences)
        except NoRoom:
            if not was_empty:
                raise
            if not batch.sequences:
                raise ScorerError("the context has no room for this prompt") from None
        return batch if batch.sequences else None

    def feeds(self, batch: Batch, wanted: Container[Node]) -> list[Feed]:
        start = self._pages.release() if batch.shape.tiled else 0
        return batch.feeds(wanted, (self._sequences.scratch, self._pages.filler), start)

    def commit(self, batch: Batch) -> None:
        self.decoder.remove(self._sequences.scratch)
        if batch.shape.tiled:
            self._pages.finish()
        for branch, sequence in batch.sequences.items():
            self._sequences.extend(sequence, branch)
            self._sequences.check(sequence)

    def _open_all(self, branches: list[Branch], taken: dict[Branch, int]) -> None:
        for branch in branches:
            taken[branch] = self._open(
                branch, taken, self._sequences.ending_at(branch.anchor), False
            )

    def _open_pages(self, branches: list[Branch], taken: dict[Branch, int]) -> None:
        # A sequence can go on inside its last page only if no other page can have come in between.
        open_page = self._open_page
        branches.sort(
            key=lambda branch: (
                open_page is None or self._sequences.ending_at(branch.anchor) != open_page
            )
        )
        for branch in branches:
            sequence = self._sequences.ending_at(branch.anchor)
            if branch.anchor.depth % PAGE and (taken or sequence != open_page):
                sequence = None
            if before := next(reversed(taken), None):
                self._sequences.used += self._pages.hold(before.anchor.depth, len(before.nodes))
            taken[branch] = self._open_page = self._open(branch, taken, sequence, True)

    def _open(
        self, branch: Branch, taken: dict[Branch, int], sequence: int | None, copies_page: bool
    ) -> int:
        sequences = self._sequences
        if sequence is not None and not branch.trunk and sequence not in taken.values():
            sequences.require(0)
            sequences.resume(sequence)
            return sequence
        if len(sequences.nodes) == sequences.count:
            raise NoRoom
        sequence = sequences.open(
            branch.anchor, taken[branch.trunk] if branch.trunk else None, copies_page
        )
        sequences.check(sequence)
        return sequence
