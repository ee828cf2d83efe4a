"""Takes over the scores of a run that was begun with version 1 of the journal."""

import csv
import io
import json
import re
from collections.abc import Iterator, Sequence
from itertools import chain, takewhile
from typing import Any

from scorer.commands.journal import Journal
from scorer.dataset import reading, scoring
from scorer.dataset.assignment import Content, Scoring, digest_of
from scorer.dataset.likelihoods import Likelihoods
from scorer.errors import InputError
from scorer.reader import containers, files, headers, json_rows, messages
from scorer.reader.chats import Conversation
from scorer.reader.fields import Fields
from scorer.reader.files import InputFile
from scorer.reader.rows import Row
from scorer.reader.shapes import PREFERENCE

_WEIGHT = re.compile(r"""["'](weight|loss|train|training)\\*["']: ?(0|false)""", re.IGNORECASE)


def from_version_1(saved: Journal, inputs: Sequence[InputFile], assignment: Likelihoods) -> None:
    """Version 1 did not record what it scored, and it read some files and rows in other ways.

    Its score stands where it is sure to have read the same. The other rows are scored again.
    """

    def entries() -> Iterator[tuple[int, str]]:
        known = takewhile(lambda file: not _may_be_split_otherwise(file), inputs)
        earlier = chain.from_iterable(map(_rows_in_version_1, known))
        for number, (row, then) in enumerate(zip(reading.rows(inputs), earlier, strict=False)):
            content, entry = assignment.content(row.value, folder=row.folder), saved.get(number)
            if entry and row.columns == then and _meant_the_same(assignment, row, content):
                columns, notes = json.loads(entry)
                if not columns[assignment.error_column]:
                    _complete(assignment, columns, content)
                    yield number, json.dumps(Scoring(columns, notes, digest_of(content)))

    saved.upgrade(entries())


def _may_be_split_otherwise(file: InputFile) -> bool:
    """A JSON table was one row, and indented JSON under another name one text."""
    with containers.unpacked(file.path) as stream:
        head = files.decoded(stream).read(2**20).strip()
    if file.suffix in (".jsonl", ".ndjson") or not json_rows.starts_with_object(head):
        return False
    if head[0] == "[":
        return file.suffix != ".json"
    first, _, others = head.partition("\n")
    return not (others and isinstance(messages.decoded(first), dict))


def _rows_in_version_1(file: InputFile) -> Iterator[object]:
    with containers.opened(file) as container:
        if not container.table:
            for row in container.rows():
                has_json = row.origin and "arrow.json" in str(row.origin[0].schema.types)
                yield None if has_json else row.columns
            return
    if file.suffix not in (".csv", ".tsv"):
        yield None  # it was one text
        return
    with containers.unpacked(file.path) as stream:
        lines = io.TextIOWrapper(stream, "utf-8-sig", "surrogateescape")
        header = next(line for line in lines if line.strip())
        delimiter = max(("\t" if file.suffix == ".tsv" else ",") + ",;\t", key=header.count)
        spaced = f"{delimiter} " in header
        table = csv.reader(chain([header], lines), delimiter=delimiter, skipinitialspace=spaced)
        names = [name.strip() for name in next(table)]
        for cells in (cells for cells in table if "".join(cells).strip()):
            yield headers.record(names, cells)


def _meant_the_same(assignment: Likelihoods, row: Row, content: Content) -> bool:
    shape, fields = assignment.shape, Fields(row.columns)
    if isinstance(content, InputError) or assignment.is_text:
        return not isinstance(content, InputError)
    if fields.take("history") or (shape.lead or "").lower() == "instruction":
        return False
    is_named = "prompt" in assignment.options.fields or (shape.lead or "").lower() == "prompt"
    if not isinstance(content[0], Conversation):
        return not assignment.options.tokens and (shape.kind != PREFERENCE or is_named)
    if _WEIGHT.search(str([fields.take(name) for name in shape.scored])):
        return False
    # It lost the start of a prompt that an answer repeated only in part.
    lead = messages.decoded(fields.take(shape.lead)) if shape.lead else None
    answer = messages.decoded(fields.take(shape.scored[0]))
    return not all(isinstance(turns, list) and len(turns) > 1 for turns in (lead, answer))


def _complete(assignment: Likelihoods, columns: dict[str, Any], content: Any) -> None:
    """Adds what version 1 did not measure."""
    prefix = assignment.options.prefix
    if assignment.is_text:
        text = content[0].text
        columns[f"{prefix}bits_per_byte"] = scoring.bits_per_byte(columns[f"{prefix}logprob"], text)
        for word in columns.get(f"{prefix}words", ()):
            word["index"] = len(text[: word["offset"]].split())
