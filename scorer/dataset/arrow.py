"""The Arrow types of a run's columns, and the Parquet file that has them."""

import io
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, BinaryIO

import pyarrow as pa
from pyarrow import parquet

from scorer.dataset import reading
from scorer.dataset.scoring import TOKEN_FIELDS, WORD_FIELDS
from scorer.dataset.shapes import Shape
from scorer.dataset.values import as_text
from scorer.reader import containers
from scorer.reader.files import InputFile

_ROWS_PER_GROUP = 8192
_MISFITS = (pa.ArrowException, OverflowError, TypeError, ValueError)
_TYPES = {
    **dict.fromkeys(("logprob", "perplexity", "entropy", "variance"), pa.float64()),
    **dict.fromkeys(("n_tokens", "id", "offset", "end", "rank"), pa.int64()),
    **dict.fromkeys(("text", "error"), pa.string()),
    "truncated": pa.bool_(),
}
_TYPES["tokens"] = pa.list_(pa.struct([(name, _TYPES[name]) for name in TOKEN_FIELDS]))
_TYPES["words"] = pa.list_(pa.struct([(name, _TYPES[name]) for name in WORD_FIELDS]))

# For each column its type, or None if its values have no common type and are written as text.
Types = dict[str, Any]


def added_types(shape: Shape) -> Types:
    return {name: _TYPES[measure] for name, measure in shape.added.items()}


def own_types(inputs: Sequence[InputFile], names: list[str]) -> Types:
    """Every row is tried now, since a failure to write would come only after all the scoring."""
    types: Types = dict.fromkeys(names, pa.null())
    for name, kind in (found for file in inputs for found in _types_in(file)):
        types[name] = _common(types[name], kind)
    for chunk in reading.chunks(reading.rows(inputs)):
        for name, kind in types.items():
            try:
                _array([placed.columns.get(name) for placed in chunk], kind)
            except _MISFITS:
                types[name] = None
    return types


def write_parquet(
    own: Types, shape: Shape, stream: BinaryIO, rows: Iterable[dict[str, Any]]
) -> None:
    types = own | added_types(shape)
    schema = pa.schema((as_text(name), _array([], kind).type) for name, kind in types.items())
    with parquet.ParquetWriter(stream, schema) as writer:
        for chunk in reading.chunks(rows, _ROWS_PER_GROUP):
            arrays = [
                _array([row.get(name) for row in chunk], kind) for name, kind in types.items()
            ]
            writer.write_table(pa.table(arrays, schema=schema))


def _types_in(file: InputFile) -> Iterator[tuple[str, Any]]:
    """Parquet and Arrow files declare theirs. For the rest, each chunk's are inferred."""
    with containers.opened(file) as container:
        if (declared := container.schema()) is not None:
            yield from zip(declared.names, declared.types, strict=True)
            return
    for chunk in reading.chunks(reading.rows([file])):
        for name in {name for placed in chunk for name in placed.columns}:
            try:
                yield name, pa.array([placed.columns.get(name) for placed in chunk]).type
            except _MISFITS:
                yield name, None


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


def _array(values: list[Any], kind: Any) -> Any:
    if kind is None:
        return pa.array([None if v is None else as_text(v) for v in values], pa.string())
    return pa.array(values, kind)
