"""What a run scores in each row, and the columns that it adds."""

import hashlib
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from scorer.dataset.options import Options
from scorer.errors import InputError, ScorerError
from scorer.reader.fields import Fields

# What is scored in one row, or why nothing can be.
Content = list[Any] | InputError
Columns = dict[str, Any]


class Scoring(NamedTuple):
    """The result of one row, as the journal holds it."""

    columns: Columns  # what was measured, and the error
    notes: list[str]  # each ends a sentence that starts like "2 of 9 rows"
    digest: str  # of the content that was scored
    may_pass: bool = False  # the error is not the row's fault, so it is worth another try


def digest_of(content: Content) -> str:
    return hashlib.blake2b(ascii(content).encode(), digest_size=8).hexdigest()


@dataclass(frozen=True)
class Assignment(ABC):
    options: Options

    @property
    @abstractmethod
    def added(self) -> dict[str, str]:
        """The name of each new column, with what it measures."""

    @property
    @abstractmethod
    def is_chat(self) -> bool: ...

    @abstractmethod
    def _examples(self, fields: Fields) -> list[Any]: ...

    @property
    def needs_leading_spaces(self) -> bool:
        """Whether a score depends on a space at the start of a cell."""
        return False

    def has_images(self, content: Content) -> bool:
        return False

    @property
    def error_column(self) -> str:
        return f"{self.options.prefix}error"

    @property
    def caveat_column(self) -> str:
        return f"{self.options.prefix}caveat"

    def content(
        self,
        row: Columns | InputError,
        unread: dict[str, None] | None = None,
        folder: Path | None = None,
    ) -> Content:
        """The names of the row's fields that play no part are added to `unread`."""
        if isinstance(row, InputError):
            return row
        fields = Fields(row, folder)
        try:
            found = self._examples(fields)
        except InputError as error:
            return error.with_traceback(None)
        if unread is not None:
            unread |= dict.fromkeys(fields.unread())
        return found

    def output(self, scoring: Scoring) -> list[Columns]:
        """The new columns of each row that comes out for one that went in."""
        caveat = "; ".join(note.removeprefix("have ") for note in scoring.notes) or None
        rows = self._expanded(scoring.columns | {self.caveat_column: caveat})
        return [{name: row.get(name) for name in self.added} for row in rows]

    def _expanded(self, columns: Columns) -> list[Columns]:
        return [columns]

    def failed(self, content: Content, error: ScorerError, side: str = "") -> Scoring:
        reason = error.reason if isinstance(error, InputError) else str(error)
        message = (side + reason).encode(errors="backslashreplace").decode()
        may_pass = not isinstance(error, InputError)
        return Scoring({self.error_column: message}, [], digest_of(content), may_pass)
