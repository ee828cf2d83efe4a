"""Aligns the sequences of a tiled batch to pages of 64 cells, so that their scores repeat.

libllama attends over one list: the cells of all sequences in the batch, in cache order. The tiled
kernel repeats its bits only if each cell's index in that list equals its position, modulo 64. So
sequences share only full pages. Here B forks from A after six tokens, drawn with pages of four:

    | 0 1 2 3 | 4 5 a . | 4 5 b b |      digits: the prefix; a, b: the batch's new tokens
      shared    A's own   B's copy       dot: a filler cell, which starts B's page on a tile

Filler cells belong to the sequence of the batch's padding. That puts them on the list, and masks
them for every real token. A's new token must lie before B's copy, but is decoded after the copy is
made. So a placeholder keeps its cell, and is freed just before the decode, which fills the hole.
"""

from scorer.engine.decoder import BatchToken, Decoder, State
from scorer.engine.shapes import PAGE


class Pages:
    SEQUENCES = 3  # it uses this many sequence ids above the scratch sequence

    def __init__(self, decoder: Decoder, scratch: int) -> None:
        self._decoder = decoder
        self._scratch = scratch
        self.filler, self._placeholders, self._old_filler = (scratch + n for n in (1, 2, 3))
        self._padding_start = 0
        self._blank: State | None = None

    def reserve(self, position: int, tokens: int) -> int:
        """Adds placeholders for new tokens, and fills the page. Returns the filler's size."""
        filler = -(position + tokens) % PAGE
        for start in range(0, tokens + filler, PAGE):
            held, stop = (min(max(n - start, 0), PAGE) for n in (tokens, tokens + filler))
            self._decoder.restore(self._scratch, self._blank_page())
            self._decoder.copy(self._scratch, self._placeholders, 0, held)
            self._decoder.copy(self._scratch, self.filler, held, stop)
            self._decoder.remove(self._scratch)
        return filler

    def before_decode(self) -> int:
        """Frees the placeholders, and returns the position at which the padding must start."""
        self._decoder.remove(self._placeholders)
        # The padding is in both of these sequences, and libllama requires them to end alike.
        self._decoder.copy(self.filler, self._scratch, 0, PAGE)
        self._padding_start = self._decoder.positions(self.filler).stop
        return self._padding_start

    def after_decode(self) -> None:
        """Parks the filler in a sequence that no batch uses, since freeing it would leave holes."""
        self._decoder.copy(self.filler, self._old_filler, 0, self._padding_start)

    def _blank_page(self) -> State:
        """Returns a page of KV whose values are never read, but must be finite."""
        if self._blank is None:
            self._decoder.decode([BatchToken(0, n, [self._scratch], False) for n in range(PAGE)])
            self._decoder.rows()
            self._blank = self._decoder.save(self._scratch)
            self._decoder.remove(self._scratch)
        return self._blank
