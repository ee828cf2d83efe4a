"""A run can be trusted: whatever happens during it, it ends in the right scores or in an error."""

import json
import resource
import shutil
import sqlite3
from contextlib import closing

import pytest

from scorer import InputError, ScorerError
from scorer.commands import journal
from scorer.dataset import command, reading, scoring
from scorer.errors import Crashed
from support import small_models
from support.datasets import load, save, score

pytestmark = pytest.mark.quick

ROWS = [{"text": f"the ferry left at {n}"} for n in range(6)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return small_models.write(tmp_path_factory.mktemp("models")) / "base.gguf"


@pytest.fixture(scope="module")
def right(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("right")
    score(model, save(folder / "in.jsonl", ROWS), "-o", folder / "out.jsonl")
    return load(folder / "out.jsonl")


@pytest.mark.parametrize(
    ("step", "meanwhile", "kept"),
    [
        ("unscored", [*ROWS[:4], {"text": "other"}, {"text": "words"}], 4),
        ("unscored", ROWS[:3], 3),
        ("survey", ROWS[:3], 3),
    ],
    ids=["edited", "shrunk", "shrunk at the start"],
)
def test_an_input_that_changes_and_is_restored(
    model, right, tmp_path, monkeypatch, step, meanwhile, kept
):
    source, output = save(tmp_path / "in.jsonl", ROWS), tmp_path / "out.jsonl"
    real = getattr(reading, step)

    def disturbed(*arguments):
        save(source, meanwhile)
        found = real(*arguments) if step == "survey" else list(real(*arguments))
        save(source, ROWS)
        return found

    with monkeypatch.context() as patch:
        patch.setattr(reading, step, disturbed)
        with pytest.raises(InputError, match="the input changed"):
            score(model, source, "-o", output)
    assert not output.exists()
    assert f"Resuming after {kept} of 6" in score(model, source, "-o", output).said
    assert load(output) == right


def test_a_passing_failure_is_tried_again_and_only_that(model, right, tmp_path, monkeypatch):
    words = model, save(tmp_path / "in.jsonl", ROWS), "-o", (output := tmp_path / "out.jsonl")
    real = scoring.RowScorer._measured

    def crashing(self, example, *others):
        if example.text.endswith("2"):
            raise Crashed("the scoring process died twice")
        return real(self, example, *others)

    with monkeypatch.context() as patch:
        patch.setattr(scoring.RowScorer, "_measured", crashing)
        assert "the same command tries 1 again" in score(*words).said
    assert "died twice" in load(output)[2]["error"]
    shutil.copy(output, kept := tmp_path / "kept")
    output.write_text("edited")
    with pytest.raises(InputError, match="already exists"):
        score(*words)
    shutil.copy(kept, output)
    again = score(*words)
    assert (again.status, load(output)) == (0, right) and "Resuming after 5 of 6" in again.said
    assert "already complete" in score(*words).said
    assert "6/6" in (anew := score(*words, "--overwrite").said) and "Resuming" not in anew


@pytest.mark.parametrize(
    ("name", "content", "kept"),
    [
        ("in.csv", 'text\r\none\r\n"two\r\nlines"\r\nthree\r\n', [True, False, True]),
        ("in.tsv", 'id\ttext\n1\tone\n2\t"two\n3\tthree"\n', [True, False, False]),
        ("in.txt", json.dumps(ROWS[:3], indent=1), [False] * 3),
    ],
    ids=["CRLF", "quotes", "JSON"],
)
def test_a_score_of_version_1_is_dropped_if_its_row_is_now_read_in_another_way(
    model, tmp_path, monkeypatch, name, content, kept
):
    (source := tmp_path / name).write_bytes(content.encode())
    words = model, source, "-o", (output := tmp_path / "out.jsonl")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(command, "_complete", lambda *_: 1 / 0)
        score(*words)
    old = json.dumps([{"logprob": -1.0, "n_tokens": 1, "perplexity": 2.7, "error": None}, []])
    with closing(sqlite3.connect(command.state_beside(output), isolation_level=None)) as state:
        state.executemany("INSERT INTO scores VALUES (?, ?)", [(n, old) for n in range(3)])
        state.execute("PRAGMA user_version = 1")
    score(*words)
    assert [row["logprob"] == -1 for row in load(output)] == kept
    assert all(row["bits_per_byte"] > 0 for row in load(output))


def test_a_sound_state_on_a_full_disk_is_not_to_be_deleted(tmp_path):
    with journal.opened(path := tmp_path / "state") as saved:
        saved.add(0, "score")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(ScorerError, match="free some space and run the same command") as raised:
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
        try:
            with journal.opened(path) as saved:
                saved.add(1, "score")
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    with journal.opened(path) as saved:
        assert saved.get(0) == "score" and "delete" not in str(raised.value)
