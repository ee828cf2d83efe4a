"""A fake GPU that computes nothing, but takes the time, KV and vocabulary of a large model.

`bench/device.py` puts it in the scoring process through sitecustomize, so the product has no hook.
"""

import os
import time

import numpy as np

from scorer.llama.decoder import LlamaDecoder

WIDTH = 151_936
KV_BYTES = 131_072
VARIABLE = "STAND_IN_SECONDS"  # the decode time for each token


class StandIn(LlamaDecoder):
    """Tracks only each sequence's positions. Saves and restores do copy bytes, in host memory."""

    def __init__(self, model, options, batch_size):
        super().__init__(model, options, batch_size)
        self._rows = np.random.default_rng(0).standard_normal((batch_size, WIDTH), np.float32) * 3
        self._rows[:, self.vocabulary :] -= 20  # a reply can only spell the real model's tokens
        self._kv = np.ones(KV_BYTES * 64, np.uint8)
        self._seconds = float(os.environ[VARIABLE])
        self._held = {}
        self.is_device = self._seconds > 0  # with no decode to overlap, rows are read in place

    def grow(self, cells):
        self.cells, self._held = cells, {}

    def clear(self, wipe=False):
        self._held = {}

    def decode(self, batch):
        end = time.perf_counter() + self._seconds * len(batch)
        self._batch.fill(batch)
        spans = {}
        for token in batch:
            for sequence in token.sequences:
                spans.setdefault(sequence, [token.position, 0])[1] = token.position + 1
        for sequence, span in spans.items():
            self._add(sequence, range(*span))
        rows = self._rows[: sum(token.wants_row for token in batch)]
        time.sleep(max(end - time.perf_counter(), 0))
        return rows

    def _add(self, sequence, new):
        old = self._held.get(sequence, new)
        if new:
            self._held[sequence] = range(min(old.start, new.start), max(old.stop, new.stop))

    def copy(self, source, target, start, stop):
        held = self.positions(source)
        self._add(target, range(max(held.start, start), min(held.stop, stop)))

    def remove(self, sequence):
        self._held.pop(sequence, None)

    def state_size(self, sequence):
        return KV_BYTES * len(self.positions(sequence))

    def save(self, sequence):
        data = self._kv[: self.state_size(sequence)].copy()
        data[:8].view(np.int64)[0] = self.positions(sequence).start
        return data

    def restore(self, sequence, data):
        self._kv[: len(data)] = data
        start = int(data[:8].view(np.int64)[0])
        self._add(sequence, range(start, start + len(data) // KV_BYTES))

    def positions(self, sequence):
        return self._held.get(sequence, range(0))
