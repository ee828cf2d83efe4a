"""Reuses the tokens of the previous text when the next one starts the same, as choices do.

We pick a space between two words, well before the texts differ, and tokenize both texts from
there. The earlier tokens are reused only if both results start with the same tokens, and the old
result matches the end of the old text's tokens. Otherwise the whole text is tokenized.
"""

import re
from bisect import bisect_left

from scorer.text.vocabulary import Tokenizer

_SHORTEST = 512  # characters of a text that is worth remembering
_SEARCHED = 64  # characters in which a space is looked for
_AGREEING = 6  # tokens
_UNSETTLED = 2  # tokens at the start, where SentencePiece adds a space
_BETWEEN_WORDS = re.compile(r"(?<=\S) (?=\S)")


class ResumingTokenizer:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.vocabulary = tokenizer.vocabulary
        self._tokenizer = tokenizer
        self._last: dict[bool, tuple[str, tuple[int, ...]]] = {}

    def encode(self, text: str, parse_special: bool = True) -> list[int]:
        if len(text) < _SHORTEST:
            return self._tokenizer.encode(text, parse_special)
        ids = self._resumed(text, parse_special) or self._tokenizer.encode(text, parse_special)
        self._last[parse_special] = text, tuple(ids)
        return ids

    def _resumed(self, text: str, parse_special: bool) -> list[int] | None:
        known, ids = self._last.get(parse_special, ("", ()))
        sizes = range(1, len(known) + 1)
        shared = bisect_left(sizes, True, key=lambda size: not text.startswith(known[:size]))
        latest = max(shared - max(self.vocabulary.longest_piece, _SEARCHED), 0)
        space = _BETWEEN_WORDS.search(text, max(latest - _SEARCHED, 0), latest)
        if space is None or len(known) > 1.5 * space.start():
            return None
        old, new = (
            self._tokenizer.encode(whole[space.start() :], parse_special) for whole in (known, text)
        )
        replaced = tuple(old[_UNSETTLED:])
        agree = len(old) > _AGREEING and old[:_AGREEING] == new[:_AGREEING]
        if not agree or ids[-len(replaced) :] != replaced:
            return None
        return [*ids[: -len(replaced)], *new[_UNSETTLED:]]
