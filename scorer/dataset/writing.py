"""Writes scored rows as JSON Lines, CSV or Parquet."""

import csv
import io
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from scorer.dataset.assignment import Assignment, Columns
from scorer.dataset.values import as_json, as_text
from scorer.errors import InputError
from scorer.reader import spreadsheets
from scorer.reader.files import InputFile
from scorer.reader.rows import Row

Rows = Iterable[tuple[Row, Columns]]  # each with its new columns
Writer = Callable[[BinaryIO, Rows], None]


def check_name(output: Path) -> None:
    if output.suffix.lower() not in (".jsonl", ".ndjson", ".csv", ".parquet"):
        raise InputError(f"cannot write {output}: its name must end in .jsonl, .csv or .parquet")


def writer(
    output: Path, inputs: Sequence[InputFile], names: list[str], assignment: Assignment
) -> Writer:
    """`names` are the input's columns."""
    if output.suffix.lower() == ".parquet":
        from scorer.dataset import arrow  # slow to import

        return arrow.ParquetOutput(inputs, names, assignment).write
    if output.suffix.lower() == ".csv":
        return partial(_write_csv, names, list(assignment.added))
    return partial(_write_json_lines, {assignment.error_column, assignment.caveat_column})


def _write_json_lines(optional: set[str], stream: BinaryIO, rows: Rows) -> None:
    for row, added in rows:
        shown = {name: v for name, v in added.items() if v is not None or name not in optional}
        stream.write(f"{as_json(row.columns | shown)}\n".encode())


def _write_csv(names: list[str], new_names: list[str], stream: BinaryIO, rows: Rows) -> None:
    def cell(value: Any) -> Any:
        is_plain = value is None or isinstance(value, int | float)
        return value if is_plain else spreadsheets.guarded(as_text(value))

    # Without a byte-order mark, Excel reads UTF-8 as the local code page.
    text = io.TextIOWrapper(stream, "utf-8-sig", newline="")
    table = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    table.writerow(map(cell, names + new_names))
    for row, added in rows:
        table.writerow(map(cell, [*map(row.columns.get, names), *map(added.get, new_names)]))
    text.detach()
