"""Adds up the scores of tokens to those of words, split at whitespace or as the user says.

Most tokenizers put the space at the start of the next word's token. So the tokens of a word do not
say that it ends there: "mat" may go on as "matrix". The beginning-of-word correction moves that
probability to where it belongs. It adds the log-probability that a word starts after this one, and
takes off that a word starts before it. The rule for each token is that of minicons, which follows
Pimentel and Meister (2024) and Oh and Schuler (2024).
"""

import math
import re
import unicodedata
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from scorer.errors import InputError, Unsupported
from scorer.scores import Ids
from scorer.text.vocabulary import Vocabulary

# The names of the scripts that put no spaces between words.
_UNSPACED = re.compile(
    "CJK|IDEOGRAPHIC|HIRAGANA|KATAKANA|HALFWIDTH|FULLWIDTH|BOPOMOFO|THAI|LAO|KHMER|MYANMAR|TIBETAN"
)

Extent = tuple[int, int]  # where something starts and ends in a text


class WordsJoined(InputError):
    """Two texts such as "the" and "door" may be two words or one, and nothing says which."""


class Word(NamedTuple):
    offset: int
    end: int
    tokens: range
    number: int  # its index among the text's words; that of the first, if several became one


def between(before: str, after: str, separator: str | None) -> str:
    """What goes between two texts. A space that is already there is not doubled."""
    if not (before and after):
        return ""
    if separator is not None:
        is_there = before.endswith(separator) or after.startswith(separator)
        return "" if is_there and separator.isspace() else separator
    if _is_spaced_letter(before.rstrip('.,;:!?"”)')[-1:]) and _is_spaced_letter(after[0]):
        joined = before[-20:].split()[-1] + after[:20].split()[0]
        raise WordsJoined(
            f"two words would be joined as {joined!r}; pass --separator ' ' to put a space between "
            "them, or --separator '' to join them (in Python, separator=)",
            "separator",
        )
    return ""


def _is_spaced_letter(character: str) -> bool:
    is_letter = bool(character) and unicodedata.category(character)[0] in "LNM"
    return is_letter and not is_unspaced(character)


def is_unspaced(character: str) -> bool:
    return bool(_UNSPACED.match(unicodedata.name(character, "")))


def joined(segments: Iterable[str], separator: str | None) -> tuple[str, list[Extent]]:
    """The text that the user's own words or regions make, and the place of each in it."""
    parts, extents, length = list[str](), list[Extent](), 0
    for segment in filter(None, segments):
        before = parts[-1] if parts else ""
        if before.endswith(" "):  # as in "The horse | raced"
            segment = segment.removeprefix(" ")
        parts.append(between(before, segment, separator) + segment)
        length += len(parts[-1])
        if word := segment.lstrip():
            extents.append((length - len(word), length - len(word) + len(word.rstrip())))
    return "".join(parts), extents


def starting_tokens(vocabulary: Vocabulary) -> Ids:
    tokens = [token for token, piece in enumerate(vocabulary.pieces) if piece.startswith(b" ")]
    if not tokens:
        reason = "bow_correction needs tokens that start with a space, and this model has none"
        raise Unsupported(reason, "bow_correction")
    return np.array(tokens, np.int32)


def split(
    text: str, offsets: Sequence[int], ends: Sequence[int], segments: Iterable[Extent] | None = None
) -> list[Word]:
    """Whitespace goes with the next word. Words that share a token cannot be parted, and are one.

    `offsets` and `ends` are those of the scored tokens.
    """
    words: list[Word] = []
    if segments is None:
        segments = (found.span() for found in re.compile(r"\S+").finditer(text, offsets[0]))
    for number, (start, end) in enumerate(segments):
        first, stop = bisect_right(ends, start), bisect_left(offsets, end)
        taken = words[-1].tokens.stop if words else 0
        if first >= stop:
            reason = f"the word at character {start} has no tokens"
            raise InputError(f"{reason}: this model's tokenizer drops all of its text", "text")
        if first < taken:
            words[-1] = words[-1]._replace(end=end, tokens=range(words[-1].tokens.start, stop))
        else:
            words.append(Word(start, end, range(taken, stop), number))
    return words


def logprobs(words: Sequence[Word], of_tokens: Sequence[float]) -> list[float]:
    return [math.fsum(of_tokens[word.tokens.start : word.tokens.stop]) for word in words]


def corrections(
    words: Sequence[Word], pieces: Sequence[bytes], log_masses: Sequence[float], follows: bool
) -> list[float]:
    """`log_masses` has the chance of a word's start before each token, and after the last one.

    `follows` says that the text has a context, so that its first word starts as any other does.
    """

    def at(boundary: int) -> float:
        # After a line break a word has no space, so its token is not among those of the mass.
        is_last = boundary == words[-1].tokens.stop
        counts = (follows or boundary > 0) and (is_last or pieces[boundary].startswith(b" "))
        return log_masses[boundary] if counts else 0.0

    return [at(word.tokens.stop) - at(word.tokens.start) for word in words]
