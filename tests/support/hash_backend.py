"""A context whose logits are a hash of all that a token can see: wrong sharing changes a number.

It keeps the rules of libllama's memory, and fails where libllama would go silently wrong.
"""

import pickle

import numpy as np

from scorer.errors import LoadError, ScorerError

VOCABULARY = 48
POISON = VOCABULARY - 1  # feeding it gives NaN


def logits_after(prefix, adapters=()):
    seed = hash((tuple(prefix), tuple(adapter.scale for adapter in adapters))) % 2**32
    row = np.random.default_rng(seed).normal(0, 3, VOCABULARY).astype(np.float32)
    return row * np.nan if POISON in prefix else row


class HashBackend:
    vocabulary = VOCABULARY

    def __init__(self, batch_size=8, sequences=4, rewinds=True, window=0, max_cells=10**6):
        self.batch_size, self.sequences = batch_size, sequences
        self.rewinds, self.window, self.max_cells = rewinds, window, max_cells
        self.cells = 2 * batch_size
        self.memory = []  # in cell order: (position, (token, adapters), set of sequences)
        self.adapters = ()
        self.batches = []
        self.fail_next_decode = False

    def grow(self, cells):
        self.memory = []
        if cells > self.max_cells:
            raise LoadError("no memory")
        self.cells = cells

    def clear(self, wipe=False):
        self.memory = []

    def use_adapters(self, adapters):
        self.adapters = adapters

    def _held(self, sequence):
        assert 0 <= sequence < self.sequences
        return [cell for cell in self.memory if sequence in cell[2]]

    def _append(self, position, content, sequences):
        self.memory.append((position, content, set(sequences)))
        assert len(self.memory) <= self.cells

    def decode(self, batch):
        assert 0 < len(batch) <= self.batch_size
        if self.fail_next_decode:
            self.fail_next_decode = False
            raise ScorerError("decode failed")
        self.batches.append(batch)
        rows = []
        for feed in batch:
            assert self.rewinds or len(feed.sequences) == 1
            self._append(feed.position, (feed.token, self.adapters), feed.sequences)
            held = self._held(feed.sequences[0])
            assert all(self._held(other) == held for other in feed.sequences)
            assert [cell[0] for cell in held] == list(range(feed.position + 1)), "cell order"
            assert all(cell[1][1] == self.adapters for cell in held)
            if feed.wants_row:
                rows.append(logits_after([cell[1][0] for cell in held], self.adapters))
        return np.array(rows, np.float32).reshape(-1, VOCABULARY)

    def copy(self, source, target, start, stop):
        assert self.rewinds, "a recurrent state ignores the range"
        for position, _, sequences in self._held(source):
            if start <= position < stop:
                sequences.add(target)

    def remove(self, sequence):
        for cell in self.memory:
            cell[2].discard(sequence)
        while self.memory and not self.memory[-1][2]:
            self.memory.pop()
        assert all(cell[2] for cell in self.memory), "a hole, which later tokens would fill"

    def save(self, sequence):
        held = self._held(sequence)
        if self.window and self.rewinds:
            held = [cell for cell in held if held[-1][0] - cell[0] < self.window]
        return np.frombuffer(pickle.dumps([cell[:2] for cell in held]), np.uint8)

    def restore(self, sequence, data):
        assert not self._held(sequence)
        for position, content in pickle.loads(data.tobytes()):
            self._append(position, content, [sequence])

    def positions(self, sequence):
        held = [cell[0] for cell in self._held(sequence)]
        return range(min(held), max(held) + 1) if held else range(0)
