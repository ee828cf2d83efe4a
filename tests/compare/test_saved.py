"""Saved references and `--json`: those of the releases, damaged ones, and resumed ones.

`release/compare` holds the reference.zip and results.json that release 50deb6f wrote for the inputs
beside them. Release 387b14d wrote those that end in -2, for own_after and a window of chats.jsonl.
"""

import io
import json
import os
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

from scorer import InputError
from support import small_models
from support.compare import compare
from support.texts import STORY

RELEASE = Path(__file__).parents[1] / "release" / "compare"
SAVED, RESULTS = RELEASE / "reference.zip", RELEASE / "results.json"
INPUTS = ["--text", RELEASE / "texts", "--chats", RELEASE / "chats.jsonl", "--context", 34]
INPUTS += ["--tasks", "own_counting", "--include_path", RELEASE / "tasks", "--limit", 0.75]
# With an F32 cache, another CPU's rounding changes the scores only in their last digits.
SETTINGS = ["--settings", "threads=1,cache_type=f32"]


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return small_models.write(tmp_path_factory.mktemp("models"))


def candidates(folder):
    adapted = f"{folder / 'base.gguf'}:lora={folder / 'lora.gguf'}:0.5"
    steered = f"{adapted},control_vector={folder / 'control.gguf'}"
    return [folder / "near.gguf", folder / "far.gguf", steered]


def assert_keeps(now, then, tolerance, place="results"):
    """An object may gain fields. Every other value stays, and a float may move by rounding."""
    if isinstance(then, dict):
        assert then.keys() <= now.keys(), place
        for key, member in then.items():
            assert_keeps(now[key], member, tolerance, f"{place}.{key}")
    elif isinstance(then, list):
        assert len(now) == len(then), place
        for index, member in enumerate(then):
            assert_keeps(now[index], member, tolerance, f"{place}.{index}")
    elif isinstance(then, float):
        assert now == pytest.approx(then, rel=tolerance, abs=1e-7), place
    else:
        assert now == then, place


def results_in(path, then=False):
    """Without the binding's version and the sentences. The releases counted first predictions in
    KL, so of their KL figures only the one without those is left."""
    results = json.loads(path.read_bytes())
    for part in (results, results["reference"]):
        assert isinstance(part.pop("llama_cpp_python"), str)
    for name in ("notes", "findings", "pairs"):
        assert isinstance(results.pop(name), list)
    for candidate in results["candidates"] if then else ():
        candidate["kl"] = {"mean": candidate["kl_without_first"]}
        del candidate["kl_percentiles"], candidate.get("kl_by_position", [])[:1]
        for file in candidate["files"]:
            del file["kl"]
    return results


@pytest.mark.quick
@pytest.mark.parametrize("suffix", ["", "-2"], ids=["version 1", "version 2"])
def test_a_reference_that_a_release_saved_gives_its_figures(small, tmp_path, suffix):
    then = results_in(RELEASE / f"results{suffix}.json", then=True)
    words = [RELEASE / f"reference{suffix}.zip", *candidates(small)[: len(then["candidates"])]]
    assert compare(*words, *SETTINGS, "--json", tmp_path / "out.json").status == 0
    assert_keeps(now := results_in(tmp_path / "out.json"), then, 1e-3)
    assert now["candidates"][0]["tokenizer"]["checked"][:2] == ["tokens", "flags"]
    assert not now["candidates"][0]["tokenizer"]["differences"]
    assert now["noise_floor"]["is_upper_bound"] if suffix else now["noise_floor"] is None


def test_the_releases_command_gives_its_results_and_saves_the_same_reference(small, tmp_path):
    outputs = ["--json", tmp_path / "out.json", "--save-reference", tmp_path / "new.zip"]
    done = compare(small / "base.gguf", *candidates(small), *INPUTS, *SETTINGS, *outputs)
    assert done.status == 0
    # On another CPU, rounding can move a sketch's sample to a neighbouring token.
    assert_keeps(results_in(tmp_path / "out.json"), results_in(RESULTS, then=True), 0.02)
    with np.load(tmp_path / "new.zip") as now, np.load(SAVED) as then:
        header = json.loads(now["header.json"])
        # The release saved null for add_bos, and each candidate then followed its own flag.
        changed = {"version": 3, "add_bos": True, "llama_cpp_python": header["llama_cpp_python"]}
        assert_keeps(header, json.loads(then["header.json"]) | changed, 0)
        assert_keeps(*(json.loads(saved["tasks.json"]) for saved in (now, then)), 0)
        for name in set(then.files) - {"header.json", "tasks.json", "answers", "sketches"}:
            np.testing.assert_array_equal(now[name], then[name], name, strict=True)
        np.testing.assert_allclose(now["answers"], then["answers"], 1e-4)
        assert now["sketches"].dtype == then["sketches"].dtype
        assert np.mean(now["sketches"]["ids"] == then["sketches"]["ids"]) > 0.95


@pytest.mark.quick
def test_a_saved_reference_takes_no_other_inputs():
    with pytest.raises(InputError, match="drop --text"):
        compare(SAVED, "near.gguf", "--text", RELEASE / "texts")


def _array(change):
    def rewrite(data):
        stream = io.BytesIO()
        np.save(stream, change(np.load(io.BytesIO(data))))
        return stream.getvalue()

    return rewrite


def _with(field, value):
    def change(records):
        records[field][-1] = value
        return records

    return _array(change)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("member", "rewrite", "message"),
    [
        ("header.json", lambda d: d.replace(b'"version": 1', b'"version": 4'), "version 4"),
        ("header.json", lambda d: b"[]", "another format"),
        ("tasks.json", lambda d: b"[]", "answers has the wrong length"),
        ("tokens.npy", _array(lambda a: a.astype(object)), "tokens has the wrong type"),
        ("tokens.npy", _array(lambda a: a + 1000), "outside the vocabulary"),
        ("tokens.npy", lambda d: d[:-4], "tokens has the wrong length"),
        ("scored.npy", _array(np.ones_like), "scores the wrong tokens"),
        ("pieces.npy", _array(lambda a: a[1:]), "pieces has the wrong length"),
        ("windows.npy", _with("length", 10**9), "has the wrong length"),
        ("windows.npy", _with("length", -5), "fewer than two tokens"),
        ("windows.npy", _with("file", 7), "file list is wrong"),
        ("sketches.npy", _array(lambda a: a[1:]), "sketches has the wrong length"),
        ("sketches.npy", _with("ids", -1), "not a probability distribution"),
        ("sketches.npy", _with("logprobs", np.nan), "not a probability distribution"),
        ("sketches.npy", _with("tail_mass", 0), "not a probability distribution"),
        ("answers.npy", _array(np.abs), "not a log-probability"),
        ("answers.npy", None, "answers.npy"),
    ],
)
def test_a_saved_reference_is_checked_when_it_is_opened(tmp_path, member, rewrite, message):
    path = tmp_path / "changed.zip"
    with zipfile.ZipFile(SAVED) as old, zipfile.ZipFile(path, "w") as new:
        for name in old.namelist():
            if name != member:
                new.writestr(name, old.read(name))
            elif rewrite:
                new.writestr(name, rewrite(old.read(name)))
    with pytest.raises(InputError, match=f"changed.zip.*{message}"):
        compare(path, "near.gguf")


@pytest.mark.quick
def test_an_archive_that_unpacks_to_too_much_is_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "bomb.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("header.json", b" " * 80_000_000)
    with pytest.raises(InputError, match="unpacks to too much"):
        compare(tmp_path / "bomb.zip", "near.gguf")


@pytest.mark.quick
def test_a_download_that_is_cut_short_or_has_a_wrong_byte_is_refused(tmp_path):
    data, path = SAVED.read_bytes(), tmp_path / "damaged.zip"
    middle = len(data) // 2
    for damaged in (data[:middle], data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :]):
        path.write_bytes(damaged)
        with pytest.raises(InputError, match=r"damaged\.zip is damaged"):
            compare(path, "near.gguf")


def test_an_interrupted_run_resumes_to_the_same_file(small, tmp_path):
    (tmp_path / "text").write_text(STORY * 14)
    words = [small / "base.gguf", *SETTINGS, "--text", tmp_path / "text", "--save-reference"]
    process = subprocess.Popen(
        [sys.executable, "-m", "scorer.compare", *words, tmp_path / "resumed"],
        stderr=subprocess.PIPE,
        env=os.environ | {"TQDM_MININTERVAL": "0"},
    )
    progress = b""
    while b" 511/" not in progress:
        progress += (part := process.stderr.read1())
        assert part, progress
    process.send_signal(signal.SIGTERM)
    assert b"the same command resumes it" in process.communicate()[1]
    assert process.returncode == 130
    assert {path.name for path in tmp_path.iterdir()} == {"text", "resumed.partial"}

    assert "Resuming after " in compare(*words, tmp_path / "resumed").progress
    compare(*words, tmp_path / "whole")
    assert (tmp_path / "resumed").read_bytes() == (tmp_path / "whole").read_bytes()
    assert {path.name for path in tmp_path.iterdir()} == {"text", "resumed", "whole"}
    assert "already holds this reference" in compare(*words, tmp_path / "whole").progress


def test_a_reference_of_another_model_is_replaced_only_with_overwrite(small, tmp_path):
    before = (path := tmp_path / "k.zip").write_bytes(SAVED.read_bytes())
    words = [small / "far.gguf", *SETTINGS, "--text", RELEASE / "texts", "--save-reference", path]
    with pytest.raises(InputError, match=r"k\.zip already exists"):
        compare(*words)
    assert [file.stat().st_size for file in tmp_path.iterdir()] == [before]
    assert compare(*words, "--overwrite").status == 0 and path.stat().st_size != before
