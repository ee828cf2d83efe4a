"""Keeps a user's text from spelling a template's markup, such as the token that ends a turn.

Tokenizing without special tokens is not enough: libllama still finds those that are user-defined,
as gpt-oss's `<|end|>` is. So a break goes into each such spelling, and the text on its two sides is
tokenized separately. The break follows the last letter or digit, where tokenizers split anyway.
"""

import re
from collections.abc import Iterable

from scorer.errors import InputError
from scorer.text.prompts import encode_following
from scorer.text.vocabulary import Tokenizer

_BREAK = "\ufdd0"  # Unicode reserves it for a program's internal use
_TAG = re.compile(r"<[^<>\s]*[A-Za-z][^<>\s]*>")
_CLOSER = re.compile(r"(?<=.)(?:[\W_]+|.)\Z", re.DOTALL)


class Markup:
    """The control and end tokens, and any other tag of these templates that is one token."""

    def __init__(self, tokenizer: Tokenizer, templates: Iterable[str | None]) -> None:
        self._tokenizer = tokenizer
        self.vocabulary = vocabulary = tokenizer.vocabulary
        self.tokens = set(vocabulary.control | vocabulary.end_tokens)
        for tag in {tag for template in templates for tag in _TAG.findall(template or "")}:
            self.tokens.update(vocabulary.tokens_by_piece.get(tag.encode(), ()))
        texts = (vocabulary.spelling(token) or "" for token in self.tokens)
        longest_first = sorted((t for t in texts if len(t.strip()) > 1), key=lambda t: (-len(t), t))
        self._spellings = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    def escape(self, text: str) -> str:
        return self._spellings.sub(lambda found: _CLOSER.sub(_BREAK + r"\g<0>", found[0]), text)

    def check(self, prompt: str, harmless: str) -> None:
        """`harmless` is the same template around plain words."""
        if len(self._spellings.findall(prompt)) > len(self._spellings.findall(harmless)):
            raise InputError("together with the template, this text spells a special token")

    def encode(self, text: str, parse_special: bool = True) -> list[int]:
        """As a `Tokenizer`, for a prompt that holds escaped text."""
        first, *others = text.split(_BREAK)
        ids = list(self._tokenizer.encode(first, parse_special))
        for part in others:
            ids += encode_following(self._tokenizer, part, parse_special)
        return ids
