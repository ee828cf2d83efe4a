"""Runs scoreproxy-score in the test's process, and reads what it wrote."""

import csv
import io
import json
from contextlib import redirect_stderr
from types import SimpleNamespace

from pyarrow import parquet

from scorer.dataset import cli, command, dispatch
from scorer.dataset.options import Options
from support.texts import STORY


def score(*words):
    with redirect_stderr(io.StringIO()) as said:
        status = command.run(cli.parse(list(map(str, words))))
    return SimpleNamespace(status=status, said=said.getvalue())


def save(path, rows):
    """A row that is a string is written as it is."""
    lines = (row if isinstance(row, str) else json.dumps(row) for row in rows)
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return path


def load(path):
    if path.suffix == ".parquet":
        return parquet.read_table(path).to_pylist()
    with path.open(encoding="utf-8-sig", newline="") as stream:
        return list(csv.DictReader(stream) if path.suffix == ".csv" else map(json.loads, stream))


def preferences(count, words=12):
    """Rows that share no prefix, of which every tenth lacks its rejected answer."""
    story = STORY.split()

    def text(start):
        return " ".join(story[(start + n * n) % len(story)] for n in range(words))

    return [
        {"id": n, "prompt": f"{n}: {text(n)}", "chosen": text(2 * n), "rejected": text(3 * n + 1)}
        | ({"rejected": None} if n % 10 == 9 else {})
        for n in range(count)
    ]


def written(model, folder, rows, *flags, output="out.jsonl"):
    """The rows that the command makes of these, which may be a CSV's text."""
    source = folder / ("in.csv" if isinstance(rows, str) else "in.jsonl")
    source.write_text(rows, encoding="utf-8") if isinstance(rows, str) else save(source, rows)
    score(model, source, "-o", folder / output, "--overwrite", *flags)
    return load(folder / output)


def scored(scorer, rows, **options):
    """The new columns of each row that comes out, from a model that is already open."""
    found = dispatch.assignment_for(list(rows[0]), Options(**options))
    results = dict(dispatch.worker_for(scorer, found).score_rows(list(map(found.content, rows))))
    return [added for index in range(len(rows)) for added in found.output(results[index])]
