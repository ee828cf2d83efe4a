"""A decoder whose logits are a hash of a token's prefix, so any wrong sharing changes a score.

It follows the rules of libllama's KV cache, and asserts where libllama would be silently wrong.
"""

import pickle
from itertools import groupby
from typing import NamedTuple

import numpy as np

from scorer.engine.decoder import Rows
from scorer.engine.rows import numpy_sum_of_exps
from scorer.engine.shapes import PAGE
from scorer.errors import LoadError, ScorerError

VOCABULARY = 48
POISON = VOCABULARY - 1  # every row of logits after this token is NaN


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
        self,
        batch_size=8,
        sequences=4,
        recurrent=False,
        window=0,
        max_cells=10**6,
        is_device=False,
        has_attention=True,
        normalises=False,
    ):
        self.batch_size, self.sequences = batch_size, sequences + is_device
        self.most_rows = batch_size // 2 if normalises else batch_size
        self.has_attention, self.normalises = has_attention or not recurrent, normalises
        self.running = None  # the rows of the batch that has started, or its error
        self.is_recurrent, self.window, self.max_cells = recurrent, window, max_cells
        self.is_device = is_device
        self.cells = 2 * batch_size
        self.memory = []  # in cell order; a cell in no sequence is a hole
        self.adapters = ()
        self.batches = []
        self.fail_next_decode = False
        self.failed = []  # the tokens of each sequence of the batches that failed
        self.misaligned = 0  # counts the sequences whose cells were not in their tiles
        self.cells_saved = 0
        self.small_decoders = []
        self.is_closed = False
        self._logits = np.empty((batch_size, VOCABULARY), np.float32)

    @property
    def padding(self):
        return {self.sequences - 4, self.sequences - 3}

    def grow(self, cells):
        assert self.running is None
        self.memory = []
        if cells > self.max_cells:
            raise LoadError("no memory")
        self.cells = cells

    def with_small_window_cache(self, cells, sequences):
        small = SmallWindowDecoder(self, sequences)
        small.grow(cells)
        self.small_decoders.append(small)
        return small

    def close(self):
        self.is_closed = True

    def clear(self, wipe=False):
        assert self.running is None or not wipe
        self.memory = []

    def use_adapters(self, adapters):
        self.adapters = adapters

    def _held(self, sequence):
        assert 0 <= sequence < self.sequences
        return [cell for cell in self.memory if sequence in cell.sequences]

    def _add(self, cells):
        """Puts these cells in the first free places, as libllama does."""
        holes = [index for index, cell in enumerate(self.memory) if not cell.sequences]
        if self.is_device:
            self._pass_over(holes, len(cells))
        else:
            assert len(holes) <= len(cells), "a hole is left, which later tokens would fill"
        for index, cell in zip(holes, cells, strict=False):
            self.memory[index] = cell
        self.memory += cells[len(holes) :]
        assert len(self.memory) <= self.cells

    def _pass_over(self, holes, count):
        if holes and self.window and not self.is_recurrent:
            stop = holes[count - 1] if count <= len(holes) else None
            for cell in self.memory[holes[0] : stop]:
                if len(cell.sequences) == 1:
                    behind = self.positions(*cell.sequences).stop - cell.position
                    assert behind < self.window, "it has left the window, and is overwritten"

    def _require_one_pass(self, batch):
        lines = [(key, len([*line])) for key, line in groupby(e.sequences[0] for e in batch)]
        ids, widths = zip(*lines, strict=True)
        assert len(set(widths)) == 1 and len(set(ids)) == len(ids)
        assert self.has_attention or ids == tuple(range(ids[0], ids[0] + len(ids)))

    def decode(self, batch):
        assert not self.is_closed and self.running is None and 0 < len(batch) <= self.batch_size
        assert sum(entry.wants_row for entry in batch) <= self.most_rows
        for entry in batch:
            assert not self.is_recurrent or len(entry.sequences) == 1
        if self.is_recurrent and self.is_device:
            self._require_one_pass(batch)
        named = {sequence for entry in batch for sequence in entry.sequences}
        before = {sequence: self.positions(sequence) for sequence in named}
        assert all(len({before[s] for s in entry.sequences}) == 1 for entry in batch)
        cells = [Cell(e.position, e.token, self.adapters, set(e.sequences)) for e in batch]
        self._add(cells)
        listed = [cell for cell in self.memory if cell.sequences & named]
        seen = {s: self._tokens(s, listed, len(batch) >= PAGE) for s in named}
        if self.fail_next_decode:
            self.fail_next_decode = False
            self.failed += filter(None, seen.values())
            self.running = ScorerError("decode failed")
            if not (self.is_device and len(self.failed) % 2):  # a device may only tell later
                self.rows()
            return
        self.batches.append(batch)
        self._logits.fill(np.nan)  # like libllama, it overwrites the rows that it last returned
        wanting = [entry for entry in batch if entry.wants_row]
        for row, entry in zip(self._logits, wanting, strict=False):
            (prefix,) = {seen[sequence][: entry.position + 1] for sequence in entry.sequences}
            row[:] = logits_after(prefix, self.adapters)
        self.running = self._logits[: len(wanting)]

    def rows(self):
        assert not self.is_closed
        logits, self.running = self.running, None
        if isinstance(logits, ScorerError):
            raise ScorerError(str(logits))
        if not (self.normalises and np.isfinite(logits).all()):
            return Rows(logits)
        return Rows(logits, logits.argmax(1), np.logaddexp.reduce(logits.astype(np.float64), 1))

    def _tokens(self, sequence, listed, is_tiled):
        held = [(place, cell) for place, cell in enumerate(listed) if sequence in cell.sequences]
        if self.is_device:
            held.sort(key=lambda pair: pair[1].position)
        elif self.padding <= held[-1][1].sequences and is_tiled:
            return ()  # this sequence holds only a tiled batch's filler and padding
        assert [cell.position for _, cell in held] == list(range(len(held))), "cell order"
        assert all(cell.adapters == self.adapters for _, cell in held)
        starts = {place - cell.position % PAGE for place, cell in held}
        if is_tiled and (len(starts) != -(-len(held) // PAGE) or any(s % PAGE for s in starts)):
            self.misaligned += 1
        return tuple(cell.token for _, cell in held)

    def copy(self, source, target, start, stop):
        if self.is_recurrent:
            assert not self._held(target) and not start and stop >= self.positions(source).stop
        for cell in self._held(source):
            if start <= cell.position < stop:
                assert target not in cell.sequences, "libllama would count it twice"
                cell.sequences.add(target)

    def remove(self, sequence):
        for cell in self.memory:
            cell.sequences.discard(sequence)
        while self.memory and not self.memory[-1].sequences:
            self.memory.pop()

    def _savable(self, sequence):
        held = sorted(self._held(sequence), key=lambda cell: cell.position)
        if self.window and not self.is_recurrent:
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
        assert self.is_device or all(cell.sequences for cell in self.memory), "it would fill a hole"
        self._add([Cell(*cell, {sequence}) for cell in pickle.loads(data.tobytes())])

    def positions(self, sequence):
        held = [cell.position for cell in self._held(sequence)]
        return range(min(held), max(held) + 1) if held else range(0)


class SmallWindowDecoder(HashDecoder):
    """Notices if its windowed layers would wrap around. It fails when its parent is told to."""

    padding = frozenset({1, 2})

    def __init__(self, parent, sequences):
        shape = parent.batch_size, sequences, False, parent.window
        super().__init__(*shape, parent.max_cells, parent.is_device)
        self.sequences, self.most_rows = sequences, parent.most_rows
        self.parent, self.failed = parent, parent.failed
        self.freed = 0
        self.has_wrapped = False

    def compact_window(self, sequence):
        self.freed = len(self._held(sequence)) - self.window

    def decode(self, batch):
        room = self.sequences * self.window + self.batch_size
        self.has_wrapped |= len(self.memory) - self.freed + len(batch) > room
        self.parent.misaligned += len(batch) >= PAGE and self.freed % PAGE
        self.fail_next_decode, self.parent.fail_next_decode = self.parent.fail_next_decode, False
        super().decode(batch)
