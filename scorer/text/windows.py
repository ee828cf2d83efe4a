"""Cuts a long text into windows in which each token is scored once."""

from collections.abc import Iterator
from typing import NamedTuple

from scorer.errors import InputError
from scorer.text.prompts import Framing, Prompt, Source
from scorer.text.vocabulary import Tokenizer, Vocabulary


class Size(NamedTuple):
    window: int
    stride: int


class Document(NamedTuple):
    """A text of any length. Its prompt starts with BOS or EOS, and every later token is scored."""

    prompt: Prompt
    size: Size
    looks_ahead: bool = False  # one more window reads the position after the last token

    @property
    def scored_ids(self) -> list[int]:
        return self.prompt.ids[1:]

    @property
    def n_windows(self) -> int:
        return count(self.prompt.length - 1, *self.size) + self.looks_ahead

    def extents(self, vocabulary: Vocabulary) -> tuple[list[int], list[int]]:
        """Where each scored token starts and ends in the text."""
        offsets, ends = self.prompt.extents(vocabulary)
        unscored = 1 - self.prompt.added  # the text may spell the first token itself
        return offsets[unscored:], ends[unscored:]

    def windows(self) -> Iterator[tuple[list[int], list[int]]]:
        start, *ids = self.prompt.ids
        yield from rolling(ids, start, *self.size)
        if self.looks_ahead:  # any token would do as the continuation, since only its row is read
            yield [start, *ids][-self.size.window :], [start]


def document(tokenizer: Tokenizer, size: Size, source: Source) -> Document:
    text = source if isinstance(source, str) else None
    ids = tokenizer.encode(source) if isinstance(source, str) else list(source)
    start = start_token(tokenizer.vocabulary)
    added = [] if ids[:1] == [start] else [start]
    if len(added) + len(ids) < 2:
        raise InputError("the text is empty; it must hold at least one token", "text")
    return Document(Prompt(added + ids, len(added), text), size)


def longest_window(framing: Framing) -> int:
    """A window counts the tokens fed. BOS comes on top, and the last token is only scored."""
    return framing.max_length - (framing.bos is not None) - 1


def start_token(vocabulary: Vocabulary) -> int:
    if vocabulary.start is None:
        raise InputError("scoring a whole text needs a BOS or an EOS, and this model has neither")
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
