"""Streams the rows of JSON, JSON Lines, CSV, Parquet and Arrow files, so any size fits memory."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain, islice
from typing import IO, Any, NamedTuple

import ijson

from scorer.errors import InputError
from scorer.reader import files
from scorer.reader.files import InputFile

_HEAD = 2**20  # characters, from which the layout of a JSON file is told
_ROWS_AT_ONCE = 256
_PARQUET, _ARROW_FILE, _ARROW_STREAM = b"PAR1\x15", b"ARROW1\0", b"\xff\xff\xff\xff"
_ARCHIVE = re.compile(rb"PK\x03\x04|.{257}ustar[\0 ]", re.DOTALL)
_JSON, _TABLES = (".json", ".jsonl", ".ndjson"), (".csv", ".tsv")
_START_OF_VALUE = re.compile(r"[^\s\ufeff]")  # files that were joined may each have a BOM


class Row(NamedTuple):
    place: str  # such as "line 3"
    value: Any  # an `InputError` if this row cannot be read, and later ones can


class Container:
    """An open file. Read one of its `rows`, `text` and `schema`, once."""

    def __init__(self, file: InputFile, stream: io.BufferedReader) -> None:
        self._file, self._bytes, self._start = file, stream, stream.peek(512)
        if _ARCHIVE.match(self._start):
            raise InputError(f"{file.path} is a ZIP or tar archive; unpack it, and name its folder")
        # The suffix counts too, or the pointer that Git LFS leaves would be scored as text.
        has_magic = self._start.startswith((_PARQUET, _ARROW_FILE, _ARROW_STREAM))
        self._is_columnar = has_magic or file.suffix in (".parquet", ".arrow", ".feather")
        self._text: IO[str] = io.StringIO() if self._is_columnar else files.decoded(stream)
        self._head = self._text.read(_HEAD)
        if not (self._is_columnar or self._head.strip() or len(self._head) == _HEAD):
            raise InputError(f"{file.path} is empty")

    @property
    def has_rows(self) -> bool:
        """Rows that come through a pipe, or under another name, are known by their first line."""
        if self._is_columnar or self._file.suffix in (*_JSON, *_TABLES):
            return True
        return isinstance(_parsed(self._first_lines()[0]), dict)

    @property
    def is_table(self) -> bool:
        return not self._is_columnar and self._file.suffix in _TABLES

    @property
    def drops_leading_spaces(self) -> bool:
        return self.is_table and self._dialect()[1]

    def schema(self) -> Any:
        """The types that a Parquet or Arrow file with any rows declares, or else None."""
        batches = self._batches() if self._is_columnar else ()
        return next((batch.schema for batch in batches), None)

    def text(self, most: int | None = None) -> str:
        """The file as plain text, or at most that many characters of it."""
        if self._is_columnar:
            raise InputError(f"{self._file.path} is a Parquet or Arrow file, and not plain text")
        rest = self._text.read(-1 if most is None else max(most - len(self._head), 0))
        return files.require_text((self._head + rest)[:most], self._file.path)

    def rows(self) -> Iterator[Row]:
        if self._is_columnar:
            return _numbered(chain.from_iterable(batch.to_pylist() for batch in self._batches()))
        if self.is_table:
            return self._table()
        first, second = self._first_lines()
        # The second line counts too, so that a bad first row can be skipped like any other.
        if _parsed(first) is not None or (second[:1] == "{" and first.lstrip()[:1] != "["):
            return self._json_lines()
        return _numbered(self._json_document())

    def _first_lines(self) -> list[str]:
        return [*islice(filter(str.strip, io.StringIO(self._head)), 2), "", ""][:2]

    def _lines(self) -> Iterator[str]:
        return chain(io.StringIO(self._head + self._text.readline()), self._text)

    def _batches(self) -> Any:
        from pyarrow import ipc, parquet  # slow to import

        if self._start.startswith(_ARROW_STREAM):
            return ipc.open_stream(self._bytes)
        if self._start.startswith(_ARROW_FILE):
            reader = ipc.open_file(self._bytes)
            return map(reader.get_batch, range(reader.num_record_batches))
        table = parquet.ParquetFile(self._bytes, buffer_size=2**20, pre_buffer=False)
        return table.iter_batches(_ROWS_AT_ONCE, use_threads=False)

    def _dialect(self) -> tuple[str, bool]:
        """A table's delimiter, and whether a space follows it."""
        header = files.require_text(self._first_lines()[0], self._file.path)
        # Spreadsheets in many countries save with semicolons.
        usual = "\t" if self._file.suffix == ".tsv" else ","
        delimiter = max(f"{usual},;\t", key=header.count)
        return delimiter, f"{delimiter} " in header

    def _table(self) -> Iterator[Row]:
        csv.field_size_limit(2**31 - 1)
        delimiter, spaced = self._dialect()
        reader = csv.reader(
            self._lines(), delimiter=delimiter, skipinitialspace=spaced, strict=True
        )
        names: list[str] = []
        line = 1
        try:
            for cells in reader:
                if names and "".join(cells).strip():
                    yield Row(f"line {line}", _record(names, cells))
                elif "".join(cells).strip():
                    names = [cell.strip() for cell in cells]
                    _require_distinct(names, f"{self._file.path}, line {line}")
                line = reader.line_num + 1
        except csv.Error as error:
            raise InputError(f"{self._file.path}, line {line}: this is not CSV ({error})") from None

    def _json_lines(self) -> Iterator[Row]:
        for number, line in enumerate(self._lines(), 1):
            try:
                values = list(_values_in(files.require_text(line)))
            except InputError as error:
                yield Row(f"line {number}", error)
                continue
            for value in values:
                if _is_list_of_rows(value):
                    yield from _numbered(value, f"line {number}, ")
                else:
                    yield Row(f"line {number}", value)

    def _json_document(self) -> Iterator[Any]:
        """A list of rows, or rows one after another, that may each take several lines."""
        line, is_list = 0, self._head.lstrip().startswith("[")

        def pieces() -> Iterator[bytes]:
            nonlocal line
            rest = iter(partial(self._text.readline, _HEAD), "")
            for piece in chain(io.StringIO(self._head), rest):
                line += piece.endswith("\n")
                yield piece.encode(errors="surrogateescape")

        files.require_text(self._first_lines()[0], self._file.path)
        with suppress(ijson.JSONError, StopIteration):  # the head may end within the first item
            start = ijson.from_iter(self._head.encode(errors="replace").splitlines(True))
            is_list = is_list and not is_message(next(ijson.items(start, "item")))
        try:
            stream, prefix = ijson.from_iter(pieces()), "item" if is_list else ""
            for value in ijson.items(stream, prefix, multiple_values=True):
                yield json.loads(json.dumps(value, default=float))  # ijson gives Decimals
        except (ijson.JSONError, UnicodeDecodeError) as error:
            cause = error.args[0]
            cause = cause.decode(errors="replace") if isinstance(cause, bytes) else str(error)
            reason = f"this is not JSON ({cause.splitlines()[0].strip(' .')})"
            raise InputError(f"{self._file.path}, line {max(line, 1)}: {reason}") from None


@contextmanager
def opened(file: InputFile) -> Iterator[Container]:
    with files.opened(file.path) as stream:
        yield Container(file, stream)


def is_message(value: object) -> bool:
    return isinstance(value, dict) and ("role" in value or "from" in value)


def _is_list_of_rows(value: object) -> bool:
    """A list of messages is one row."""
    return isinstance(value, list) and bool(value) and not is_message(value[0])


def _numbered(values: Iterable[Any], within: str = "") -> Iterator[Row]:
    return (Row(f"{within}row {number}", value) for number, value in enumerate(values, 1))


def _parsed(text: str) -> object:
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    return None


def _values_in(line: str) -> Iterator[Any]:
    decoder, end = json.JSONDecoder(), 0
    while found := _START_OF_VALUE.search(line, end):
        try:
            value, end = decoder.raw_decode(line.rstrip("\n"), found.start())
        except json.JSONDecodeError as error:
            reason = f"{error.msg.removesuffix(' at')}, at column {error.colno}"
            raise InputError(f"this is not JSON ({reason})") from None
        except RecursionError:
            raise InputError("this JSON is nested too deeply") from None
        yield value


def _record(names: list[str], cells: list[str]) -> dict[str, str] | InputError:
    if "".join(cells[len(names) :]).strip():
        return InputError(f"it has {len(cells)} cells, and the header has {len(names)}")
    try:
        files.require_text("".join(cells))
    except InputError as error:
        return error
    # A column with no name gets the one that pandas gives it, in the rows where it has a value.
    named = enumerate(zip(names, cells + [""] * len(names), strict=False))
    return {name or f"Unnamed: {n}": cell for n, (name, cell) in named if name or cell.strip()}


def _require_distinct(names: list[str], place: str) -> None:
    for name, count in Counter(filter(None, names)).items():
        if count > 1:
            raise InputError(f'{place}: {count} columns are named "{name[:40]}"; rename one')
