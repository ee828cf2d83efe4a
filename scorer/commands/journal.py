"""The scores of a run so far, in a SQLite file, so that the run can resume.

A journal holds facts, which are JSON, and scores, each under a number that the command chooses.
The fact `run` says what the scores depend on, so that those of two runs are never mixed.
"""

import json
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from scorer.commands import outputs
from scorer.errors import InputError, ScorerError

_VERSION = 2  # since 2, the score of a row names the content that it belongs to
# With a write-ahead log, saving a score waits for no disk, and a crash loses only the last ones.
_SET_UP = """
    PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;
    BEGIN EXCLUSIVE;
    CREATE TABLE IF NOT EXISTS facts (name PRIMARY KEY, value);
    CREATE TABLE IF NOT EXISTS scores (number INTEGER PRIMARY KEY, scoring);
    COMMIT;
"""
_CURES = {
    sqlite3.SQLITE_BUSY: "another run is writing it",
    **dict.fromkeys((sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB), "delete it to start again"),
}
_NO_ROOM = "if the disk is full, free some space and run the same command again"


class Run(NamedTuple):
    """All that the scores depend on."""

    model: str  # its fingerprint
    settings: dict[str, Any]
    input: str  # a digest

    def changes_from(self, saved: "Run") -> str:
        now = json.loads(json.dumps(self.settings))
        names = (name for name in saved.settings | now if saved.settings.get(name) != now.get(name))
        if saved.input != self.input:
            return "another input"
        if changed := ", ".join(names):  # some of these change the fingerprint too
            return f"other settings ({changed})"
        return f"another model ({saved.model}, not {self.model})" * (saved.model != self.model)


class Journal:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._execute = database.execute

    @property
    def version(self) -> int:
        return int(self._execute("PRAGMA user_version").fetchone()[0])

    def upgrade(self, scores: Iterable[tuple[int, str]]) -> None:
        """Replaces all scores at once by these, which may be made from them."""
        self._execute("BEGIN")
        self._execute("CREATE TABLE upgraded (number INTEGER PRIMARY KEY, scoring)")
        for score in scores:
            self._execute("INSERT INTO upgraded VALUES (?, ?)", score)
        for statement in ("DROP TABLE scores", "ALTER TABLE upgraded RENAME TO scores"):
            self._execute(statement)
        for statement in (f"PRAGMA user_version = {_VERSION}", "COMMIT"):
            self._execute(statement)

    def begin(self, run: Run, output: Path, overwrites: bool) -> Any:
        """Starts or resumes a run. If it has written `output`, returns what `finish` was given."""
        saved, written, exists = self.fact("run"), self.fact("written"), output.exists()
        if not overwrites:
            changes = saved and run.changes_from(Run(*saved))
            if changes and (exists if written else next(self.numbers(), None) is not None):
                raise InputError(
                    f"{output} was {'written' if written else 'begun'} with {changes}; name "
                    "another output, or start again with --overwrite"
                )
            is_ours = bool(written and exists and written["digest"] == outputs.digest(output))
            if is_ours and written["summary"] is not None:
                return written["summary"]
            if not is_ours and (changes or written or not self.fact("writing")):
                outputs.require_free(output)
            if saved and not changes and next(self.numbers(), None) is not None:
                if written:
                    self.note("written", None)
                return None
        self.restart(run=run, writing=exists)
        return None

    def finish(self, output: Path, summary: object) -> None:
        """Drops the scores. What remains tells the same command that there is nothing to do.

        With no summary the scores stay, and the same command goes on to complete its output.
        """
        written = {"digest": outputs.digest(output), "summary": summary}
        if summary is None:
            return self.note("written", written)
        return self.restart(run=self.fact("run"), written=written)

    def note_writing(self, output: Path) -> None:
        """From now on an output that exists may be this run's own."""
        if not self.fact("writing"):
            outputs.require_free(output)  # it may have appeared during the run
        self.note("writing", True)

    def add(self, number: int, score: str | bytes) -> None:
        self._execute("REPLACE INTO scores VALUES (?, ?)", (number, score))

    def get(self, number: int) -> Any:
        found = self._execute("SELECT scoring FROM scores WHERE number = ?", [number]).fetchone()
        return found and found[0]

    def numbers(self) -> Iterator[int]:
        return (number for (number,) in self._execute("SELECT number FROM scores"))

    def scores(self) -> Iterator[Any]:
        return (score for (score,) in self._execute("SELECT scoring FROM scores ORDER BY number"))

    def note(self, name: str, value: object) -> None:
        self._execute("REPLACE INTO facts VALUES (?, ?)", (name, json.dumps(value)))

    def fact(self, name: str) -> Any:
        found = self._execute("SELECT value FROM facts WHERE name = ?", [name]).fetchone()
        return found and json.loads(found[0])

    def restart(self, **facts: object) -> None:
        for statement in ("BEGIN", "DELETE FROM scores", "DELETE FROM facts"):
            self._execute(statement)
        for name, value in facts.items():
            self.note(name, value)
        for statement in (f"PRAGMA user_version = {_VERSION}", "COMMIT", "VACUUM"):
            self._execute(statement)


@contextmanager
def opened(path: Path) -> Iterator[Journal]:
    """Locks the file against other runs."""
    try:
        with closing(sqlite3.connect(path, timeout=0, isolation_level=None)) as database:
            (version,) = database.execute("PRAGMA user_version").fetchone()
            if version not in range(_VERSION + 1):
                reason = f"{path} has version {version}, and this scoreproxy reads {_VERSION}"
                raise InputError(f"{reason}; upgrade it, or delete that file to start again")
            database.executescript(_SET_UP)
            yield Journal(database)
    except sqlite3.Error as error:
        cure = _CURES.get(error.sqlite_errorcode & 0xFF, _NO_ROOM)
        raise ScorerError(f"{path}: {error}; {cure}") from None
    except KeyboardInterrupt as interruption:
        interruption.add_note("the same command resumes it, if it has no --overwrite")
        raise
