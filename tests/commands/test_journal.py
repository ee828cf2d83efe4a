"""The journal, and the state of a scoreproxy-score run that release 387b14d left unfinished."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from scorer import InputError, ScorerError
from scorer.commands import journal
from scorer.commands.journal import Run
from support import small_models
from support.datasets import load, score

pytestmark = pytest.mark.quick

RELEASE = Path(__file__).parents[1] / "release" / "score"
RUN = Run("sp-1", {"window": None}, "digest")


@pytest.fixture
def saved(tmp_path):
    with journal.opened(tmp_path / "journal") as opened:
        opened.begin(RUN, tmp_path / "out.csv", False)
        yield opened


@pytest.mark.parametrize("is_written", [False, True])
@pytest.mark.parametrize(
    ("other", "phrase"),
    [
        (RUN._replace(model="sp-2"), "another model"),
        (RUN._replace(settings={"window": 8}), r"other settings \(window\)"),
        (RUN._replace(input="other"), "another input"),
    ],
)
def test_only_the_same_run_resumes(saved, tmp_path, other, phrase, is_written):
    output = tmp_path / "out.csv"
    saved.add(1, "score")
    if is_written:
        output.write_text("rows")
        saved.finish(output, ["done"])
    with pytest.raises(InputError, match=phrase):
        saved.begin(other, output, False)
    assert saved.begin(RUN, output, False) == (["done"] if is_written else None)
    assert [*saved.numbers()] == [1] * (not is_written)
    assert saved.begin(RUN, output, True) is None and not [*saved.numbers()]


def test_an_output_that_was_edited_is_kept_and_one_that_was_deleted_is_made_again(saved, tmp_path):
    (output := tmp_path / "out.csv").write_text("rows")
    saved.finish(output, ["done"])
    output.write_text("edited")
    with pytest.raises(InputError, match="already exists"):
        saved.begin(RUN, output, False)
    output.unlink()
    assert saved.begin(RUN._replace(model="sp-2"), output, False) is None


def test_a_run_replaces_only_an_output_that_it_was_allowed_to(saved, tmp_path):
    (output := tmp_path / "out.csv").write_text("rows")
    for step in (lambda: saved.begin(RUN, output, False), lambda: saved.note_writing(output)):
        with pytest.raises(InputError, match="already exists"):
            step()
    saved.begin(RUN, output, True)
    saved.add(0, "score")
    assert saved.begin(RUN, output, False) is None and saved.get(0) == "score"


def test_a_journal_that_is_in_use_newer_or_damaged_is_refused(tmp_path):
    with journal.opened(path := tmp_path / "journal"):
        with pytest.raises(ScorerError, match="another run is writing"), journal.opened(path):
            pass
    with closing(sqlite3.connect(path)) as database:
        database.execute("PRAGMA user_version = 3")
    with pytest.raises(InputError, match="has version 3"), journal.opened(path):
        pass
    path.write_text("not a database, " * 20)
    with pytest.raises(ScorerError, match="delete it"), journal.opened(path):
        pass


def test_a_run_that_the_release_left_unfinished_resumes(tmp_path):
    """It was interrupted after three rows, and scored.jsonl is what it wrote when it resumed."""
    shutil.copy(RELEASE / "unfinished.state", tmp_path / ".out.jsonl.state")
    words = [small_models.write(tmp_path) / "base.gguf", RELEASE / "rows.jsonl"]
    done = score(*words, "-o", tmp_path / "out.jsonl", "--settings", "threads=1,cache_type=f32")
    assert done.status == 0 and "Resuming after 3 of 6 rows" in done.said
    now, then = (load(path) for path in (tmp_path / "out.jsonl", RELEASE / "scored.jsonl"))
    assert [row["text"] for row in now] == [row["text"] for row in then]
    assert [row["logprob"] for row in now] == pytest.approx([row["logprob"] for row in then], 1e-4)
