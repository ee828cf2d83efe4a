"""Sorts pairs so that shared prefixes are adjacent, and splits them into bounded requests."""

from collections.abc import Iterator, Sequence
from itertools import repeat
from typing import NamedTuple

from scorer.text.pairs import Item
from scorer.text.prompts import Source

Pair = tuple[Source, Source]

# Past these sizes a batch ends when the context changes. At four times the size it ends anyway.
_PAIRS = 128
_CHARACTERS = 2**16
_CHARACTERS_PER_ID = 4
_REPEATS_PER_COPY = 64  # a repeated context is not decoded again, but its ids take memory


class PairBatch(NamedTuple):
    items: list[Item]
    indices: list[int]  # of the pair that each continuation comes from


def batches(pairs: Sequence[Pair], scales: Iterator[int] | None = None) -> Iterator[PairBatch]:
    """Each batch takes the next of `scales`, and may be that many times the usual size."""
    # Sorted, questions with the same preamble are neighbours, so a small cache is enough.
    order = sorted(range(len(pairs)), key=lambda n: (type(pairs[n][0]).__name__, pairs[n][0]))
    scales = scales or repeat(1)
    batch, size, scale = PairBatch([], []), 0, next(scales)
    endings: list[Source] = []
    for index in order:
        context, continuation = pairs[index]
        repeats = bool(batch.items) and batch.items[-1].context == context
        fill = max(len(batch.indices) / _PAIRS, size / _CHARACTERS)
        if fill >= (4 if repeats else 1) * scale:
            yield batch
            batch, size, scale, repeats = PairBatch([], []), 0, next(scales), False
        if not repeats:
            batch.items.append(Item(context, endings := []))
        endings.append(continuation)
        batch.indices.append(index)
        size += _size(context) // (_REPEATS_PER_COPY if repeats else 1) + _size(continuation)
    if batch.items:
        yield batch


def _size(source: Source) -> int:
    return len(source) * (1 if isinstance(source, str) else _CHARACTERS_PER_ID)
