"""What every model is scored on: windows of the reference's tokens, and questions."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from scorer import InputError, Scorer
from scorer.compare import chats, files, turns
from scorer.compare.files import InputFile
from scorer.compare.questions import Question, Task
from scorer.scores import Ids

_TEXT_CONTEXT = 512


class Window(NamedTuple):
    """A sequence that is decoded by itself. Its first token is never scored, and its last is."""

    tokens: Ids
    scored: NDArray[np.bool_]
    file: int = 0  # an index into `Corpus.files`
    unit: int = 0  # the windows of one chat share this number, since they are not independent

    def sketch_counts(self) -> Ids:
        """How many sketches each token gets. This rule is part of the saved format.

        A scored token gets one, except that the second token gets up to 16. It is predicted from
        the attention sink, where a quantised model's KL can be a hundred times its mean, so the
        sampling error of a single sketch there would outweigh that of all the others.
        """
        counts = self.scored.astype(np.int32)
        counts[1] *= min(1 + counts.sum() // 32, 16)
        return counts


@dataclass
class Corpus:
    pieces: list[bytes]  # the reference's vocabulary: the bytes of each id
    spare: list[bool]  # true for special and padding tokens, which converters often rename
    windows: list[Window] = field(default_factory=list)
    files: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    tasks: list[Task] = field(default_factory=list)
    add_bos: bool | None = None  # the reference's setting, which candidates follow for questions

    @property
    def longest(self) -> int:
        return max((len(window.tokens) for window in self.windows), default=0)

    @property
    def questions(self) -> list[Question]:
        return [question for task in self.tasks for question in task.questions]

    def text(self, tokens: Iterable[int]) -> str:
        """A token with no bytes, or one that only a candidate has, is shown by its id."""
        pieces = (b"".join(self.pieces[t : t + 1]) or f"[token {t}]".encode() for t in tokens)
        return b"".join(pieces).decode(errors="backslashreplace")

    def add_file(self, file: InputFile, units: Iterable[list[Window]]) -> None:
        first_unit = self.windows[-1].unit + 1 if self.windows else 0
        added = [
            window._replace(file=len(self.files), unit=unit)
            for unit, windows in enumerate(filter(None, units), first_unit)
            for window in windows
        ]
        if not added:
            raise InputError(
                f"{file.path} holds nothing to score: a text needs two tokens, and a chat needs "
                "an assistant message"
            )
        self.windows += added
        self.files.append(file.name)


def build(
    scorer: Scorer,
    texts: Sequence[InputFile],
    chat_files: Sequence[InputFile],
    context: int | None,
    variables: Mapping[str, Any],
) -> Corpus:
    """Tokenizes the files with the reference, and cuts them into windows of `context` tokens."""
    limit, bos, vocabulary = scorer.max_length, scorer.framing.bos, scorer.vocabulary
    if context and context > limit:
        raise InputError(f"--context {context} is over the reference's limit of {limit} tokens")
    spare = [not piece or n in vocabulary.special for n, piece in enumerate(vocabulary.pieces)]
    corpus = Corpus(vocabulary.pieces, spare)
    for file in texts:
        tokens = scorer.tokenize(files.read_prose(file.path))
        windows = _cut(tokens, [True] * len(tokens), bos, context or min(_TEXT_CONTEXT, limit))
        corpus.add_file(file, ([window] for window in windows))
        if file.path.suffix in (".json", ".jsonl"):
            corpus.notes.append(f"{file.name} is scored as plain text, with its JSON syntax.")
    for file in chat_files:
        _add_chats(corpus, scorer, file, context or limit, variables)
    return corpus


def _add_chats(
    corpus: Corpus, scorer: Scorer, file: InputFile, context: int, variables: Mapping[str, Any]
) -> None:
    transcripts = list(chats.read(file.path))
    if not scorer.chat_template:
        raise InputError(
            "the reference has no chat template, so it is probably a base model: use --text, or "
            "name a Jinja file as in model.gguf:chat_template=FILE"
        )
    units, unanswered, too_long = [], [], 0
    for number, (place, messages, tools) in enumerate(transcripts, 1):
        with files.errors_at(place):
            sequences = turns.sequences(scorer, messages, {"tools": tools, **variables})
        units.append([w for whole in sequences for w in _cut(*whole, scorer.framing.bos, context)])
        unanswered += [] if sequences else [number]
        too_long += any(len(tokens) > context for tokens, _ in sequences)
    corpus.add_file(file, units)
    if unanswered:
        corpus.notes.append(
            f"{file.name}: {len(unanswered)} of {len(units)} chats have no turn of the "
            f"assistant's, and are left out. The first is chat {unanswered[0]}."
        )
    if too_long:
        corpus.notes.append(
            f"{file.name}: {too_long} of {len(units)} chats are longer than {context} tokens, so "
            "their later windows do not see how they began."
        )


def _cut(tokens: list[int], scored: list[bool], bos: int | None, context: int) -> Iterator[Window]:
    """Each window starts with one BOS if the model uses it, and ends at its last scored token."""
    lead = [] if bos is None else [bos]
    step = context - len(lead)
    for start in range(int(tokens[:1] == [bos]), len(tokens), step):
        mask = [False] * len(lead) + scored[start : start + step]
        if kept := np.trim_zeros(mask[1:], "b"):
            ids = (lead + tokens[start : start + step])[: len(kept) + 1]
            yield Window(np.array(ids, np.int32), np.array([False, *kept]))
