"""Counts the rows' errors and notes as they are written, for the lines that end a run."""

from collections import Counter
from pathlib import Path
from typing import NamedTuple

from scorer.dataset.assignment import Assignment, Scoring
from scorer.dataset.confusion import Confusion
from scorer.reader.rows import Row

_ERRORS_SHOWN = 5


class RunSummary(NamedTuple):
    errors: int
    lines: list[str]  # for the user


class Tally:
    def __init__(self, assignment: Assignment, confusion: Confusion | None) -> None:
        self.may_pass = 0  # errors that are not their rows' fault
        self._assignment, self._confusion = assignment, confusion
        self._rows = self._errors = 0
        self._shown: list[str] = []
        self._notes = Counter[str]()
        self._firsts: dict[str, str] = {}

    def add(self, row: Row, scoring: Scoring) -> None:
        self._rows += 1
        if self._confusion:
            self._confusion.add(row, scoring)
        self.may_pass += scoring.may_pass
        if error := scoring.columns[self._assignment.error_column]:
            self._errors += 1
            if len(self._shown) < _ERRORS_SHOWN:
                self._shown.append(f"{row.place}: {error}" if row.columns else error)
        for note in scoring.notes:
            self._notes[note] += 1
            self._firsts.setdefault(note, row.place)

    def summary(self, output: Path) -> RunSummary:
        total = f"of {self._rows:,} rows"
        lines = [
            f"{n:,} {total} {what}. The first is {self._firsts[what]}."
            for what, n in self._notes.items()
        ]
        ending = f'; the others have their cause in "{self._assignment.error_column}"'
        ending += f", and the same command tries {self.may_pass:,} again" * bool(self.may_pass)
        scored = f"{output} has scores for {self._rows - self._errors:,} {total}"
        lines += [*self._shown, f"{scored}{ending * bool(self._errors)}."]
        return RunSummary(
            self._errors, lines + (self._confusion.lines() if self._confusion else [])
        )
