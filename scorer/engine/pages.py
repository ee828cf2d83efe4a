"""Lays several sequences of a tiled batch out in whole pages.

libllama attends over a list of the cells of the batch's sequences, in cell order. Each sequence's part
of that list must start on a tile. So a sequence shares only full pages and has a copy of its last one;
blank cells hold the place of its new tokens; and more blanks fill the rest of their last page. The
filler belongs to the batch's padding, which puts it on the list and hides it from all else.

The placeholders are freed just before the decode, whose tokens then land in them, in order. Those
are the only holes that the decoder ever has.
"""

from scorer.engine.decoder import Decoder, Feed, State
from scorer.engine.shapes import PAGE

SEQUENCES = 3


class Pages:
    def __init__(self, decoder: Decoder, scratch: int) -> None:
        self._decoder = decoder
        self._scratch = scratch
        self.filler, self._placeholders, self._old_filler = (scratch + n for n in (1, 2, 3))
        self._padding_start = 0
        self._blank: State | None = None

    def hold(self, position: int, tokens: int) -> int:
        """Keeps cells for tokens from this position on. Returns how many fill their last page."""
        filler = -(position + tokens) % PAGE
        for start in range(0, tokens + filler, PAGE):
            held, stop = (min(max(n - start, 0), PAGE) for n in (tokens, tokens + filler))
            self._decoder.restore(self._scratch, self._blank_page())
            self._decoder.copy(self._scratch, self._placeholders, 0, held)
            self._decoder.copy(self._scratch, self.filler, held, stop)
            self._decoder.remove(self._scratch)
        return filler

    def release(self) -> int:
        """Frees the placeholders, and returns the position at which the padding starts."""
        self._decoder.remove(self._placeholders)
        self._decoder.copy(self.filler, self._scratch, 0, PAGE)
        self._padding_start = self._decoder.positions(self.filler).stop
        return self._padding_start

    def finish(self) -> None:
        """The filler stays, in a sequence that no batch names, so that it leaves no hole."""
        self._decoder.copy(self.filler, self._old_filler, 0, self._padding_start)
        self._decoder.remove(self.filler)

    def _blank_page(self) -> State:
        """Any KV will do, if it is finite."""
        if self._blank is None:
            self._decoder.decode([Feed(0, n, [self._scratch], False) for n in range(PAGE)])
            self._blank = self._decoder.save(self._scratch)
            self._decoder.remove(self._scratch)
        return self._blank
