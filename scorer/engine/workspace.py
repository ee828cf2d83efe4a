"""The workspace that all requests share: it gives each branch of a batch a sequence of the decoder.

The KV cache is an array of cells. A cell holds one token, and belongs to every sequence whose
prefix includes that token. Suppose that sequence 0 holds "The sky", and that two requests want
scores for "very blue" and "not red" after "The sky is":

    prefix tree                                batch
                                               token       is    very  not   (padding)
    The -- sky -- is -+- very -- blue          position    2     3     3     0
    (in the cache)    '- not --- red           sequences   0, 1  0     1     scratch

The planner makes two branches. "is very" continues sequence 0. "not" forks from it, so it gets a
new sequence that shares the cells of "The sky is". "blue" and "red" are never decoded, because a
token's score is in the row of logits of the token before it.

Cells are added only at the end of the array, and freed only at the end or all at once, so the array
has no holes. A sequence's cells therefore lie in position order, and attention sums them in the
same order whatever else is cached. Nor does libllama ever search among live cells for a free one,
where it would overwrite those that have left a sliding window. When cells or sequences run out, the
KV that is worth keeping is copied to the prefix tree on the host, and the cache is cleared.

A device would stand idle during that copy, and its scores do not repeat in any case. So there the
cache is only trimmed to the prefixes that are still needed, as `attention.py` describes.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Container, Iterable
from contextlib import suppress

from scorer.engine.batch import Batch
from scorer.engine.decoder import Decoder
from scorer.engine.jobs import Job
from scorer.engine.pages import Pages
from scorer.engine.planner import Branch, Planner
from scorer.engine.shapes import PAGE, Shapes
from scorer.engine.tree import Node, PrefixTree
from scorer.errors import ScorerError

# A device stands idle while KV is copied to the host, so it would rather decode fewer tokens again.
WORTH_A_COPY = 128


class NoRoom(Exception):
    """The workspace must be cleared before it can take the next batch."""


class SharedWorkspace(ABC):
    """A `Workspace` that keeps KV for later batches, and moves it to the prefix tree and back."""

    def __init__(self, decoder: Decoder, tree: PrefixTree) -> None:
        self.decoder = decoder
        self._tree = tree
        self._isolated_job: Job | None = None  # the owner of the last batch, if it had to be alone
        # These cells stay free for a batch, and for pages that pass through the scratch sequence.
        self._headroom = decoder.batch_size + 2 * PAGE

    @abstractmethod
    def prepare(self, jobs: list[Job], in_flight: Container[Node]) -> Batch | None: ...

    @abstractmethod
    def commit(self, batch: Batch) -> None: ...

    @abstractmethod
    def resumable(self, node: Node) -> bool:
        """Tells whether the token after this node can be decoded without decoding its prefix."""

    def trim(self, live: Iterable[Job], unchecked: Collection[Node]) -> bool:
        """Tries to make room without waiting for the batch that holds the `unchecked` nodes."""
        return False

    @abstractmethod
    def clear(self, live: Iterable[Job]) -> None:
        """Saves what is worth it, and empties the KV cache. No batch may be running."""

    @abstractmethod
    def recover(self, live: Iterable[Job], failed: Collection[Node]) -> None:
        """Clears the KV cache after an error, and saves nothing that follows a failed node."""

    def _jobs_that_fit(self, jobs: list[Job], is_empty: bool) -> list[Job]:
        """The first job always fits, because the KV cache is grown for it if need be."""
        first, request = jobs[0], jobs[0].request
        too_long = len(first.path) + self._headroom > self.decoder.cells
        if not is_empty and (too_long or (request.isolated and first is not self._isolated_job)):
            raise NoRoom
        if too_long:
            self.decoder.grow(max(len(span.tokens) for span in request.work.spans) + self._headroom)
        self._isolated_job = first if request.isolated else None
        return [job for job in jobs if len(job.path) + self._headroom <= self.decoder.cells]


class TreeWorkspace(SharedWorkspace):
    """Its batches are parts of the prefix tree. A subclass saves and restores one kind of KV."""

    def __init__(self, decoder: Decoder, tree: PrefixTree, shapes: Shapes) -> None:
        super().__init__(decoder, tree)
        # Prompts get the sequence ids below the scratch sequence, which is for padding and copies.
        is_tiled = (shapes.large or shapes.usual).tiled
        above = Pages.SEQUENCES if is_tiled else int(decoder.is_device)  # a device's is for `trim`
        self._scratch = decoder.sequences - 1 - above
        self._pages = Pages(decoder, self._scratch)
        self._last_paged: int | None = None  # the last sequence of the last paged batch
        self._opened = 0  # how many sequences the last batch added
        self._reset()

    def _reset(self, wipe: bool = False) -> None:
        self.decoder.clear(wipe)
        self._is_trimmed = True  # nothing was decoded since the cache was trimmed or cleared
        self._used_cells = 0
        self._paths: list[list[Node]] = []  # the nodes that each sequence holds
        self._holders: dict[Node, int] = {}  # the sequence from which a node can be resumed

    def resumable(self, node: Node) -> bool:
        return node in self._holders or node.saved is not None or node.depth == 0

    def clear(self, live: Iterable[Job]) -> None:
        self._save(live, ())
        self._reset()

    def recover(self, live: Iterable[Job], failed: Collection[Node]) -> None:
        self.decoder.remove(self._scratch)
        with suppress(ScorerError):  # whatever cannot be saved will be decoded again
            self._save(live, failed)
        self._reset(wipe=True)  # a NaN spreads through attention even from a masked cell

    def prepare(self, jobs: list[Job], in_flight: Container[Node]) -> Batch | None:
        held, shape, decoder = len(self._paths), jobs[0].shape, self.decoder
        jobs, was_empty = self._jobs_that_fit(jobs, not held), not held
        if decoder.is_device and not self._is_trimmed:  # rather than plan the batch twice
            self._require(0, self._opened)
        decoder.use_adapters(jobs[0].request.work.adapters)
        limits = self._scratch, decoder.most_rows
        planner = Planner(shape, *limits, decoder.is_recurrent, self.resumable)
        branches = planner.plan(jobs, in_flight)
        if branches and not was_empty and (job := branches[0].owners[0]).decoded < shape.size:
            # A prompt only starts if all of it fits. Running out of cells halfway would mean
            # copying the first half to the host and back.
            self._require(len(job.path) - branches[0].anchor.depth)
        sequences: dict[Branch, int] = {}
        try:
            self._assign_sequences(branches, shape.paged, sequences)
        except NoRoom:
            if not (was_empty or (self._is_trimmed and sequences)):
                raise
            if not sequences:  # otherwise the branches that got a sequence make up the batch
                raise ScorerError("the scorer's KV cache has no room for this prompt") from None
        if not sequences:
            return None
        self._opened = len(self._paths) - held
        start = self._pages.before_decode() if shape.paged else 0
        return Batch(self, jobs, sequences, (self._scratch, self._pages.filler), start)

    def commit(self, batch: Batch) -> None:
        self._is_trimmed = False
        if batch.shape.paged:
            self._pages.after_decode()
        for sequence in batch.padding_sequences:
            self.decoder.remove(sequence)
        for branch, sequence in batch.sequences.items():
            self._paths[sequence] += branch.inherited + branch.nodes
            self._used_cells += len(branch.nodes)
            self._extend(sequence, branch)
            self._check(sequence)

    def _assign_sequences(self, branches: list[Branch], paged: bool, to: dict[Branch, int]) -> None:
        # In a paged batch only one sequence can continue a partly filled page: the one whose page
        # is the last in the cache. It must come first, before any other page is added behind it.
        if paged and self._last_paged is not None:
            branches.sort(key=lambda branch: self._ending_at(branch.anchor) != self._last_paged)
        for branch in branches:
            sequence = self._ending_at(branch.anchor)
            if paged and branch.anchor.depth % PAGE and (to or sequence != self._last_paged):
                sequence = None
            if paged and (previous := next(reversed(to), None)):
                self._used_cells += self._pages.reserve(previous.anchor.depth, len(previous.nodes))
            if sequence is not None and not branch.trunk and sequence not in to.values():
                self._continue(sequence)
            elif (sequence := len(self._paths)) < self._scratch:
                source = to[branch.trunk] if branch.trunk else None
                self._open(sequence, branch.anchor, source, paged)
                self._check(sequence)
            else:
                raise NoRoom
            to[branch] = sequence
            if paged:
                self._last_paged = sequence

    def _ending_at(self, node: Node) -> int | None:
        sequence = self._holders.get(node)
        return sequence if sequence is not None and self._paths[sequence][-1] is node else None

    def _require(self, cells: int, sequences: int = 0) -> None:
        lacks_cells = self._used_cells + cells + self._headroom > self.decoder.cells
        if lacks_cells or len(self._paths) + sequences > self._scratch:
            raise NoRoom

    def _is_intact(self, sequence: int) -> bool:
        """libllama can drop cells without an error. A recurrent state reports only its end."""
        held, length = self.decoder.positions(sequence), len(self._paths[sequence])
        return held.stop == length and (self.decoder.is_recurrent or not held.start)

    def _check(self, sequence: int) -> None:
        if not self._is_intact(sequence):
            held, length = self.decoder.positions(sequence), len(self._paths[sequence])
            raise ScorerError(f"the KV cache holds positions {held} for a sequence of {length}")

    def _continue(self, sequence: int) -> None:
        """Readies an existing sequence for more tokens."""
        self._require(0)

    @abstractmethod
    def _open(self, sequence: int, anchor: Node, source: int | None, paged: bool) -> None:
        """Fills a new sequence with the prefix that ends at `anchor`, from `source` if given."""

    @abstractmethod
    def _extend(self, sequence: int, branch: Branch) -> None:
        """Records which nodes can be resumed, now that this branch is decoded."""

    @abstractmethod
    def _save(self, live: Iterable[Job], failed: Collection[Node]) -> None:
        """Copies to the prefix tree what the live jobs still need, and what else is worth it."""
