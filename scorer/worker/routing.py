"""Shares a request's spans among replicas, so that each shared prefix is decoded on one of them.

The spans are sorted, and cut at the shallowest forks of their prefix tree into groups of about a
batch or more. Each group then goes to the replica where it would be done soonest, counting the
work that waits there and the part of its prefix that is already there. So the choices of a question
stay together, and a few-shot prefix is decoded on a second replica only when enough work waits.
"""

import bisect
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise

import numpy as np

from scorer.engine.shapes import LARGE_BATCH
from scorer.work import Span

_GROUPS_PER_REPLICA = 4  # smaller groups would balance little better, and share less
# A token counts twice against the wait, since decoding it also delays whatever comes after it.
_WEIGHT = 2
_REMEMBERED_BYTES, _REMEMBERED_SPANS = 2**24, 2**14


@dataclass
class Share:
    indices: list[int] = field(default_factory=list)  # of its spans
    tokens: int = 0  # that it is expected to decode


def _common(first: bytes, second: bytes) -> int:
    """How many tokens two spans' keys share at the start."""
    count = min(len(first), len(second)) // 4
    differ = np.frombuffer(first, np.int32, count) != np.frombuffer(second, np.int32, count)
    return int(differ.argmax()) if differ.any() else count


class _RecentPrompts:
    """What was lately sent to a replica, and so is probably still in its cache."""

    def __init__(self) -> None:
        self._sorted: list[bytes] = []
        self._by_age: deque[bytes] = deque()
        self._bytes = 0

    def longest_prefix(self, key: bytes) -> int:
        place = bisect.bisect(self._sorted, key)
        neighbours = self._sorted[max(place - 1, 0) : place + 1]
        return max((_common(key, other) for other in neighbours), default=0)

    def add(self, key: bytes) -> None:
        bisect.insort(self._sorted, key)
        self._by_age.append(key)
        self._bytes += len(key)
        while self._bytes > _REMEMBERED_BYTES or len(self._by_age) > _REMEMBERED_SPANS:
            oldest = self._by_age.popleft()
            del self._sorted[bisect.bisect_left(self._sorted, oldest)]
            self._bytes -= len(oldest)


class Router:
    def __init__(self, replicas: int) -> None:
        self.waiting = [0] * replicas  # tokens; the caller adds and removes each share's
        self._recent = [_RecentPrompts() for _ in range(replicas)]

    def share(self, spans: Sequence[Span], among: Collection[int]) -> dict[int, Share]:
        """For each of these replicas that gets work, its share."""
        keys = [span.tokens.tobytes() for span in spans]
        order = sorted(range(len(spans)), key=keys.__getitem__)
        keys = [keys[index] for index in order]
        shared = [0, *(_common(*pair) for pair in pairwise(keys))]  # with the span before
        new = (len(key) // 4 - common for key, common in zip(keys, shared, strict=False))
        totals = [*accumulate(new, initial=0)]
        largest = max(totals[-1] // (_GROUPS_PER_REPLICA * len(among)), LARGE_BATCH)
        shares = {replica: Share() for replica in among}
        for start, stop in _groups(shared, totals, largest) if spans else ():
            size = shared[start] + totals[stop] - totals[start]
            costs = {r: size - self._recent[r].longest_prefix(keys[start]) for r in among}
            best = min(among, key=lambda r: self.waiting[r] + shares[r].tokens + _WEIGHT * costs[r])
            shares[best].indices += order[start:stop]
            shares[best].tokens += costs[best]
            for key in keys[start:stop]:
                self._recent[best].add(key)
        return {replica: share for replica, share in shares.items() if share.indices}


def _groups(shared: list[int], totals: list[int], largest: int) -> Iterator[tuple[int, int]]:
    """Ranges of sorted spans, each with at most `largest` tokens beyond its common prefix."""
    depths, ranges = np.array(shared), [(0, len(shared))]
    while ranges:
        start, stop = ranges.pop()
        forks, size = depths[start + 1 : stop], shared[start] + totals[stop] - totals[start]
        if not forks.size or size - forks.min() <= largest:
            yield start, stop
        else:
            shallowest = np.flatnonzero(forks == forks.min())
            cut = start + 1 + int(shallowest[len(shallowest) // 2])
            ranges += [(cut, stop), (start, cut)]
