"""Writes rows in each container that data sets come in. `CONTAINERS` is by a file's name."""

import bz2
import csv
import gzip
import io
import json
import lzma

import pyarrow as pa
from pyarrow import ipc, parquet


def lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode()


def table(rows, delimiter):
    writer = csv.DictWriter(text := io.StringIO(), rows[0], delimiter=delimiter)
    writer.writeheader()
    writer.writerows(
        {k: v if isinstance(v, str) else json.dumps(v) for k, v in row.items()} for row in rows
    )
    return text.getvalue().encode()


def columns(rows, writer):
    data, stream = pa.Table.from_pylist(rows), io.BytesIO()
    with writer(stream, data.schema) as opened:
        opened.write_table(data, 50)
    return stream.getvalue()


CONTAINERS = {
    "rows.jsonl": lines,
    "rows.txt": lines,
    "rows.jsonl.gz": lambda rows: gzip.compress(lines(rows)),
    "rows.json.bz2": lambda rows: bz2.compress(lines(rows)),
    "rows.jsonl.xz": lambda rows: lzma.compress(lines(rows), preset=0),
    "rows.jsonl.zst": lambda rows: pa.compress(lines(rows), "zstd", asbytes=True),
    "windows.jsonl": lambda rows: b"\xef\xbb\xbf\r\n" + lines(rows).replace(b"\n", b"\r\n \r\n"),
    "one-line.json": lambda rows: json.dumps(rows).encode(),
    "indented.json": lambda rows: json.dumps(rows, indent=2).encode(),
    "joined.json": lambda rows: "\n".join(json.dumps(row, indent=1) for row in rows).encode(),
    "rows.csv": lambda rows: table(rows, ","),
    "excel.csv": lambda rows: b"\xef\xbb\xbf" + table([r | {"id": ""} for r in rows], ";"),
    "rows.tsv": lambda rows: table(rows, "\t"),
    "rows.parquet": lambda rows: columns(rows, parquet.ParquetWriter),
    "blob": lambda rows: columns(rows, parquet.ParquetWriter),
    "data.arrow": lambda rows: columns(rows, ipc.new_stream),
    "rows.feather": lambda rows: columns(rows, ipc.new_file),
}
