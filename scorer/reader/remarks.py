"""Counts whatever is left out of one file, so that nothing is dropped without a word."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from scorer.errors import InputError
from scorer.reader.files import InputFile
from scorer.reader.rows import Row

_MOST_FIELDS = 12


class Remarks:
    """`noun` is what the file's rows are called, such as "chats"."""

    def __init__(self, file: InputFile, noun: str, skips_bad_rows: bool = False) -> None:
        self.file = file
        self.rows = 0  # read so far
        self._noun, self._skips = noun, skips_bad_rows
        self._counts = Counter[str]()
        self._firsts: dict[str, str] = {}
        self._unread: dict[str, None] = {}

    def readable(self, rows: Iterable[Row]) -> Iterator[Row]:
        for row in rows:
            self.rows += 1
            if isinstance(row.value, InputError):
                self._refuse(row.place, row.value)
            else:
                yield row

    @contextmanager
    def checking(self, place: str) -> Iterator[None]:
        """An input error in this block is that row's. It ends the run, or only the block."""
        try:
            yield
        except InputError as error:
            self._refuse(place, error)

    def count(self, what: str, place: str = "") -> None:
        """`what` ends a sentence that starts like "2 of 9 chats"."""
        self._counts[what] += 1
        self._firsts.setdefault(what, place)

    def note_unread(self, fields: Iterable[str]) -> None:
        if len(self._unread) <= _MOST_FIELDS:
            self._unread |= dict.fromkeys(fields)

    def sentences(self) -> list[str]:
        found = []
        for what, count in sorted(self._counts.items(), key=lambda item: not self._firsts[item[0]]):
            first = f" The first is {place}." if (place := self._firsts[what]) else ""
            found.append(f"{count:,} of {self.rows:,} {self._noun} {what}.{first}")
        if names := [ascii(name)[1:-1] for name in self._unread]:
            more = " and more" if len(names) > _MOST_FIELDS else ""
            found.append(f"These fields are not read: {', '.join(names[:_MOST_FIELDS])}{more}.")
        return found

    def notes(self) -> list[str]:
        return [f"{self.file.name}: {sentence}" for sentence in self.sentences()]

    def _refuse(self, place: str, error: InputError) -> None:
        if not self._skips:
            cure = "; --skip-bad-rows leaves such rows out" if self.rows > 1 else ""
            raise InputError(f"{self.file.path}, {place}: {error}{cure}") from None
        self.count("cannot be read or rendered, and are skipped", f"{place}: {error}")
