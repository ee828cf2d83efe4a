"""The scores of a run so far, in a SQLite file beside its output, so that it can resume.

Once the output is written the scores are dropped. What remains says which run made the output, so
running the same command again does nothing, and another command does not replace it by accident.
"""

import hashlib
import json
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from scorer.dataset.scoring import Scoring
from scorer.errors import InputError, ScorerError

_VERSION = 1
# With a write-ahead log, saving a row waits for no disk, and a crash loses only the last rows.
_SET_UP = """
    PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;
    BEGIN EXCLUSIVE;
    CREATE TABLE IF NOT EXISTS facts (name PRIMARY KEY, value);
    CREATE TABLE IF NOT EXISTS scores (number INTEGER PRIMARY KEY, scoring);
    COMMIT;
"""
_CURES = {
    sqlite3.SQLITE_BUSY: "another run is writing this output",
    sqlite3.SQLITE_FULL: "free some space, and run the same command again",
}


class Run(NamedTuple):
    """All that the output depends on."""

    model: str  # its fingerprint
    settings: dict[str, Any]
    input: str  # a digest


class Summary(NamedTuple):
    errors: int
    lines: list[str]  # for the user


def path_beside(output: Path) -> Path:
    """Hidden, so that the output's folder can still be read as a data set."""
    return output.with_name(f".{output.name}.state")


class State:
    def __init__(self, database: sqlite3.Connection, output: Path) -> None:
        self._database, self._output = database, output

    def begin(self, run: Run, overwrites: bool) -> Summary | None:
        """Starts or resumes a run. If it has already written the output, returns its summary."""
        saved, written, exists = self._fact("run"), self._fact("written"), self._output.exists()
        changes = _changes(Run(*saved), Run(*json.loads(json.dumps(run)))) if saved else "no run"
        if not changes and not written:
            if exists and not (overwrites or self._fact("writing")):
                raise already_exists(self._output)
            return None
        if not changes and exists and written["digest"] == _digest(self._output):
            return Summary(*written["summary"])
        has_scores = self._database.execute("SELECT 1 FROM scores LIMIT 1").fetchone()
        if not overwrites and saved and changes and (exists if written else has_scores):
            raise InputError(
                f"{self._output} was {'written' if written else 'begun'} with {changes}; name "
                "another output, or start again with --overwrite"
            )
        if not overwrites and exists:
            raise already_exists(self._output)
        self._replace_all(run=run)
        return None

    def scored(self, count: int) -> bytes:
        """For each row, whether it has been scored."""
        flags = bytearray(count)
        for (number,) in self._database.execute("SELECT number FROM scores"):
            flags[number] = True
        return bytes(flags)

    def add(self, number: int, scoring: Scoring) -> None:
        self._database.execute("REPLACE INTO scores VALUES (?, ?)", (number, json.dumps(scoring)))

    def scorings(self) -> Iterator[Scoring]:
        for (scoring,) in self._database.execute("SELECT scoring FROM scores ORDER BY number"):
            yield Scoring(*json.loads(scoring))

    def note_writing(self) -> None:
        """From now on an output that exists may be this run's own."""
        self._database.execute("REPLACE INTO facts VALUES ('writing', 'true')")

    def finish(self, summary: Summary) -> None:
        written = {"digest": _digest(self._output), "summary": summary}
        self._replace_all(run=self._fact("run"), written=written)

    def _fact(self, name: str) -> Any:
        found = self._database.execute("SELECT value FROM facts WHERE name = ?", [name]).fetchone()
        return json.loads(found[0]) if found else None

    def _replace_all(self, **facts: object) -> None:
        for statement in ("BEGIN", "DELETE FROM scores", "DELETE FROM facts"):
            self._database.execute(statement)
        values = ((name, json.dumps(value)) for name, value in facts.items())
        self._database.executemany("INSERT INTO facts VALUES (?, ?)", values)
        for statement in (f"PRAGMA user_version = {_VERSION}", "COMMIT", "VACUUM"):
            self._database.execute(statement)


@contextmanager
def opened(output: Path) -> Iterator[State]:
    """Locks the file against other runs."""
    path = path_beside(output)
    try:
        with closing(sqlite3.connect(path, timeout=0, isolation_level=None)) as database:
            (version,) = database.execute("PRAGMA user_version").fetchone()
            if version not in (0, _VERSION):
                reason = f"{path} has version {version}, and this scoreproxy reads {_VERSION}"
                raise InputError(f"{reason}; upgrade it, or delete that file to start again")
            database.executescript(_SET_UP)
            yield State(database, output)
    except sqlite3.Error as error:
        cure = _CURES.get(error.sqlite_errorcode, "delete it to start again")
        raise ScorerError(f"{path}: {error}; {cure}") from None


def already_exists(output: Path) -> InputError:
    return InputError(f"{output} already exists; name another output, or pass --overwrite")


def _changes(saved: Run, now: Run) -> str:
    names = (
        n for n in saved.settings | now.settings if saved.settings.get(n) != now.settings.get(n)
    )
    if saved.input != now.input:
        return "another input"
    if changed := ", ".join(names):  # some of these change the fingerprint too
        return f"other settings ({changed})"
    return "" if saved.model == now.model else f"another model ({saved.model}, not {now.model})"


def _digest(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
