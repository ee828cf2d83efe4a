"""Cuts a long text into windows in which each token is scored once."""

from collections.abc import Iterator

from scorer.errors import InputError
from scorer.text.prompts import Framing
from scorer.text.vocabulary import Vocabulary


def longest_window(framing: Framing) -> int:
    """A window counts the tokens fed. BOS comes on top, and the last token is only scored."""
    return framing.max_length - (framing.bos is not None) - 1


def start_token(vocabulary: Vocabulary) -> int:
    if vocabulary.start is None:
        raise InputError("rolling perplexity needs a BOS or an EOS, and this model has neither")
    return vocabulary.start


def count(length: int, window: int, stride: int) -> int:
    return bool(length) + len(range(window, length, stride))


def rolling(
    ids: list[int], start: int, window: int, stride: int
) -> Iterator[tuple[list[int], list[int]]]:
    """Contexts and continuations. With a stride of a whole window, these are lm-eval's.

    The first window follows `start` and is scored whole. Each later one scores `stride` more
    tokens, or the rest, and has as many before them as the window holds.
    """
    if ids:
        yield [start], ids[:window]
    for first in range(window, len(ids), stride):
        stop = min(first + stride, len(ids))
        yield ids[stop - window - 1 : first], ids[first:stop]
