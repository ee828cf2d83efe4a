"""Reads documents: a plain text file is one, and so is each row of a data set."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from scorer.errors import InputError
from scorer.reader import chats, containers
from scorer.reader.fields import Fields
from scorer.reader.remarks import Remarks

_TEXT_FIELDS = ("text", "content")


class Document(NamedTuple):
    place: str  # such as "line 3"; empty for a whole file
    text: str


def read(
    remarks: Remarks, field: str | None = None, plain: bool = False, most: int | None = None
) -> Iterator[Document]:
    """`field` names the rows' text. `plain` reads any file as text. `most` limits characters."""
    with containers.opened(remarks.file) as container:
        if plain or not container.has_rows:
            yield Document("", tidy(container.text(most)))
            return
        for place, row in remarks.readable(container.rows()):
            with remarks.checking(place):
                if text := tidy(_text(row, field, remarks)[:most]):
                    yield Document(place, text)
                else:
                    remarks.count("are empty, and are left out", place)


def tidy(text: str) -> str:
    """Line ends, and blank lines at both ends, depend on the program that saved the text."""
    return re.sub(r"\A\s*\n", "", re.sub(r"\r\n?", "\n", text)).rstrip()


def _text(row: Any, field: str | None, remarks: Remarks) -> str:
    if not isinstance(row, dict):
        row = {field or "text": row} if isinstance(row, str) else {"messages": row}
    fields = Fields(row)
    parts = [fields.take(*([field] if field else _TEXT_FIELDS))]
    if parts == [None] and not field and "prompt" in fields and "completion" in fields:
        parts = [fields.take("prompt"), fields.take("completion")]  # joined as trainers join them
    if parts == [None]:
        if any(name in row for name in ([field] if field else _TEXT_FIELDS)):
            return ""  # the field is null
        if not field and chats.is_chat(fields):
            raise InputError("this row is a chat; name the file with --chats")
        raise InputError(
            f'expected a field "{field or "text"}", and {fields.listed()}; name the field with '
            "--text-field, or score the file's own syntax with --plain"
        )
    if not all(isinstance(part, str) for part in parts):
        raise InputError(f"expected text, and this row's is a {type(parts[-1]).__name__}")
    remarks.note_unread(fields.unread())
    text = "".join(parts)
    if re.search("[\ud800-\udfff]", text):
        raise InputError("the text holds half of a surrogate pair")
    return text
