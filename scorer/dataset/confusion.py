"""Compares the chosen labels with a column of true ones."""

import json
from collections import Counter
from collections.abc import Collection

from scorer.dataset.assignment import Scoring
from scorer.dataset.classification import Classification
from scorer.errors import InputError, did_you_mean
from scorer.reader import shapes
from scorer.reader.fields import Fields
from scorer.reader.rows import Row


class Confusion:
    def __init__(self, assignment: Classification, column: str, names: Collection[str]) -> None:
        """`names` are the input's columns."""
        if Fields(dict.fromkeys(names, True)).find(column) is None:
            raise InputError(f'there is no column "{column}"{did_you_mean(column, names)}')
        self._labels, self._column = assignment.names, column
        self._chosen = f"{assignment.options.prefix}label"
        self._counts = Counter[tuple[str, str]]()

    def truth(self, row: Row) -> str | None:
        """A true label that is none of ours would count as wrong whatever the model says."""
        value = Fields(row.columns).take(self._column)
        if type(value) is int and (classes := self._classes(row)):
            value = classes[value] if 0 <= value < len(classes) else None  # -1 marks a hidden one
        if value is None or value != value or not (text := str(value).strip()):
            return None
        spellings = text, text.removesuffix(".0")  # pandas saves whole numbers so beside a gap
        exact = [label for label in self._labels if label in spellings]
        found = exact or [label for label in self._labels if label.lower() == text.lower()]
        if len(found) != 1:
            reason = f'"{self._column}" is {text[:40]!r}, which is none of the labels'
            raise InputError(f"{row.place}: {reason} {shapes.listed(self._labels)}")
        return found[0]

    def _classes(self, row: Row) -> list[str]:
        """`datasets` stores a label as a number, and the names in the file's metadata."""
        metadata = (row.origin and row.origin[0].schema.metadata) or {}
        features = json.loads(metadata.get(b"huggingface", "{}")).get("info", {}).get("features")
        feature = Fields(features or {}).take(self._column)
        return list(feature.get("names", ())) if isinstance(feature, dict) else []

    def add(self, row: Row, scoring: Scoring) -> None:
        if (chosen := scoring.columns.get(self._chosen)) and (truth := self.truth(row)):
            self._counts[truth, chosen] += 1

    def lines(self) -> list[str]:
        labels, total = self._labels, self._counts.total()
        if not total:
            return ["No row has both a chosen and a true label, so there is no accuracy."]
        right = sum(self._counts[label, label] for label in labels)
        table = [["true \\ chosen", *labels]]
        table += [[true, *(f"{self._counts[true, own]:,}" for own in labels)] for true in labels]
        first, *others = (max(map(len, column)) for column in zip(*table, strict=True))
        return [
            f"Accuracy: {right / total:.1%}, or {right:,} of the {total:,} rows that have a chosen "
            "and a true label.",
            *("  ".join([row[0].ljust(first), *map(str.rjust, row[1:], others)]) for row in table),
        ]
