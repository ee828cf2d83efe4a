"""A row's fields, found by name in any case, with a record of those that were never read."""

from typing import Any


class Fields:
    def __init__(self, row: dict[str, Any]) -> None:
        # Arrow gives every row every column, and fills those that a row lacks with null.
        self._values = {name: value for name, value in row.items() if value is not None}
        self._names = {name.lower(): name for name in self._values}
        self._read: set[str] = set()

    def __contains__(self, name: str) -> bool:
        return name.lower() in self._names

    def take(self, *names: str) -> Any:
        """The value of the first of these fields that the row has, or None."""
        for name in names:
            if (own := name if name in self._values else self._names.get(name.lower())) is not None:
                self._read.add(own)
                return self._values[own]
        return None

    def unread(self) -> list[str]:
        return [n for n, value in self._values.items() if n not in self._read and value != ""]

    def listed(self) -> str:
        """For an error about a row that has none of the expected fields."""
        names = ", ".join(ascii(name[:40]) for name in list(self._values)[:12])
        return f"this row has {names or 'no fields'}"
