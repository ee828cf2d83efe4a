"""The shapes of batch that the engine decodes in, and which one a span gets.

CPU flash attention has a small kernel under 64 queries, and a faster one that works in tiles of 64
queries by 64 cells. Each gives the same bits in any batch, if batches are padded so that the matrix
kernels stay the same, and if a token's cells always come in the same order. The tiled kernel also
needs them in the same tiles: a cell's place in the batch's list must be its position, modulo 64.

The two kernels round differently, so the choice follows from the span and its route alone, and
their results are cached apart.
"""

from typing import NamedTuple

from scorer.work import Span

PAGE = 64
SMALL_BATCH = 56
LARGE_BATCH = 256

# Under four tiles, attention is too small a part of the work to pay for a floor of 64 tokens.
_LONG_IN_BULK = 4 * PAGE
# An echo is often the last one with two more tokens, up to lm-eval's default length.
_LONG_ON_ANY_ROUTE = 2000


class Shape(NamedTuple):
    size: int  # the most tokens in a batch
    multiple: int = 1  # what its tokens, and its rows, are padded to
    tiled: bool = False  # it holds at least a page of tokens, and one sequence unless it is paged
    paged: bool = False  # each sequence's cells fill whole pages


class Shapes(NamedTuple):
    usual: Shape
    large: Shape | None = None
    repeatable: bool = False

    def of(self, span: Span, bulk: bool) -> Shape:
        if self.large is None:
            return self.usual
        # Not the two together, so that all continuations of a context get the same shape.
        context, scored = span.first, len(span.tokens) - span.first
        long_scored = _LONG_IN_BULK if bulk else _LONG_ON_ANY_ROUTE
        long_context = long_scored if self.large.paged else _LONG_ON_ANY_ROUTE
        return self.large if context >= long_context or scored >= long_scored else self.usual
