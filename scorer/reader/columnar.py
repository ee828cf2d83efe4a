"""Reads Parquet and Arrow files a batch at a time. This is slow to import."""

import io
import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyarrow import ipc, parquet

from scorer.errors import InputError
from scorer.reader import files
from scorer.reader.rows import Row

_ROWS_AT_ONCE = 256


def batches(path: Path, stream: io.BufferedReader) -> Iterator[Any]:
    start = stream.peek(8)
    if start.startswith(b"\xff\xff\xff\xff"):
        yield from ipc.open_stream(stream)
    elif start.startswith(b"ARROW1"):
        reader = ipc.open_file(stream)
        yield from map(reader.get_batch, range(reader.num_record_batches))
    else:
        table = parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
        groups = map(table.metadata.row_group, range(table.num_row_groups))
        if any(
            group.total_byte_size > files.ROW_LIMIT * max(group.num_rows, 1) for group in groups
        ):
            raise files.too_long(path, "a row")
        yield from table.iter_batches(_ROWS_AT_ONCE, use_threads=False)


def rows(path: Path, stream: io.BufferedReader) -> Iterator[Row]:
    number = 0
    for whole in batches(path, stream):
        if len(set(whole.schema.names)) < whole.num_columns:
            raise InputError(f"{path}: two of its columns have the same name; rename one")
        for start in range(0, len(whole), _ROWS_AT_ONCE):
            batch = whole.slice(start, _ROWS_AT_ONCE)
            for index in range(len(batch)) if batch.nbytes > files.ROW_LIMIT else ():
                if batch.slice(index, 1).nbytes > files.ROW_LIMIT:
                    raise files.too_long(f"{path}, row {number + index + 1}")
            for index, value in enumerate(values(batch)):
                yield Row(f"row {(number := number + 1)}", value, (batch, index))


def values(batch: Any) -> list[dict[str, Any]]:
    """The rows of a batch or a table, as they would be in JSON Lines."""
    columns = list(map(_python_values, batch.columns))
    return [dict(zip(batch.schema.names, row, strict=True)) for row in zip(*columns, strict=True)]


def _python_values(column: Any) -> list[Any]:
    kind = column.type
    if getattr(kind, "unit", None) == "ns":  # Python's times have only microseconds
        try:
            column = column.cast(_in_microseconds(kind))
        except pa.ArrowInvalid:
            spelled = column.cast(pa.string()).to_pylist()
            return [text and text.replace(" ", "T") for text in spelled]
    found: list[Any] = column.to_pylist()
    return [_decoded(value, kind) for value in found] if "arrow.json" in str(kind) else found


def _in_microseconds(kind: Any) -> Any:
    if pa.types.is_timestamp(kind):
        return pa.timestamp("us", kind.tz)
    return pa.duration("us") if pa.types.is_duration(kind) else pa.time64("us")


def _decoded(value: Any, kind: Any) -> Any:
    """`datasets` stores values of mixed types as JSON, at any depth."""
    if isinstance(value, str) and isinstance(kind, pa.JsonType):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    if isinstance(value, dict) and pa.types.is_struct(kind):
        return {field.name: _decoded(value[field.name], field.type) for field in kind}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_decoded(item, kind.value_type) for item in value]
    return value
