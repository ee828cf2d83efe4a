"""Adds up the scores of tokens to those of words, which are split at whitespace.

Most tokenizers put the space at the start of the next word's token. So the tokens of a word do not
say that it ends there: "mat" may go on as "matrix". The beginning-of-word correction moves that
probability to where it belongs. It adds the log-probability that a word starts after this one, and
takes off that a word starts before it. The rule for each token is that of minicons, which follows
Pimentel and Meister (2024) and Oh and Schuler (2024).
"""

import math
import re
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from scorer.errors import InputError, Unsupported
from scorer.scores import Ids
from scorer.text.vocabulary import Vocabulary


class Word(NamedTuple):
    offset: int
    end: int
    tokens: range


def starting_tokens(vocabulary: Vocabulary) -> Ids:
    tokens = [token for token, piece in enumerate(vocabulary.pieces) if piece.startswith(b" ")]
    if not tokens:
        reason = "bow_correction needs tokens that start with a space, and this model has none"
        raise Unsupported(reason, "bow_correction")
    return np.array(tokens, np.int32)


def split(text: str, offsets: Sequence[int], ends: Sequence[int]) -> list[Word]:
    """Whitespace goes with the next word. Words that share a token cannot be parted, and are one.

    `offsets` and `ends` are those of the scored tokens.
    """
    words: list[Word] = []
    for found in re.compile(r"\S+").finditer(text, offsets[0]):
        first, stop = bisect_right(ends, found.start()), bisect_left(offsets, found.end())
        taken = words[-1].tokens.stop if words else 0
        if first >= stop:
            reason = f"the word at character {found.start()} has no tokens"
            raise InputError(f"{reason}: this model's tokenizer drops all of its text", "text")
        if first < taken:
            words[-1] = Word(words[-1].offset, found.end(), range(words[-1].tokens.start, stop))
        else:
            words.append(Word(found.start(), found.end(), range(taken, stop)))
    return words


def logprobs(words: Sequence[Word], of_tokens: Sequence[float]) -> list[float]:
    return [math.fsum(of_tokens[word.tokens.start : word.tokens.stop]) for word in words]


def corrections(
    words: Sequence[Word], pieces: Sequence[bytes], log_masses: Sequence[float]
) -> list[float]:
    """`log_masses` has the chance of a word's start before each token, and after the last one."""

    def at(boundary: int) -> float:
        # After a line break a word has no space, so its token is not among those of the mass.
        is_last = boundary == words[-1].tokens.stop
        counts = boundary > 0 and (is_last or pieces[boundary].startswith(b" "))
        return log_masses[boundary] if counts else 0.0

    return [at(word.tokens.stop) - at(word.tokens.start) for word in words]
