"""The reference's scores so far, kept in SQLite so that an interrupted run can resume."""

import sqlite3
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from scorer.compare.divergence import Array
from scorer.errors import ScorerError

_PARTS = "FROM parts WHERE run = ? AND kind = ?"
_CURES = {
    sqlite3.SQLITE_BUSY: "another run is writing this reference",
    sqlite3.SQLITE_FULL: "free some space, and run the same command again",
}


def path_beside(reference: Path) -> Path:
    return reference.with_name(f"{reference.name}.partial")


@contextmanager
def opened(path: Path) -> Iterator[sqlite3.Connection]:
    """Locks the file against other runs, and removes it when the block succeeds."""
    try:
        with closing(sqlite3.connect(path, timeout=0, isolation_level=None)) as database:
            database.executescript(
                "PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE; CREATE TABLE IF NOT EXISTS "
                "parts (run, kind, number, data, PRIMARY KEY (run, kind, number)); COMMIT"
            )
            yield database
    except sqlite3.Error as error:
        cure = _CURES.get(error.sqlite_errorcode, "delete it to start again")
        raise ScorerError(f"{path}: {error}; {cure}") from None
    path.unlink()


def complete(
    database: sqlite3.Connection, run: str, kind: str, compute: Callable[[int], Iterable[Array]]
) -> None:
    """Saves the parts of `compute(n)`, which must skip the n parts that are saved already."""
    key = run, kind  # `run` keeps apart the scores of other inputs that were left in this file
    (done,) = database.execute(f"SELECT count(*) {_PARTS}", key).fetchone()
    for number, part in enumerate(compute(done), done):
        database.execute("INSERT INTO parts VALUES (?, ?, ?, ?)", (*key, number, part.tobytes()))


def parts(database: sqlite3.Connection, run: str, kind: str) -> Iterator[bytes]:
    rows = database.execute(f"SELECT data {_PARTS} ORDER BY number", (run, kind))
    return (data for (data,) in rows)
