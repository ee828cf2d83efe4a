"""A context whose logits are a hash of all that a token can see: wrong sharing changes a number.

It keeps the rules of libllama's memory, and fails where libllama would go silently wrong.
"""

import pickle
from typing import NamedTuple

import numpy as np

from scorer.engine.rows import numpy_sum_of_exps
from scorer.engine.shapes import PAGE
from scorer.errors import LoadError, ScorerError

VOCABULARY = 48
POISON = VOCABULARY - 1  # feeding it gives NaN


def logits_after(prefix, adapters=()):
    seed = hash((tuple(prefix), tuple(adapter.scale for adapter in adapters))) % 2**32
    row = np.random.default_rng(seed).normal(0, 3, VOCABULARY).astype(np.float32)
    return row * np.nan if POISON in prefix else row


class Cell(NamedTuple):
    position: int
    token: int
    adapters: tuple
    sequences: set


class HashDecoder:
    vocabulary = VOCABULARY
    sum_of_exps = staticmethod(numpy_sum_of_exps)

    def __init__(
        self, batch_size=8, sequences=4, rewinds=True, window=0, max_cells=10**6, is_device=False
    ):
        self.batch_size, self.sequences = batch_size, sequences
        self.rewinds, self.window, self.max_cells = rewinds, window, max_cells
        self.is_device = is_device
        self.cells = 2 * batch_size
        self.memory = []  # in cell order; a cell in no sequence is a hole
        self.adapters = ()
        self.batches = []
        self.fail_next_decode = False
        self.failed = []  # what each sequence of a failed batch had come to
        self.misaligned = 0  # sequences that the tiled kernel would have rounded otherwise
        self.cells_saved = 0
        self.small_ones = []
        self.is_closed = False
        self._logits = np.empty((batch_size, VOCABULARY), np.float32)

    @property
    def padding(self):
        return {self.sequences - 4, self.sequences - 3}

    def grow(self, cells):
        self.memory = []
        if cells > self.max_cells:
            raise LoadError("no memory")
        self.cells = cells

    def with_small_window_cache(self, cells, sequences):
        small = SmallWindowDecoder(self, sequences)
        small.grow(cells)
        self.small_ones.append(small)
        return small

    def close(self):
        self.is_closed = True

    def clear(self, wipe=False):
        self.memory = []

    def use_adapters(self, adapters):
        self.adapters = adapters

    def _held(self, sequence):
        assert 0 <= sequence < self.sequences
        return [cell for cell in self.memory if sequence in cell.sequences]

    def _add(self, cells):
        """Into the first free cells."""
        holes = [index for index, cell in enumerate(self.memory) if not cell.sequences]
        assert len(holes) <= len(cells), "a hole is left, which later tokens would fill"
        for index, cell in zip(holes, cells, strict=False):
            self.memory[index] = cell
        self.memory += cells[len(holes) :]
        assert len(self.memory) <= self.cells

    def decode(self, batch):
        assert not self.is_closed and 0 < len(batch) <= self.batch_size
        for feed in batch:
            assert self.rewinds or len(feed.sequences) == 1
        named = {sequence for feed in batch for sequence in feed.sequences}
        before = {sequence: self.positions(sequence) for sequence in named}
        assert all(len({before[s] for s in feed.sequences}) == 1 for feed in batch)
        cells = [Cell(f.position, f.token, self.adapters, set(f.sequences)) for f in batch]
        self._add(cells)
        listed = [cell for cell in self.memory if cell.sequences & named]
        seen = {s: self._tokens(s, listed, len(batch) >= PAGE) for s in named}
        if self.fail_next_decode:
            self.fail_next_decode = False
            self.failed += filter(None, seen.values())
            raise ScorerError("decode failed")
        self.batches.append(batch)
        self._logits.fill(np.nan)  # as libllama, it overwrites what it last returned
        wanting = [feed for feed in batch if feed.wants_row]
        for row, feed in zip(self._logits, wanting, strict=False):
            (prefix,) = {seen[sequence][: feed.position + 1] for sequence in feed.sequences}
            row[:] = logits_after(prefix, self.adapters)
        return self._logits[: len(wanting)]

    def _tokens(self, sequence, listed, is_tiled):
        held = [(place, cell) for place, cell in enumerate(listed) if sequence in cell.sequences]
        if self.padding <= held[-1][1].sequences and is_tiled:
            return ()  # the padding of a tiled batch, behind the filler
        assert [cell.position for _, cell in held] == list(range(len(held))), "cell order"
        assert all(cell.adapters == self.adapters for _, cell in held)
        starts = {place - cell.position % PAGE for place, cell in held}
        if is_tiled and (len(starts) != -(-len(held) // PAGE) or any(s % PAGE for s in starts)):
            self.misaligned += 1
        return tuple(cell.token for _, cell in held)

    def copy(self, source, target, start, stop):
        assert self.rewinds, "a recurrent state ignores the range"
        for cell in self._held(source):
            if start <= cell.position < stop:
                cell.sequences.add(target)

    def remove(self, sequence):
        for cell in self.memory:
            cell.sequences.discard(sequence)
        while self.memory and not self.memory[-1].sequences:
            self.memory.pop()

    def _savable(self, sequence):
        held = self._held(sequence)
        if self.window and self.rewinds:
            return [cell for cell in held if held[-1].position - cell.position < self.window]
        return held

    def state_size(self, sequence):
        return 20 + 10 * len(self._savable(sequence))

    def save(self, sequence):
        cells = [cell[:3] for cell in self._savable(sequence)]
        self.cells_saved += len(cells)
        return np.frombuffer(pickle.dumps(cells), np.uint8)

    def restore(self, sequence, data):
        assert not self._held(sequence)
        assert all(cell.sequences for cell in self.memory), "a hole, which it would fill"
        self._add([Cell(*cell, {sequence}) for cell in pickle.loads(data.tobytes())])

    def positions(self, sequence):
        held = [cell.position for cell in self._held(sequence)]
        return range(min(held), max(held) + 1) if held else range(0)


class SmallWindowDecoder(HashDecoder):
    """It counts the cells of the windowed layers, and shares its parent's faults."""

    padding = frozenset({1, 2})

    def __init__(self, parent, sequences):
        shape = parent.batch_size, sequences, True, parent.window
        super().__init__(*shape, parent.max_cells, parent.is_device)
        self.parent, self.failed = parent, parent.failed
        self.freed = 0
        self.has_wrapped = False

    def rewrite_window(self, sequence):
        self.freed = len(self._held(sequence)) - self.window

    def decode(self, batch):
        room = self.sequences * self.window + self.batch_size
        self.has_wrapped |= len(self.memory) - self.freed + len(batch) > room
        self.parent.misaligned += len(batch) >= PAGE and self.freed % PAGE
        self.fail_next_decode, self.parent.fail_next_decode = self.parent.fail_next_decode, False
        return super().decode(batch)
