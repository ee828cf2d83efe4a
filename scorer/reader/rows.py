"""What every container gives: rows, each with its place in the file."""

from pathlib import Path
from typing import Any, NamedTuple

from scorer.errors import InputError


class Row(NamedTuple):
    place: str  # such as "line 3"; empty for a plain text file, which is one row
    value: dict[str, Any] | InputError  # an error if this row cannot be read, and later ones can
    origin: tuple[Any, int] | None = None  # its Arrow batch and index, which keep every type exact
    folder: Path | None = None  # of its file, where the paths of its images may start

    @property
    def columns(self) -> dict[str, Any]:
        return self.value if isinstance(self.value, dict) else {}


def is_message(value: object) -> bool:
    return isinstance(value, dict) and ("role" in value or "from" in value)


def numbered_names(count: int) -> list[str]:
    """For a table with no header."""
    return [f"column_{number}" for number in range(1, count + 1)]
