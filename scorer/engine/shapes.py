"""The shapes of batch in which scores repeat to the bit, and the choice of one for each span.

On a CPU, the number of tokens in a batch selects the kernels, and each kernel rounds differently.
Padding keeps the matrix kernels the same. Flash attention has a small kernel for under 64 tokens,
and a faster one that works in tiles of 64 tokens by 64 cells. A span must always get the same one,
so the choice depends only on the span and on `Work.bulk`, and the two results are cached apart.
"""

from typing import NamedTuple

from scorer.work import Span

PAGE = 64  # as many cells as one tile
SMALL_BATCH = 56
LARGE_BATCH = 256

# A tiled batch costs at least 64 tokens, which its faster attention repays only from this length.
_LONG_IN_BULK = 4 * PAGE
# An echo request often adds only two tokens to the last one, up to lm-eval's default length.
_LONG_ON_ANY_ROUTE = 2000


class Shape(NamedTuple):
    size: int  # the most tokens in a batch
    multiple: int = 1  # the numbers of tokens and of rows are padded to a multiple of this
    tiled: bool = False  # the batch is padded to at least 64 tokens, to get the tiled kernel
    paged: bool = False  # a tiled batch may hold several sequences, as `pages.py` lays them out

    @property
    def capacity(self) -> int:
        """How many real tokens fit. A tiled batch always has one token of padding."""
        return self.size - self.tiled


class Shapes(NamedTuple):
    usual: Shape
    large: Shape | None = None
    repeatable: bool = False

    def of(self, span: Span, bulk: bool) -> Shape:
        if self.large is None:
            return self.usual
        # The two lengths are tested separately. If their sum decided, the short continuations of
        # one context could get different shapes, and the context would be decoded in both.
        context, scored = span.first, len(span.tokens) - span.first
        long_scored = _LONG_IN_BULK if bulk else _LONG_ON_ANY_ROUTE
        long_context = long_scored if self.large.paged else _LONG_ON_ANY_ROUTE
        return self.large if context >= long_context or scored >= long_scored else self.usual
