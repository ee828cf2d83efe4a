"""The reference's scores so far, kept on disk so that an interrupted run resumes."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from scorer.errors import ScorerError


class Journal:
    """Numbered parts of each kind. Those of a run with other inputs are kept apart by `run`."""

    def __init__(self, database: sqlite3.Connection, run: str) -> None:
        self._database, self._run = database, run

    def count(self, kind: str) -> int:
        query = "SELECT count(*) FROM parts WHERE run = ? AND kind = ?"
        return int(self._database.execute(query, (self._run, kind)).fetchone()[0])

    def add(self, kind: str, number: int, data: bytes) -> None:
        row = (self._run, kind, number, data)
        self._database.execute("INSERT INTO parts VALUES (?, ?, ?, ?)", row)

    def parts(self, kind: str) -> Iterator[bytes]:
        query = "SELECT data FROM parts WHERE run = ? AND kind = ? ORDER BY number"
        return (data for (data,) in self._database.execute(query, (self._run, kind)))


@contextmanager
def journal(path: Path, run: str) -> Iterator[Journal]:
    """The file is removed when the block succeeds."""
    try:
        with closing(sqlite3.connect(path, timeout=0, isolation_level=None)) as database:
            database.executescript(
                "PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE; CREATE TABLE IF NOT EXISTS "
                "parts (run, kind, number, data, PRIMARY KEY (run, kind, number)); COMMIT"
            )
            yield Journal(database, run)
    except sqlite3.Error as error:
        cure = {
            sqlite3.SQLITE_BUSY: "another run is writing this reference",
            sqlite3.SQLITE_FULL: "free some space, and run the same command again",
        }.get(error.sqlite_errorcode, "delete it to start again")
        raise ScorerError(f"{path}: {error}; {cure}") from None
    path.unlink()
