"""The names that data sets give their columns, and a row's fields, found by name in any case."""

from pathlib import Path
from typing import Any

# For each role that a column can have, its usual names. The first that a data set has is taken.
NAMES = {
    "text": ("text", "content"),
    "context": ("context",),
    "continuation": ("continuation",),
    "prompt": ("prompt", "instruction", "question", "query", "input"),
    "completion": ("completion", "chosen", "output", "response", "answer"),
    "messages": ("messages", "conversations", "conversation"),
    "chosen": ("chosen",),
    "rejected": ("rejected",),
}
_KNOWN = {name for names in NAMES.values() for name in names}


def is_wanted(name: object, named: tuple[str, ...]) -> bool:
    """Whether a column of this name could be scored. `named` are those that the user asks for."""
    return str(name).strip().lower() in ({own.lower() for own in named} or _KNOWN)


class Fields:
    """Keeps a record of the fields that were never read."""

    def __init__(self, row: dict[str, Any], folder: Path | None = None) -> None:
        self.folder = folder  # of the row's file
        # Arrow gives every row every column, and fills those that a row lacks with null.
        self._values = {name: value for name, value in row.items() if value is not None}
        self._names = {name.lower(): name for name in self._values}
        self._read: set[str] = set()

    def find(self, *names: str) -> str | None:
        """The row's own spelling of the first of these fields that it has."""
        spelled = (
            name if name in self._values else self._names.get(name.lower()) for name in names
        )
        return next((name for name in spelled if name is not None), None)

    def take(self, *names: str) -> Any:
        """The value of the first of these fields that the row has, or None."""
        if (own := self.find(*names)) is None:
            return None
        self._read.add(own)
        return self._values[own]

    def replace(self, name: str, value: Any) -> Any:
        """Returns the field's value, and gives it another. None removes it."""
        if (own := self.find(name)) is None:
            return None
        old, self._values[own] = self._values[own], value
        if value is None:
            del self._values[own]
            self._names.pop(own.lower(), None)
        return old

    def take_all(self) -> dict[str, Any]:
        self._read.update(self._values)
        return self._values

    def unread(self) -> list[str]:
        unread = (name for name in self._values if name not in self._read)
        return [name for name in unread if self._values[name] not in ("", [])]
