"""The tokens that every model is scored on, cut into windows."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from scorer.compare import chats, files, turns
from scorer.compare.divergence import Records
from scorer.compare.files import InputFile
from scorer.compare.turns import Passage
from scorer.errors import InputError
from scorer.library.bulk import BulkScorer
from scorer.scores import Ids
from scorer.text import templates

TEXT_CONTEXT = 512
# Windows of one `unit` are not independent: they are parts of one chat.
WINDOW = np.dtype([("length", "<i4"), ("file", "<i4"), ("unit", "<i4")])

_TOKENS_PER_BATCH = 512
_CHATS_PER_CALL = 64
_ROWS_PER_COPY, _MOST_COPIES = 32, 16  # part of the saved format


class Window(NamedTuple):
    tokens: Ids
    scored: NDArray[np.bool_]

    @property
    def rows(self) -> int:
        return int(self.scored.sum())

    @property
    def first(self) -> int:
        return int(self.scored.argmax())

    @property
    def copies(self) -> Ids:
        """The number of sketches for each token.

        The first position is the attention sink, where a quantised model's KL can be a hundred
        times its mean. The error of one sketch there would outweigh that of all the others.
        """
        copies = self.scored.astype(np.int32)
        copies[1] *= 1 + min(self.rows // _ROWS_PER_COPY, _MOST_COPIES - 1)
        return copies

    @property
    def bounds(self) -> Ids:
        """Where the sketches of each token from `first` on start, and where the last ones end."""
        return np.cumsum(self.copies[self.first - 1 :], dtype=np.int32)


@dataclass(frozen=True)
class Corpus:
    """All windows, end to end. A row is a scored token, and rows are numbered in order."""

    tokens: Ids
    scored: NDArray[np.bool_]
    windows: Records
    files: list[str]
    notes: list[str]

    @cached_property
    def starts(self) -> NDArray[np.int64]:
        lengths = self.windows["length"].astype(np.int64)
        return np.asarray(np.cumsum(lengths) - lengths)

    @cached_property
    def distinct_tokens(self) -> set[int]:
        return set(np.unique(self.tokens).tolist())

    @cached_property
    def copies(self) -> Ids:
        """The number of sketches for each row."""
        parts = (w.copies[w.scored] for batch in self.batches() for w in batch)
        return np.concatenate([np.empty(0, np.int32), *parts])

    @property
    def rows(self) -> int:
        return int(self.scored.sum())

    @property
    def sketches(self) -> int:
        return int(self.copies.sum())

    @property
    def longest(self) -> int:
        return int(self.windows["length"].max(initial=0))

    def of_rows(self, column: str) -> Ids:
        """A field of its window, for each row."""
        return np.repeat(self.windows[column], self.windows["length"])[self.scored]

    def batches(self) -> list[list[Window]]:
        """The same for every model, since on some devices a batch's shape moves the scores."""
        batches: list[list[Window]] = []
        size = _TOKENS_PER_BATCH
        for start, length in zip(self.starts, self.windows["length"], strict=True):
            if size >= _TOKENS_PER_BATCH:
                batches.append([])
                size = 0
            part = slice(start, start + length)
            batches[-1].append(Window(self.tokens[part], self.scored[part]))
            size += length
        return batches


def build(
    scorer: BulkScorer,
    texts: Sequence[InputFile],
    chat_files: Sequence[InputFile],
    context: int | None,
    variables: Mapping[str, Any],
) -> Corpus:
    limit = scorer.max_length
    if context and context > limit:
        raise InputError(f"--context {context} is over the reference's limit of {limit} tokens")
    builder = _Builder(scorer.framing.bos)
    for file in texts:
        tokens = scorer.tokenize(files.read_prose(file.path))
        builder.add_text(tokens, context or min(TEXT_CONTEXT, limit))
        builder.end_file(file)
        if file.path.suffix in (".json", ".jsonl"):
            builder.notes.append(f"{file.name} is scored as plain text, with its JSON syntax.")
    for file in chat_files:
        builder.add_chats(file.name, list(_chats(scorer, file, variables)), context or limit)
        builder.end_file(file)
    return builder.finish()


def _chats(
    scorer: BulkScorer, file: InputFile, variables: Mapping[str, Any]
) -> Iterator[list[Window]]:
    conversations = list(chats.read(file.path))
    if not scorer.chat_template:
        raise InputError(
            "the reference has no chat template, so it is probably a base model: use --text, or "
            "name a Jinja file as in model.gguf:chat_template=FILE"
        )
    format = turns.Format(templates.require(scorer.chat_template), variables, scorer.framing.bos)
    for start in range(0, len(conversations), _CHATS_PER_CALL):
        some = conversations[start : start + _CHATS_PER_CALL]
        for passages in scorer.apply(turns.passages, format, some):
            yield list(map(_uncut, passages))


def _uncut(passage: Passage) -> Window:
    return Window(np.array(passage.tokens, np.int32), np.array(passage.scored, bool))


@dataclass
class _Builder:
    bos: int | None
    notes: list[str] = field(default_factory=list)
    files: list[str] = field(default_factory=list)
    windows: list[Window] = field(default_factory=list)
    records: list[tuple[int, int, int]] = field(default_factory=list)

    def add_text(self, tokens: list[int], context: int) -> None:
        for window in self._cut(_uncut(Passage(tokens, [True] * len(tokens))), context):
            self._add_unit([window])

    def add_chats(self, name: str, conversations: list[list[Window]], context: int) -> None:
        for passages in conversations:
            self._add_unit([part for whole in passages for part in self._cut(whole, context)])
        total = len(conversations)
        if silent := [n for n, passages in enumerate(conversations, 1) if not passages]:
            self.notes.append(
                f"{name}: {len(silent)} of {total} chats have no turn of the assistant's, and are "
                f"left out. The first is chat {silent[0]}."
            )
        if cut := sum(any(len(p.tokens) > context for p in some) for some in conversations):
            self.notes.append(
                f"{name}: {cut} of {total} chats are longer than {context} tokens, so their later "
                "windows do not see how they began."
            )

    def end_file(self, file: InputFile) -> None:
        if not self.records or self.records[-1][1] != len(self.files):
            raise InputError(
                f"{file.path} holds nothing to score: a text needs two tokens, and a chat needs "
                "a turn of the assistant's"
            )
        self.files.append(file.name)

    def finish(self) -> Corpus:
        tokens = np.concatenate([np.empty(0, np.int32), *(w.tokens for w in self.windows)])
        scored = np.concatenate([np.empty(0, bool), *(w.scored for w in self.windows)])
        return Corpus(tokens, scored, np.array(self.records, WINDOW), self.files, self.notes)

    def _add_unit(self, windows: list[Window]) -> None:
        unit = self.records[-1][2] + 1 if self.records else 0
        self.windows += windows
        self.records += [(len(window.tokens), len(self.files), unit) for window in windows]

    def _cut(self, whole: Window, context: int) -> Iterator[Window]:
        lead = np.array([] if self.bos is None else [self.bos], np.int32)
        skipped = len(lead) if whole.tokens[:1].tolist() == lead.tolist() else 0
        step = context - len(lead)
        for start in range(skipped, len(whole.tokens), step):
            tokens = np.concatenate([lead, whole.tokens[start : start + step]])
            scored = np.concatenate([np.zeros(len(lead), bool), whole.scored[start : start + step]])
            scored[0] = False
            if scored.any():
                stop = np.flatnonzero(scored)[-1] + 1
                yield Window(tokens[:stop], scored[:stop])
