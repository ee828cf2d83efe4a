"""A file's lines, one at a time, with a look ahead and a limit on their length."""

import io
from collections import deque
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Self

from scorer.reader import files


class Lines:
    """Each keeps its line end. `head` is the text that has already been read from `rest`."""

    def __init__(self, path: Path, head: str, rest: IO[str]) -> None:
        self.path = path
        self.number = 0  # of the last line that was taken
        self._rest, self._ahead = rest, deque(io.StringIO(head, newline=""))
        if self._ahead:
            last = self._ahead.pop()
            self._ahead.extend(io.StringIO(self._read(last), newline=""))

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        if not (line := self._ahead.popleft() if self._ahead else self._read()):
            raise StopIteration
        self.number += 1
        return line

    def peek(self, characters: int) -> list[str]:
        """The next lines, with at least this many characters unless the file ends first."""
        size = sum(map(len, self._ahead))
        while size < characters and (line := self._read()):
            self._ahead.append(line)
            size += len(line)
        return list(self._ahead)

    def put_back(self, lines: Sequence[str]) -> None:
        self._ahead.extendleft(reversed(lines))
        self.number -= len(lines)

    def _read(self, start: str = "") -> str:
        line = self._rest.readline(files.ROW_LIMIT + 1)
        if len(line) + len(start) * (not start.endswith("\n")) > files.ROW_LIMIT:
            number = self.number + len(self._ahead) + 1 + start.endswith("\n")
            raise files.too_long(f"{self.path}, line {number}")
        return start + line
