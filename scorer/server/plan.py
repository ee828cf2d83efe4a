"""Cuts spans into pieces, in an order in which a slot's prompt cache serves each next piece."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from scorer.scores import shared_length
from scorer.server.forcing import LONGEST_RUN
from scorer.work import Span

_SHORTEST_STEM = 16  # fewer tokens are decoded again sooner than a request is answered


class Piece(NamedTuple):
    """Positions of a span. The position after its last token is for sampling."""

    span: int
    start: int
    stop: int


class Copy(NamedTuple):
    """A span shares its scores before `stop` with the span `source`."""

    span: int
    source: int
    stop: int


class Itinerary:
    """Sorted spans are a depth-first walk of their prefix tree, so each prefix is decoded once."""

    def __init__(self, spans: Sequence[Span]) -> None:
        self.pieces: list[Piece] = []
        self.copies: list[Copy] = []
        reused, previous, cached = [], None, np.zeros(0, np.int32)
        self._shared = [0] * len(spans)  # how much of each span the next one shares
        for index in sorted(range(len(spans)), key=lambda n: spans[n].tokens.tobytes()):
            span = spans[index]
            start, stop = span.first, len(span.tokens) + bool(span.draws)
            if previous is not None:
                shared = shared_length(spans[previous].tokens, span.tokens)
                self._shared[previous] = shared
                if spans[previous].first <= start < shared and span.named is None:
                    self.copies.append(Copy(index, previous, start := shared))
            for first in range(start, stop, LONGEST_RUN):
                self.pieces.append(Piece(index, first, min(first + LONGEST_RUN, stop)))
                reused.append(shared_length(cached, span.tokens[:first]))
                cached = span.tokens
            previous = index
        # For each piece: the tokens of its prompt that the piece before leaves in the slot, the
        # decode steps of all earlier pieces, and the KV cells that it needs.
        self.reused = np.array(reused)
        self._steps = np.cumsum([0, *(piece.stop - piece.start for piece in self.pieces)])
        self._sizes = np.array([piece.stop for piece in self.pieces])

    def forks(self, index: int) -> list[int]:
        """Where later pieces branch off the part of this one's prompt that is still to decode."""
        done, start = int(self.reused[index]), self.pieces[index].start
        if start - done < _SHORTEST_STEM:
            return []
        found = [done]
        # A later piece returns to this prompt only as far as all pieces in between share it.
        for fork in np.unique(np.minimum.accumulate(self.reused[index + 1 :])).tolist():
            if found[-1] + _SHORTEST_STEM <= fork < start:
                found.append(fork)
        return found[1:]

    def size(self, part: range) -> int:
        return int(self._sizes[part.start : part.stop].max())

    def steps(self, part: range) -> int:
        return int(self._steps[part.stop] - self._steps[part.start])

    def second_half(self, part: range, step_cost: float) -> range | None:
        """About half of the work, starting where little of a prompt would be decoded twice."""
        cuts = slice(part.start + 1, part.stop)
        middle = (self._steps[part.start] + self._steps[part.stop]) / 2
        costs = np.abs(self._steps[cuts] - middle) * step_cost / 2 + self.reused[cuts]
        first = self.pieces[part.start]
        if first.stop < self._shared[first.span]:
            # A shared prefix is scored to its end before a second slot copies it. Otherwise
            # llama-server would give the copy's slot to the next piece, and cut the copy short.
            costs[self.reused[cuts] >= first.stop] = np.inf
        best = int(np.argmin(costs))
        return range(cuts.start + best, part.stop) if costs[best] < np.inf else None
