"""Reads the input's rows. A run reads them several times, so that it need not hold them."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from scorer.dataset import spreadsheets
from scorer.dataset.scoring import Row
from scorer.errors import InputError
from scorer.reader import containers, documents, files
from scorer.reader.files import InputFile

T = TypeVar("T")

# The rows of a chunk are sorted together, so that the prefixes which they share are decoded once.
CHUNK_ROWS = 1024
_CHUNK_CHARACTERS = 2**22


class Placed(NamedTuple):
    place: str  # such as "rows.jsonl, line 3"
    row: Row

    @property
    def columns(self) -> dict[str, Any]:
        return self.row if isinstance(self.row, dict) else {}


class Survey(NamedTuple):
    size: int  # the number of rows
    names: list[str]  # of the columns, in the order in which they first appear


def find(arguments: Sequence[Path]) -> list[InputFile]:
    found = [file for file in files.find(arguments) if not file.is_metadata]
    for file in found:
        if not file.path.is_file():
            raise InputError(f"{file.path} is a pipe or a device; save its rows in a file first")
    return found


def digest(inputs: Sequence[InputFile]) -> str:
    """The names count too, since they appear in the output."""
    total = hashlib.sha256()
    for file in inputs:
        with files.reading(file.path), file.path.open("rb") as stream:
            total.update(file.name.encode() + hashlib.file_digest(stream, "sha256").digest())
    return total.hexdigest()


def survey(inputs: Sequence[InputFile]) -> Survey:
    count, names, unreadable = 0, dict[str, None](), None
    for placed in rows(inputs):
        count += 1
        names |= dict.fromkeys(placed.columns)
        unreadable = unreadable or (placed.row if isinstance(placed.row, InputError) else None)
    if not names:
        raise unreadable or InputError("the input has no rows")
    return Survey(count, list(names))


def require_leading_spaces(inputs: Sequence[InputFile]) -> None:
    for file in inputs:
        with containers.opened(file) as container:
            if container.drops_leading_spaces:
                raise InputError(
                    f"{file.path} has spaces after its separators, so the space that starts a "
                    "continuation cannot be told from them; save it without those"
                )


def rows(inputs: Sequence[InputFile]) -> Iterator[Placed]:
    for file in inputs:
        with containers.opened(file) as container:
            if container.has_rows:
                for place, value in container.rows():
                    yield _placed(f"{file.name}, {place}", value, container.is_table)
                continue
            try:
                row: Row = {"file": file.name, "text": documents.tidy(container.text())}
            except InputError as error:
                row = InputError(str(error).replace(str(file.path), file.name))
            yield Placed(file.name, row)


def _placed(place: str, value: object, is_table: bool) -> Placed:
    if isinstance(value, dict):
        return Placed(place, spreadsheets.restored(value) if is_table else value)
    if isinstance(value, str | list):
        return Placed(place, {"text" if isinstance(value, str) else "messages": value})
    # Such a row has no columns of its own, so only its place can tell which one it was.
    reason = value if isinstance(value, InputError) else "a row must be an object"
    return Placed(place, InputError(f"{place}: {reason}"))


def chunks(items: Iterable[T], most: int = CHUNK_ROWS, scale: int = 1) -> Iterator[list[T]]:
    """Long rows make a chunk end sooner. `scale` makes it that many times as large."""
    chunk, size = list[T](), 0
    for item in items:
        chunk.append(item)
        size += len(repr(item))
        if len(chunk) == most * scale or size >= _CHUNK_CHARACTERS * scale:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def unscored(inputs: Sequence[InputFile], is_scored: bytes) -> Iterator[tuple[int, Row]]:
    """Each row that is still to be scored, with its number."""
    for number, (placed, done) in enumerate(zip(rows(inputs), is_scored, strict=False)):
        if not done:
            yield number, placed.row
