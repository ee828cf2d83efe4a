"""Tells what kind of file this is, and streams its rows, so that any size fits in memory."""

import io
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

from xopen import xopen

from scorer.errors import InputError
from scorer.reader import files, json_rows, tables
from scorer.reader.files import InputFile
from scorer.reader.lines import Lines
from scorer.reader.rows import Row

_HEAD = 2**20  # characters, from which the layout of a file is told
_COLUMNAR = (b"PAR1\x15", b"ARROW1\0", b"\xff\xff\xff\xff")
_ARCHIVE = re.compile(rb"PK\x03\x04|.{257}ustar[\0 ]", re.DOTALL)


class Container:
    """An open file. Read its `rows` once."""

    def __init__(self, file: InputFile, stream: io.BufferedReader) -> None:
        self._file, self._bytes, start = file, stream, stream.peek(512)
        # The suffix counts too, or the pointer that Git LFS leaves would be scored as text.
        has_magic, suffix = start.startswith(_COLUMNAR), file.suffix
        self._is_columnar = has_magic or suffix in (".parquet", ".arrow", ".feather")
        self._is_workbook = suffix in (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
        is_binary = self._is_columnar or self._is_workbook
        if _ARCHIVE.match(start) and not self._is_workbook:
            raise InputError(f"{file.path} is a ZIP or tar archive; unpack it, and name its folder")
        if is_binary and file.layout.plain:
            kind = "workbook" if self._is_workbook else "Parquet or Arrow file"
            raise InputError(f"{file.path} is a {kind}, and not plain text")
        self._text: IO[str] = io.StringIO() if is_binary else files.decoded(stream)
        self._head = head = self._text.read(_HEAD)
        may_have_rows = not (is_binary or file.layout.plain)
        # Rows that come through a pipe, or under another name, are known by how they start.
        self._is_json = may_have_rows and (
            suffix in (".json", ".jsonl", ".ndjson") or json_rows.starts_with_object(head)
        )
        self.table = tables.detect(file, head) if may_have_rows and not self._is_json else None
        self.is_plain = not (is_binary or self._is_json or self.table)
        if not (is_binary or self.is_plain):
            self._require_content()

    def rows(self, most: int | None = None) -> Iterator[Row]:
        """`most` limits the characters that are read of a plain text."""
        file = self._file
        if self._is_columnar:
            from scorer.reader import columnar

            yield from columnar.rows(file.path, self._bytes)
        elif self._is_workbook:
            from scorer.reader import workbooks

            yield from workbooks.rows(file, self._bytes)
        elif self._is_json:
            yield from json_rows.rows(file, self._head, self._text)
        elif self.table:
            yield from tables.rows(file, self.table, Lines(file.path, self._head, self._text))
        else:
            yield Row("", {"file": file.name, "text": self._plain_text(most)})

    def _plain_text(self, most: int | None) -> str:
        """Line ends, and blank lines at both ends, depend on the program that saved the text."""
        self._require_content()
        size = min(most or files.ROW_LIMIT + 1, files.ROW_LIMIT + 1)
        text = (self._head + self._text.read(max(size - len(self._head), 0)))[:size]
        if len(text) > files.ROW_LIMIT:
            raise files.too_long(self._file.path, "this text", "; split it into several files")
        text = files.require_text(re.sub(r"\r\n?", "\n", text), self._file.path)
        return re.sub(r"\A\s*\n", "", text).rstrip()

    def _require_content(self) -> None:
        if not self._head.strip() and len(self._head) < _HEAD:
            raise InputError(f"{self._file.path} is empty")


@contextmanager
def unpacked(path: Path) -> Iterator[io.BufferedReader]:
    """The bytes that a file unpacks to. It is opened only once, so it may be a pipe."""
    with files.reading(path), ExitStack() as stack:
        stream: Any = xopen(stack.enter_context(path.open("rb")), "rb", threads=0)
        yield stack.enter_context(io.BufferedReader(stream))


@contextmanager
def opened(file: InputFile) -> Iterator[Container]:
    with unpacked(file.path) as stream:
        yield Container(file, stream)
