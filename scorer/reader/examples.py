"""Streams one file's documents or chats, for a command that keeps no columns, as compare does.

Such a file may be a pipe, so each row's shape is found as the row comes.
"""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from scorer.errors import InputError
from scorer.reader import containers, shapes
from scorer.reader.chats import Conversation
from scorer.reader.fields import Fields
from scorer.reader.remarks import Remarks
from scorer.reader.shapes import Example, Kind, Meaning, Passage, RowShape

_CHATS = (shapes.PREFERENCE, shapes.COMPLETION, shapes.MESSAGES)
_DOCUMENTS = (shapes.TEXT, shapes.CONTINUATION, shapes.COMPLETION)
_EMPTY = "are empty, and are left out"
_NOTHING_SAID = Meaning()


def documents(
    remarks: Remarks, meaning: Meaning = _NOTHING_SAID, most: int | None = None
) -> Iterator[tuple[str, str]]:
    """The place and text of each. A context is joined with its text. `most` limits characters."""
    for place, example in _read(remarks, replace(meaning, no_template=True), _DOCUMENTS, most):
        assert isinstance(example, Passage)
        if (text := (example.context or "") + example.text).strip():
            yield place, text[:most]
        else:
            remarks.count(_EMPTY, place)


def chats(remarks: Remarks) -> Iterator[tuple[str, Conversation]]:
    for place, example in _read(remarks, _NOTHING_SAID, _CHATS, 2**10):
        assert isinstance(example, Conversation)
        for note in example.notes:
            remarks.count(note, place)
        yield place, example


def _read(
    remarks: Remarks, meaning: Meaning, kinds: Sequence[Kind], most: int | None
) -> Iterator[tuple[str, Example]]:
    """Of a pair of answers, only the chosen one is taken."""

    @functools.lru_cache
    def shape_of(names: tuple[str, ...]) -> RowShape | None:
        # Trainers join a prompt and its completion as text. Under other names they are a chat.
        return shapes.find(names, meaning, kinds, takes_other_names=kinds is _CHATS)

    with containers.opened(remarks.file) as container:
        for row in remarks.readable(container.rows(most)):
            if container.is_plain and kinds is _DOCUMENTS:
                yield "", Passage(None, row.columns["text"])
                continue
            with remarks.checking(row.place or "line 1"):
                # Arrow gives every row every column, so first those are tried that have a value.
                filled = tuple(name for name, value in row.columns.items() if value is not None)
                tried = [filled] * (not meaning.fields) + [tuple(row.columns)]
                if not (shape := next(filter(None, map(shape_of, tried)), None)):
                    raise _misfit(list(row.columns), kinds)
                fields = Fields(row.columns)
                try:
                    example = shape.examples(fields)[0]
                except shapes.Empty:
                    remarks.count(_EMPTY, row.place)
                    continue
                remarks.note_unread([*shape.scored[1:], *fields.unread()])
                yield row.place, example


def _misfit(names: list[str], kinds: Sequence[Kind]) -> InputError:
    has = f"this row has {shapes.listed(names)}"
    if kinds is _CHATS:
        cure = "; name the file with --text" * bool(shapes.find(names, _NOTHING_SAID, _DOCUMENTS))
        return InputError(
            'expected a chat: "messages", "conversations", "prompt" and "completion", or '
            f'"instruction" and "output"; {has}{cure}'
        )
    if shapes.find(names, _NOTHING_SAID, _CHATS):
        return InputError("this row is a chat; name the file with --chats")
    return InputError(
        f'expected a field "text", and {has}; name the field with --text-field, say that a table '
        "has no names with --no-header, or score the file's own syntax with --plain"
    )
