"""What every model is scored on: windows of the reference's tokens, and questions."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import NonNegativeInt

from scorer.compare.inputs.questions import Strict, Task
from scorer.scores import Ids


class Window(NamedTuple):
    """A sequence that is decoded by itself. Its first token is never scored, and its last is."""

    tokens: Ids
    scored: NDArray[np.bool_]
    file: int = 0  # an index into `Corpus.files`
    unit: int = 0  # the windows of one chat share this number, since they are not independent

    @property
    def counted(self) -> NDArray[np.bool_]:
        """Which of the scored tokens count for KL: all but the window's first prediction.

        That is made from the attention sink alone, where a quantised model's KL can be a hundred
        times its mean. It would make the mean depend on how the text was cut.
        """
        return np.flatnonzero(self.scored) > 1

    def sketch_counts(self) -> Ids:
        """One for each scored token, and up to 16 for the second, as the saved format has it."""
        counts = self.scored.astype(np.int32)
        counts[1] *= min(1 + counts.sum() // 32, 16)
        return counts


class SourceText(Strict):
    place: str | None  # None for the built-in sample
    text: str
    length: NonNegativeInt  # in the reference's tokens


class SourceChat(Strict):
    place: str | None
    messages: list[dict[str, Any]]
    variables: dict[str, Any]


class Sources(Strict):
    """What the windows were made from and how, so that a candidate's own way can be compared."""

    max_length: int
    bos: NonNegativeInt | None  # that the reference puts before a text
    bos_is_set: bool  # by the user, for every model
    asks_for_eos: bool
    template: str | None  # None too if the user has replaced it
    special_tokens: dict[str, str | None]
    texts: list[SourceText]
    chats: list[SourceChat]


@dataclass
class Corpus:
    pieces: list[bytes]  # the reference's vocabulary: the bytes of each id
    spare: list[bool]  # true for special and padding tokens, which converters often rename
    windows: list[Window] = field(default_factory=list)
    files: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    tasks: list[Task] = field(default_factory=list)
    add_bos: bool | None = None  # whether the reference does, which candidates follow for questions
    sources: Sources | None = None  # version 1 of the saved format has none
    source_tokens: list[Ids] = field(default_factory=list)  # for each of `Sources.texts`

    @property
    def longest(self) -> int:
        return max((len(window.tokens) for window in self.windows), default=0)

    def windows_alone(self) -> "Corpus":
        """Only what the reference's sketches depend on."""
        sources = self.sources and self.sources.model_copy(update={"texts": [], "chats": []})
        return replace(self, notes=[], tasks=[], sources=sources, source_tokens=[])

    def text(self, tokens: Iterable[int]) -> str:
        """A token with no bytes, or one that only a candidate has, is shown by its id."""
        return self.spelling(tokens).decode(errors="backslashreplace")

    def spelling(self, tokens: Iterable[int]) -> bytes:
        pieces = (b"".join(self.pieces[t : t + 1]) or f"[token {t}]".encode() for t in tokens)
        return b"".join(pieces)


def cut(tokens: Ids, scored: NDArray[np.bool_], bos: int | None, context: int) -> Iterator[Window]:
    """Each window starts with one BOS if the model uses it, and ends at its last scored token."""
    lead = np.array([] if bos is None else [bos], np.int32)
    step = context - len(lead)
    for start in range(int(tokens[:1].tolist() == [bos]), len(tokens), step):
        mask = np.concatenate([np.zeros(len(lead), bool), scored[start : start + step]])
        mask[0] = False
        if mask.any():
            stop = np.flatnonzero(mask)[-1] + 1
            yield Window(np.concatenate([lead, tokens[start : start + step]])[:stop], mask[:stop])
