"""Splits a table's lines into cells, and tells whether the quotes in a TSV are text.

Excel and pandas quote a TSV's cells as in a CSV. Corpora are mostly written with no quoting, so a
quote that starts a cell opens speech, and may be closed many rows later or never.
"""

import csv
import io
from collections.abc import Iterator
from typing import NamedTuple

from scorer.errors import InputError
from scorer.reader import files
from scorer.reader.lines import Lines


class Dialect(NamedTuple):
    delimiter: str
    is_spaced: bool = False  # spaces follow each delimiter, and are not text
    has_quoting: bool = True
    backslashes: bool = False  # a quote inside quotes is \", as R's `write.table` has it


class Record(NamedTuple):
    cells: list[str]
    quoted: list[bool]  # for each cell
    lines: list[str]  # as the file has them
    problem: str = ""  # why it has no cells


def next_record(lines: Lines, dialect: Dialect) -> Record | None:
    taken: list[str] = []
    first = lines.number + 1

    def source() -> Iterator[str]:
        size = 0
        for line in lines:
            taken.append(line)
            if (size := size + len(line)) > files.ROW_LIMIT:
                raise files.too_long(f"{lines.path}, line {first}", cure="; is a quote not closed?")
            yield line.replace('\\"', '""') if dialect.backslashes else line

    try:
        cells = next(cells_in(source(), dialect, strict=True), None)
    except csv.Error as error:
        return Record([], [], taken, str(error))
    if cells is None:
        return None
    text = "".join(taken) if dialect.has_quoting else ""
    return Record(cells, _quoted(text, cells, dialect.is_spaced), taken)


def cells_in(lines: Iterator[str], dialect: Dialect, strict: bool = False) -> Iterator[list[str]]:
    csv.field_size_limit(2**31 - 1)
    return csv.reader(
        lines,
        delimiter=dialect.delimiter,
        skipinitialspace=dialect.is_spaced,
        quoting=csv.QUOTE_MINIMAL if dialect.has_quoting else csv.QUOTE_NONE,
        strict=strict,
    )


def _quoted(text: str, cells: list[str], is_spaced: bool) -> list[bool]:
    """The csv module does not say which cells were quoted."""
    quoted, start = list[bool](), 0
    for cell in cells:
        while is_spaced and text.startswith(" ", start):
            start += 1
        quoted.append(text.startswith('"', start))
        start += len(cell) + 1 + quoted[-1] * (2 + cell.count('"'))
    return quoted


def starts_a_quote(line: str) -> bool:
    return line.startswith('"') or '\t"' in line


def tsv_has_quoting(sample: list[str], width: int, is_whole: bool, lines: Lines) -> bool:
    """Quotes are syntax only if a program that quotes cells would have written these lines."""
    rest = Lines(lines.path, "".join(sample), io.StringIO())
    records = list(iter(lambda: next_record(rest, Dialect("\t")), None))

    def swallows_rows(record: Record) -> bool:
        full = [line for line in record.lines if line.strip()]
        return len(full) > 1 and all(line.count("\t") == width - 1 for line in full)

    if not is_whole and records[-1].problem and not swallows_rows(records[-1]):
        records.pop()  # the sample ends inside it
    pairs = [pair for one in records for pair in zip(one.cells, one.quoted, strict=True)]
    bare = [cell for cell, is_quoted in pairs if not is_quoted]
    sound = [one for one in records if len(one.cells) == width]
    is_text = any(one.problem for one in records) or any('"' in cell for cell in bare)
    is_syntax = any(
        is_quoted and ('"' in cell or (not swallows_rows(one) and {*cell} & {*"\t\r\n"}))
        for one in sound
        for cell, is_quoted in zip(one.cells, one.quoted, strict=True)
    )
    if is_text != is_syntax:
        return is_syntax
    if not is_text:
        # Excel also quotes each cell that has a comma, and some programs quote an empty one.
        by_excel = not any("," in cell for cell in bare)
        if any(map(swallows_rows, records)):
            if width > 1:
                return False
        elif all(not cell or (by_excel and "," in cell) for cell, is_quoted in pairs if is_quoted):
            return True
        elif not all(any(one.quoted) for one in sound):
            return False
    raise InputError(
        f"{lines.path}, line {lines.number + 1}: the quotes from here on may be part of the text, "
        "or may enclose cells as in a CSV; pass --tsv-quotes text or --tsv-quotes csv"
    )
