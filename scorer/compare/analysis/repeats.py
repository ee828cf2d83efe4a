"""Finds the windows that repeat earlier ones. They add no evidence, so they must not narrow an
interval: each is counted as a part of the unit that it repeats."""

import hashlib
from collections.abc import Sequence
from itertools import groupby

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from scorer.compare.inputs.corpus import Window
from scorer.compare.results import Array

_PHRASE = 8  # tokens
_REPEATED_SHARE = 2 / 3  # of a window's phrases
_WEIGHTS = np.array([pow(0x9E3779B97F4A7C15, n + 1, 2**64) for n in range(_PHRASE)], np.uint64)


def units(windows: Sequence[Window]) -> Array:
    """For each window, the number of the independent unit that it belongs to."""
    groups = [list(group) for _, group in groupby(windows, lambda window: window.unit)]
    hashes = list(map(_hashes, groups))
    sizes = [len(some) for some in hashes]
    _, firsts, which = np.unique(np.concatenate(hashes), return_index=True, return_inverse=True)
    first_seen_in = np.repeat(np.arange(len(groups)), sizes)[firsts][which]
    joined = np.arange(len(groups))
    for unit, origins in enumerate(np.split(first_seen_in, np.cumsum(sizes)[:-1])):
        earlier, counts = np.unique(origins[origins < unit], return_counts=True)
        if counts.sum() >= _REPEATED_SHARE * len(origins):
            joined[unit] = joined[earlier[counts.argmax()]]
    return np.repeat(joined, list(map(len, groups)))


def _hashes(unit: list[Window]) -> Array:
    """One for each phrase of a text. A chat has just one, since chats share their templates."""
    tokens = unit[0].tokens
    if len(unit) == 1 and unit[0].scored[1:].all() and len(tokens) > 2 * _PHRASE:
        return np.asarray(sliding_window_view(tokens[1:].astype(np.uint64), _PHRASE) @ _WEIGHTS)
    whole = b"".join(window.tokens.tobytes() for window in unit)
    return np.frombuffer(hashlib.blake2b(whole, digest_size=8).digest(), np.uint64)
