"""Reads the input's rows. A run reads them several times, so that it need not hold them."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

from scorer.dataset.assignment import Assignment, Content, digest_of
from scorer.errors import InputError
from scorer.reader import containers, files, images
from scorer.reader.files import FileLayout, InputFile
from scorer.reader.rows import Row
from scorer.text.words import WordsJoined

T = TypeVar("T")

# The rows of a chunk are sorted together, so that the prefixes which they share are decoded once.
CHUNK_ROWS = 1024
_CHUNK_CHARACTERS = 2**22


class Survey(NamedTuple):
    size: int  # the number of rows
    names: list[str]  # of the columns, in the order in which they first appear


def find(arguments: Sequence[Path], layout: FileLayout) -> list[InputFile]:
    found = [file._replace(layout=layout) for file in files.find(arguments) if not file.is_metadata]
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


def digest_of_images(
    inputs: Sequence[InputFile], assignment: Assignment, names: Sequence[str]
) -> str | None:
    """None if no row is scored with an image. The files may change while their names do not."""
    total, has_images = hashlib.sha256(), False
    for row in rows(inputs) if any(name.lower() in images.COLUMNS for name in names) else ():
        content = assignment.content(row.value, folder=row.folder)
        if assignment.has_images(content):
            total.update(digest_of(content).encode())
            has_images = True
    return total.hexdigest() if has_images else None


def stamps(inputs: Sequence[InputFile]) -> list[tuple[int, int]]:
    """They show a change that was undone, which a digest cannot."""
    return [(found.st_size, found.st_mtime_ns) for found in (file.path.stat() for file in inputs)]


def survey(inputs: Sequence[InputFile]) -> Survey:
    count, names, unreadable = 0, dict[str, None](), None
    for row in rows(inputs):
        count += 1
        names |= dict.fromkeys(row.columns)
        unreadable = unreadable or (row.value if isinstance(row.value, InputError) else None)
    if not names:
        raise unreadable or InputError("the input has no rows")
    return Survey(count, list(names))


def unread_fields(inputs: Sequence[InputFile], assignment: Assignment) -> list[str]:
    """Also refuses an input that has two readings, before anything is scored.

    Words that would be joined in one row show that the others lack their space too.
    """
    unread: dict[str, None] = {}
    for row in rows(inputs):
        if isinstance(error := assignment.content(row.value, unread, row.folder), WordsJoined):
            raise InputError(f"{row.place}: {error}")
    for file in inputs if assignment.needs_leading_spaces else ():
        with containers.opened(file) as container:
            if container.table and container.table.dialect.is_spaced:
                raise InputError(
                    f"{file.path} has spaces after its separators, so the space that starts a "
                    "continuation cannot be told from them; say with --separator what goes there"
                )
    return list(unread)


def rows(inputs: Sequence[InputFile]) -> Iterator[Row]:
    """Each one's place names its file, as in "rows.jsonl, line 3"."""
    for file in inputs:
        with containers.opened(file) as container:
            try:
                for place, value, origin, _ in container.rows():
                    place = f"{file.name}, {place}" if place else file.name
                    if isinstance(value, InputError):  # with no columns, only its place tells which
                        value = InputError(f"{place}: {value}")
                    yield Row(place, value, origin, file.path.parent)
            except InputError as error:
                if not container.is_plain:
                    raise
                yield Row(file.name, InputError(str(error).replace(str(file.path), file.name)))


def chunks(
    items: Iterable[T], most: int = CHUNK_ROWS, scale: int = 1, spelled: Callable[[T], str] = repr
) -> Iterator[list[T]]:
    """Long rows make a chunk end sooner. `scale` makes it that many times as large."""
    chunk, size = list[T](), 0
    for item in items:
        chunk.append(item)
        size += len(spelled(item))
        if len(chunk) == most * scale or size >= _CHUNK_CHARACTERS * scale:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def unscored(
    inputs: Sequence[InputFile], assignment: Assignment, is_scored: bytes
) -> Iterator[tuple[int, Content]]:
    """The content of each row that is still to be scored, with its number."""
    for number, (row, done) in enumerate(zip(rows(inputs), is_scored, strict=False)):
        if not done:
            yield number, assignment.content(row.value, folder=row.folder)
