"""Keeps text in a CSV from running as a formula when a spreadsheet opens the file.

Such a cell gets an apostrophe in front. So does a cell that already looks guarded, which makes the
change reversible: a file that we wrote can be scored again, and gives the same text.
"""

import re
from collections.abc import Collection

_FORMULA = re.compile(r"'*(\s*[=+\-@＝＋－＠]|[\t\r\n])")
_NEGATIVE_NUMBER = re.compile(r"-\d+([.,]\d+)?([eE][+-]?\d+)?")  # a CSV's numbers are read as text
_OUR_SCORES = ("n_tokens", "surprisal", "logps", "mass")  # each kind of output has one of these


def guarded(text: str) -> str:
    return f"'{text}" if _FORMULA.match(text) and not _NEGATIVE_NUMBER.fullmatch(text) else text


def is_ours(names: Collection[str]) -> bool:
    """Whether we wrote the table with these columns. In any other, an apostrophe is the user's."""
    return all(any(name.endswith(end) for name in names) for end in ("error", _OUR_SCORES))


def unguarded(text: str) -> str:
    return text[1:] if text[:1] == "'" and guarded(text[1:]) == text else text
