"""Finds the rows of a file that is one JSON object: a table as pandas saves it, or else one row."""

from collections.abc import Iterable
from typing import Any

from scorer.errors import InputError
from scorer.reader import fields, messages
from scorer.reader.rows import is_message


def holds_messages(value: list[Any]) -> bool:
    return bool(value) and is_message(messages.decoded(value[0]))


def rows_of(whole: dict[str, Any], named: tuple[str, ...]) -> Iterable[Any]:
    keys, parts = whole.keys(), list(whole.values())
    if keys == {"schema", "data"} and isinstance(whole["data"], list):  # orient="table"
        return whole["data"]
    if keys - {"index"} == {"columns", "data"} and _are(list, parts):  # orient="split"
        found = [_zipped(whole["columns"], cells) for cells in whole["data"]]
        return _indexed(whole.get("index", range(len(found))), found)
    if _are(list, parts) and all(parts) and not any(map(holds_messages, parts)):
        if len(parts) == 1 and _are(dict, parts[0]):  # {"data": [rows]}
            return list(parts[0])
        if len(set(map(len, parts))) == 1:
            return [_zipped(list(keys), list(cells)) for cells in zip(*parts, strict=True)]
    if _are(dict, parts) and not any(map(is_message, parts)):
        inner = list(dict.fromkeys(key for part in parts for key in part))
        if _are_columns(list(keys), inner, named):  # orient="columns", pandas' default
            return _indexed(inner, [{n: whole[n].get(key) for n in keys} for key in inner])
        if _are_columns(inner, list(keys), named):  # orient="index"
            return _indexed(keys, parts)
    return [whole]


def _are(kind: type, values: list[Any]) -> bool:
    return bool(values) and all(isinstance(value, kind) for value in values)


def _are_columns(names: list[str], labels: list[str], named: tuple[str, ...]) -> bool:
    if any(fields.is_wanted(name, named) for name in names):
        return True
    return all(map(str.isdecimal, labels)) and not any(fields.is_wanted(n, named) for n in labels)


def _zipped(names: list[Any], cells: Any) -> dict[str, Any] | InputError:
    if not isinstance(cells, list) or len(cells) != len(names):
        return InputError(f"expected a list of {len(names)} values, one for each column")
    return dict(zip(map(str, names), cells, strict=True))


def _indexed(index: Iterable[Any], rows: list[Any]) -> list[Any]:
    """An index that says more than the rows' order becomes a column."""
    labels = list(index)
    if list(map(str, labels)) == list(map(str, range(len(rows)))):
        return rows
    return [
        {"Unnamed: 0" if "index" in row else "index": label, **row}
        if isinstance(row, dict)
        else row
        for label, row in zip(labels, rows, strict=True)
    ]
