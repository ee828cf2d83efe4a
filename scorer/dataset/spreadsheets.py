"""Keeps text in a CSV from running as a formula when a spreadsheet opens the file.

Such a cell gets an apostrophe in front. So does a cell that already looks guarded, which makes the
change reversible: a file that we wrote can be scored again, and gives the same text.
"""

import re
from typing import Any

_FORMULA = re.compile(r"'*(\s*[=+\-@＝＋－＠]|[\t\r\n])")
_NEGATIVE_NUMBER = re.compile(r"-\d+([.,]\d+)?([eE][+-]?\d+)?")  # a CSV's numbers are read as text
_OUR_COLUMNS = ("n_tokens", "perplexity", "error")


def guarded(text: str) -> str:
    return f"'{text}" if _FORMULA.match(text) and not _NEGATIVE_NUMBER.fullmatch(text) else text


def restored(row: dict[str, Any]) -> dict[str, Any]:
    """Undoes `guarded` in a row that has our columns. In any other, an apostrophe is the user's."""
    if not all(any(name.endswith(ours) for name in row) for ours in _OUR_COLUMNS):
        return row
    return {_unguarded(name): _unguarded(cell) for name, cell in row.items()}


def _unguarded(text: str) -> str:
    return text[1:] if text[:1] == "'" and guarded(text[1:]) == text else text
