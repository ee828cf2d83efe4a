"""Keeps a user's text from spelling a template's markup, such as the token that ends a turn.

Tokenizing without special tokens is not enough: libllama still finds those that are user-defined,
as gpt-oss's `<|end|>` is. So a break goes into each such spelling, and the text on its two sides is
tokenized separately. The break follows the last letter or digit, where tokenizers split anyway.
"""

import re
from collections.abc import Iterable
from functools import cached_property
from itertools import islice

from scorer.errors import InputError
from scorer.text.prompts import encode_following
from scorer.text.vocabulary import Tokenizer, Vocabulary

# Unicode reserves these for a program's internal use. A text that holds one gets it back.
_BREAK, _QUOTE = "\ufdd0", "\ufdd1"
_QUOTED_BREAK, _QUOTED_QUOTE = _QUOTE + "\ufdd2", _QUOTE + "\ufdd3"
_TAG = re.compile(r"<[^<>\s]*[A-Za-z][^<>\s]*>")
_CLOSER = re.compile(r"(?<=.)(?:[\W_]+|.)\Z", re.DOTALL)
_SEPARATORS_TRIED = 8
_CANNOT_KEEP = "this text spells a special token, and this model's tokenizer cannot keep it as text"


class Markup:
    """The control and end tokens, and any other tag of these templates that is one token."""

    def __init__(self, vocabulary: Vocabulary, templates: Iterable[str | None]) -> None:
        self.tokens = set(vocabulary.control | vocabulary.end_tokens)
        for tag in {tag for template in templates for tag in _TAG.findall(template or "")}:
            self.tokens.update(vocabulary.tokens_by_piece.get(tag.encode(), ()))
        texts = (vocabulary.spelling(token) or "" for token in self.tokens)
        longest_first = sorted((t for t in texts if len(t.strip()) > 1), key=lambda t: (-len(t), t))
        self._spellings = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self._broken = {text: _CLOSER.sub(_BREAK + r"\g<0>", text) for text in longest_first}
        edges = {text[end] for text in longest_first for end in (0, -1)}
        self._edges = {ord(edge): " " for edge in edges if not edge.isalnum()}

    def escape(self, text: str) -> str:
        text = text.replace(_QUOTE, _QUOTED_QUOTE).replace(_BREAK, _QUOTED_BREAK)
        return self._spellings.sub(lambda found: self._broken[found[0]], text)

    def harmless(self, text: str) -> str:
        """The text without the signs that begin or end a spelling."""
        return text.translate(self._edges)

    def check(self, prompt: str, harmless: str) -> None:
        """`harmless` is the same template around harmless text."""
        if len(self._spellings.findall(prompt)) > len(self._spellings.findall(harmless)):
            raise InputError("together with the template, this text spells a special token")
        if ascii(_BREAK)[1:-1] in prompt and ascii(_BREAK)[1:-1] not in harmless:
            raise InputError("a special token is spelled inside a list or object; print its items")


class EscapedTokenizer:
    """A `Tokenizer` for prompts that hold escaped text.

    A call for each piece between two breaks would let a short request make thousands of calls. But
    tokenizers split at special tokens, so one stands in each break, and its id is then taken out.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.vocabulary, self._tokenizer = tokenizer.vocabulary, tokenizer

    def encode(self, text: str, parse_special: bool = True) -> list[int]:
        pieces = [
            piece.replace(_QUOTED_BREAK, _BREAK).replace(_QUOTED_QUOTE, _QUOTE)
            for piece in text.split(_BREAK)
        ]
        if len(pieces) == 1:
            return self._tokenizer.encode(pieces[0], parse_special)
        separator, lead = self._separator
        # The template may spell that token too.
        are_breaks = [
            is_break
            for piece in pieces
            for is_break in [*[False] * piece.count(separator.rstrip("\n")), True]
        ]
        joined = self._tokenizer.encode(separator.join(pieces))
        starts = [at for at, token in enumerate(joined) if token == lead[0]]
        if len(starts) != len(are_breaks) - 1:
            raise InputError(_CANNOT_KEEP)
        ids, kept = list[int](), 0
        for start in (at for at, is_break in zip(starts, are_breaks, strict=False) if is_break):
            ids += joined[kept:start]
            kept = start + len(lead)
        return ids + joined[kept:]

    @cached_property
    def _separator(self) -> tuple[str, list[int]]:
        """A special token that leaves the text around it alone, as text and as ids."""
        vocabulary, encode = self.vocabulary, self._tokenizer.encode
        apart = encode("a "), encode_following(self._tokenizer, "|> a", True)
        for token in islice(sorted(vocabulary.special), _SEPARATORS_TRIED):
            # SentencePiece adds a space after a special token, and a line break absorbs that.
            text = (vocabulary.spelling(token) or "") + "\n" * vocabulary.adds_space
            lead = encode(text)
            if lead[:1] == [token] and encode(f"a {text}|> a") == [*apart[0], *lead, *apart[1]]:
                return text, lead
        raise InputError(_CANNOT_KEEP)
