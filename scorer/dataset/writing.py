"""Writes scored rows as JSON Lines, CSV or Parquet."""

import csv
import io
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from scorer.dataset import spreadsheets
from scorer.dataset.shapes import Shape
from scorer.dataset.values import as_json, as_text
from scorer.errors import InputError
from scorer.reader.files import InputFile

Rows = Iterable[dict[str, Any]]
Writer = Callable[[BinaryIO, Rows], None]


def check_name(output: Path) -> None:
    if output.suffix.lower() not in (".jsonl", ".ndjson", ".csv", ".parquet"):
        raise InputError(f"cannot write {output}: its name must end in .jsonl, .csv or .parquet")


def writer(output: Path, inputs: Sequence[InputFile], names: list[str], shape: Shape) -> Writer:
    """`names` are the input's columns."""
    if output.suffix.lower() == ".parquet":
        from scorer.dataset import arrow  # slow to import

        return partial(arrow.write_parquet, arrow.own_types(inputs, names), shape)
    if output.suffix.lower() == ".csv":
        return partial(_write_csv, [*names, *shape.added])
    return partial(_write_json_lines, shape.error_column)


def _write_json_lines(error_column: str, stream: BinaryIO, rows: Rows) -> None:
    for row in rows:
        if row[error_column] is None:
            del row[error_column]
        stream.write(f"{as_json(row)}\n".encode())


def _write_csv(names: list[str], stream: BinaryIO, rows: Rows) -> None:
    def cell(value: Any) -> Any:
        is_plain = value is None or isinstance(value, int | float)
        return value if is_plain else spreadsheets.guarded(as_text(value))

    # Without a byte-order mark, Excel reads UTF-8 as the local code page.
    text = io.TextIOWrapper(stream, "utf-8-sig", newline="")
    table = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    table.writerow(map(cell, names))
    table.writerows([cell(row.get(name)) for name in names] for row in rows)
    text.detach()
