"""How scoreproxy-compare reads its command line, picks its models and guards its outputs."""

from pathlib import Path

import pytest

from scorer import InputError, ScorerError
from scorer.commands import outputs
from scorer.compare import cli
from scorer.compare.inputs import models, selection
from scripts import smollm2
from support.compare import compare

pytestmark = pytest.mark.quick


def parse(*words, shared=None):
    return models.parse(selection.select(list(map(str, words)))[0], shared)


def test_a_model_carries_settings_and_is_named_without_its_folders():
    text = "/x/m.gguf:lora=/y/a.gguf:0.5,tensor-split=3,1:cache_type=q4_0"
    (model,) = parse(text, shared="threads=2,cache_type_k=q8_0")
    assert model.path == Path("/x/m.gguf")
    assert model.name == "m.gguf:lora=a.gguf:0.5,tensor-split=3,1:cache_type=q4_0"
    own = {"lora": {"/y/a.gguf": 0.5}, "tensor_split": "3,1"}
    assert model.arguments == own | {"threads": "2", "cache_type_k": "q4_0", "cache_type_v": "q4_0"}
    names = [model.name for model in parse("a/m.gguf", "b/m.gguf", "c/n.gguf")]
    assert names == ["a/m.gguf", "b/m.gguf", "n.gguf"]


def test_each_kind_of_name_gets_the_settings_that_apply_to_it():
    url = "http://me:hidden@127.0.0.1:8080/:api_key=secret=,name=q4"
    words = ["an-org/repo", "an-org/repo:Q4_K_M:cache_type=q8_0", "llama3.2:1b", "an-org/b", url]
    found = parse(*words, shared="threads=2,rope_freq_base=9")
    assert [model.name for model in found] == [*words[:4], "127.0.0.1:8080:name=q4"]
    assert found[0].arguments == {"threads": "2"} and "rope_freq_base" in found[0].notes[0]
    assert all("rope_freq_base" in model.arguments for model in found[1:4])
    assert found[1].source == "an-org/repo:Q4_K_M"
    assert found[4].arguments == {"api_key": "secret=", "name": "q4"}
    with pytest.raises(InputError, match="not the reference"):
        compare("http://127.0.0.1:1:name=a", "a.gguf")


def test_a_repository_gives_each_model_once_and_names_the_rest(tmp_path):
    (tmp_path / "Q8_0").mkdir()
    kinds = {
        "imatrix_unsloth": {"general.type": "imatrix"},
        "m-imatrix-IQ2_M": {"general.type": "model"},
        "mmproj-F16": {"general.type": "mmproj"},
        "mtp-m": {},
        "tuned": {"general.type": "adapter"},
        **{f"Q8_0/m-0000{n}-of-00002": {} for n in (1, 2)},
    }
    for name, metadata in kinds.items():
        smollm2.write_gguf(tmp_path / f"{name}.gguf", metadata, {})
    smollm2.write_gguf(tmp_path / "vision.gguf", {}, {}, arch="clip")
    by_the_shell = sorted(map(str, tmp_path.rglob("*.gguf")))
    for words in (by_the_shell, [f"{tmp_path}/**/*.gguf"], [str(tmp_path)]):
        given, notes = selection.select(words)
        found = [Path(model.source).stem for model in given]
        assert found == ["m-00001-of-00002", "m-imatrix-IQ2_M"]
        assert all(
            (Path(name).name in " ".join(notes)) != (Path(name).name in found) for name in kinds
        )
        assert "a projector: mmproj-F16.gguf, vision.gguf." in " ".join(notes)
    for name in ("README.md", "m.imatrix", "imatrix_unsloth.dat"):
        (tmp_path / name).write_text("not a GGUF")
    everything, notes = selection.select([f"{tmp_path}/*"])
    assert everything == given and "m.imatrix" in " ".join(notes)
    (alone,), _ = selection.select([f"{by_the_shell[1]}:threads=2"])
    assert alone == (by_the_shell[0], "threads=2")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("a.gguf --text t.txt b.gguf", "name the models before"),
        ("a.gguf b.gguf --apply_chat_template", "needs --tasks"),
        ("a.gguf b.gguf --text t.txt --limit 5", "only to --tasks"),
        ("a.gguf b.gguf --text t.txt --num_fewshot 5", "only to --tasks"),
        ("a.gguf b.gguf --text t.txt --context 1", "at least 2"),
        ("a.gguf b.gguf --chunks 0", "at least 1"),
        ("a.gguf b.gguf --chats c.jsonl --plain", "only to --text"),
    ],
)
def test_a_wrong_command_line_says_what_to_change(capsys, words, message):
    with pytest.raises(SystemExit):
        cli.parse(words.split())
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("a.gguf b.gguf --text . --json input", "already reads"),
        ("a.gguf:chat_template=input b.gguf --json input", "already reads"),
        ("a.gguf b.gguf --settings chat_template=input --markdown link", "already reads"),
        ("a.gguf b.gguf:lora=input --report input", "already reads"),
        ("a.gguf b.gguf:control_vector=input:0.5 --save-reference input", "already reads"),
        ("a.gguf b.gguf --json out --markdown ./out", "already reads or writes"),
        ("a.gguf b.gguf --save-reference out --json out.partial", "already reads or writes"),
        ("a.gguf b.gguf --json .loop", "leads in a circle"),
        ("a.gguf b.gguf --json .loop/out", "folder is missing"),
        ("a.gguf b.gguf --text .loop", "cannot read .loop"),
        (".loop b.gguf --text input", "cannot read .*loop"),
    ],
)
def test_a_bad_path_is_refused_before_the_run(tmp_path, monkeypatch, words, message):
    monkeypatch.chdir(tmp_path)
    Path("input").write_text("{{ messages }}")
    Path("link").symlink_to("input")
    Path(".loop").symlink_to(".loop")
    with pytest.raises(ScorerError, match=message):
        compare(*words.split())
    assert Path("input").read_text() == "{{ messages }}"


def test_a_write_that_fails_names_its_file_and_keeps_the_old_one(tmp_path):
    (path := tmp_path / "out.json").write_text("old")
    (tmp_path / "out.json.writing").symlink_to("/dev/full")
    with pytest.raises(ScorerError, match=r"cannot write .*out\.json: No space left"):
        with outputs.replacing(path) as stream:
            stream.write(b"new")
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "old"
