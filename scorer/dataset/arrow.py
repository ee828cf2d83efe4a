"""The Arrow types of a run's columns, and the Parquet file that has them."""

import io
import json
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import Any, BinaryIO

import pyarrow as pa
from pyarrow import parquet

from scorer.dataset import reading
from scorer.dataset.assignment import Assignment, Columns
from scorer.dataset.scoring import TOKEN_FIELDS, WORD_FIELDS
from scorer.dataset.values import as_text
from scorer.reader.files import InputFile
from scorer.reader.rows import Row

_ROWS_PER_GROUP = 8192
_MISFITS = (pa.ArrowException, OverflowError, TypeError, ValueError)
_TYPES = {
    **dict.fromkeys(("logprob", "logps", "perplexity", "bits_per_byte"), pa.float64()),
    **dict.fromkeys(("surprisal", "entropy", "variance", "probability"), pa.float64()),
    **dict.fromkeys(("n_tokens", "id", "index", "offset", "end", "rank"), pa.int64()),
    "text": pa.string(),
    "truncated": pa.bool_(),
}
_TYPES["tokens"] = pa.list_(pa.struct([(name, _TYPES[name]) for name in TOKEN_FIELDS]))
_TYPES["words"] = pa.list_(pa.struct([(name, _TYPES[name]) for name in WORD_FIELDS]))


def added_arrays(assignment: Assignment, rows: Sequence[Columns]) -> dict[str, Any]:
    return {
        name: pa.array([row[name] for row in rows], _TYPES[measure])
        for name, measure in assignment.added.items()
    }


class ParquetOutput:
    def __init__(
        self, inputs: Sequence[InputFile], names: list[str], assignment: Assignment
    ) -> None:
        """Every row is tried now, since a failure to write would come only after the scoring."""
        self._assignment = assignment
        # For each column its type, or None if its values have none in common and become text.
        self._types: dict[str, Any] = dict.fromkeys(names, pa.null())
        declared = [self._take_types(file) for file in inputs]
        is_uniform = all(own is not None and own.equals(declared[0]) for own in declared)
        for chunk in () if is_uniform else _chunks(inputs):
            for name, kind in self._types.items():
                if kind is not None and not _holds(kind, chunk, name):
                    self._types[name] = None
        own = [
            pa.field(as_text(n), pa.string() if t is None else t) for n, t in self._types.items()
        ]
        if is_uniform:
            own = [
                old if old.type == new.type else new
                for old, new in zip(declared[0], own, strict=True)
            ]
        added = [pa.field(name, array.type) for name, array in added_arrays(assignment, []).items()]
        self._schema = pa.schema(own + added, _metadata(declared) if is_uniform else None)

    def _take_types(self, file: InputFile) -> Any:
        """Returns the schema that the file declares. Without one, each chunk's is inferred."""
        for chunk in _chunks([file]):
            if chunk[0].origin:
                schema = chunk[0].origin[0].schema
                self._types |= {f.name: _common(self._types[f.name], f.type) for f in schema}
                return schema
            for name in {name for row in chunk for name in row.columns}:
                try:
                    kind = pa.array([row.columns.get(name) for row in chunk]).type
                except _MISFITS:
                    kind = None
                self._types[name] = _common(self._types[name], kind)
        return None

    def write(self, stream: BinaryIO, rows: Iterable[tuple[Row, Columns]]) -> None:
        with parquet.ParquetWriter(stream, self._schema) as writer:
            for chunk in reading.chunks(
                rows, _ROWS_PER_GROUP, spelled=lambda r: repr((r[0].value, r[1]))
            ):
                own = [row for row, _ in chunk]
                arrays = [_column(own, name, kind) for name, kind in self._types.items()]
                arrays += added_arrays(self._assignment, [added for _, added in chunk]).values()
                writer.write_table(pa.table(arrays, schema=self._schema))


def _chunks(inputs: Sequence[InputFile]) -> Iterator[list[Row]]:
    return reading.chunks(reading.rows(inputs), spelled=lambda row: repr(row.value))


def _metadata(schemas: list[Any]) -> dict[bytes, bytes]:
    """What pandas and `datasets` know of the columns, such as the names of a label's values."""
    found = [dict(schema.metadata or {}) for schema in schemas]
    features = [json.loads(own.get(b"huggingface", b"{}")).get("info") for own in found]
    if any(own != features[0] for own in features):  # one number may stand for different labels
        found[0].pop(b"huggingface", None)
    return found[0]


def _common(first: Any, second: Any) -> Any:
    if first is None or second is None or first == second:
        return None if second is None else first
    try:
        schemas = [pa.schema({"column": kind}) for kind in (first, second)]
        schema = pa.unify_schemas(schemas, promote_options="permissive")
        parquet.write_table(schema.empty_table(), io.BytesIO())  # it cannot hold an empty object
    except _MISFITS:
        return None
    return schema.types[0]


def _column(rows: list[Row], name: str, kind: Any) -> Any:
    """Values that came from Arrow in this type are copied, since Python's may be less exact."""
    if kind is None:
        values = (row.columns.get(name) for row in rows)
        return pa.array(
            [None if value is None else as_text(value) for value in values], pa.string()
        )
    parts = []
    for _, some in groupby(rows, lambda row: row.origin and id(row.origin[0])):
        group = list(some)
        if (source := _source(group[0], name, kind)) is None:
            parts.append(pa.array([row.columns.get(name) for row in group], kind))
            continue
        indices = [row.origin[1] for row in group if row.origin]
        if len(set(indices)) == len(indices):
            parts.append(source.slice(indices[0], len(indices)))
        else:  # `take` does not know every type
            parts.append(pa.concat_arrays([source.slice(index, 1) for index in indices]))
    return pa.chunked_array(parts, kind)


def _source(row: Row, name: str, kind: Any) -> Any:
    column = row.origin[0].column(name) if row.origin and name in row.columns else None
    return column if column is not None and column.type == kind else None


def _holds(kind: Any, rows: list[Row], name: str) -> bool:
    values = [row.columns.get(name) for row in rows if _source(row, name, kind) is None]
    try:
        return _is_kept(values, pa.array(values, kind).to_pylist())
    except _MISFITS:
        return False


def _is_kept(given: Any, kept: Any) -> bool:
    """Arrow would quietly turn `true` into 1.0, or a text into a list of its letters."""
    if isinstance(given, dict) and isinstance(kept, dict):
        return all(_is_kept(value, kept.get(key)) for key, value in given.items())
    if isinstance(given, list) and isinstance(kept, list):
        return all(map(_is_kept, given, kept))
    is_nan = given != given
    return bool(is_nan or (given == kept and isinstance(given, bool) == isinstance(kept, bool)))
