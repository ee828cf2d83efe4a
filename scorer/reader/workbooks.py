"""Reads the first sheet of an Excel or OpenDocument workbook, which is held whole."""

import io
import zipfile
from collections.abc import Iterator, Sequence
from typing import Any

from python_calamine import CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from scorer.errors import InputError
from scorer.reader import files, headers
from scorer.reader.files import InputFile
from scorer.reader.rows import Row, numbered_names

_MARKUP = 10  # bytes of a sheet's XML for each character of text, as a high guess


def rows(file: InputFile, stream: io.BufferedReader) -> Iterator[Row]:
    table, layout = _first_sheet(file, stream), file.layout
    if not table:
        raise InputError(f"the first sheet of {file.path} is empty")
    if layout.no_header:
        first, names = 0, numbered_names(len(table[0]))
    else:
        header = headers.wanted_among(table, layout.named)
        first = 1 + (headers.first_among(table) if header is None else header)
        names = headers.names_in(table[first - 1], f"{file.path}, row {first}")
    # An empty cell is an empty text among texts, and a missing value among numbers or dates.
    columns = zip(*table[first:], strict=True)
    blanks = ["" if _holds_text(column) else None for column in columns]
    for number, cells in enumerate(table[first:], first + 1):
        if headers.filled(cells):
            cells = [blank if c is None else c for c, blank in zip(cells, blanks, strict=True)]
            yield Row(f"row {number}", headers.record(names, cells))


def _first_sheet(file: InputFile, stream: io.BufferedReader) -> list[list[Any]]:
    data = io.BytesIO(stream.read(files.ROW_LIMIT + 1))
    unpacked = 0
    if zipfile.is_zipfile(data):
        unpacked = sum(member.file_size for member in zipfile.ZipFile(data).infolist())
    if max(len(data.getvalue()), unpacked // _MARKUP) > files.ROW_LIMIT:
        raise files.too_long(file.path, "a workbook is held whole, and this one", "; save a CSV")
    data.seek(0)
    with CalamineWorkbook.from_filelike(data) as book:
        shown = (SheetTypeEnum.WorkSheet, SheetVisibleEnum.Visible)
        names = [own.name for own in book.sheets_metadata if (own.typ, own.visible) == shown]
        sheets = (_cells(book, name, has_merges=file.suffix != ".ods") for name in names)
        first, named = next(sheets, []), file.layout.named
        if not file.layout.no_header and headers.wanted_among(first, named) is None:
            for name, table in zip(names[1:], sheets, strict=True):
                if headers.wanted_among(table, named) is not None:
                    reason = f'only the first sheet is read, and the columns are in "{name}"'
                    raise InputError(f"{file.path}: {reason}; move that sheet to the front")
    return first


def _cells(book: CalamineWorkbook, name: str, has_merges: bool) -> list[list[Any]]:
    sheet = book.get_sheet_by_name(name, load_merged_cells=has_merges)
    table = [list(map(_value, row)) for row in sheet.to_python(skip_empty_area=False)]
    # A context that is merged down several rows is that of each, but only the first stores it.
    for (top, left), (bottom, _) in sheet.merged_cell_ranges if has_merges else ():
        for row in table[top + 1 : bottom + 1]:
            row[left : left + 1] = table[top][left : left + 1]
    return table


def _holds_text(column: Sequence[object]) -> bool:
    kinds = {type(cell) for cell in column if cell is not None}
    return str in kinds or not kinds


def _value(cell: object) -> object:
    """A workbook stores 14 as 14.0."""
    if isinstance(cell, float) and cell.is_integer() and abs(cell) < 2**53:
        return int(cell)
    return None if cell == "" else cell
