"""How scoreproxy-compare reads its command line, its texts and its chats."""

import json
from pathlib import Path

import pytest

from scorer import InputError
from scorer.compare import chats, cli, files, models
from tests.support.compare import CHAT, LINE, TEXT

pytestmark = pytest.mark.quick

SPEAKERS = {"system": "system", "user": "human", "assistant": "gpt"}
SHAREGPT = [{"from": SPEAKERS[m["role"]], "value": m["content"]} for m in CHAT]


@pytest.fixture
def saved(tmp_path):
    def save(content, name="input"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return save


@pytest.mark.parametrize(
    "content",
    [TEXT.encode("utf-8-sig"), TEXT.replace("\n", "\r\n"), TEXT + "\n", f"\n \n{TEXT}\n\n\n"],
    ids=["mark", "crlf", "last line end", "blank lines"],
)
def test_text_as_people_save_it(saved, content):
    assert files.read_prose(saved(content)) == TEXT


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"one\ntwo\ncaf\xe9", "line 3: this is not UTF-8"),
        ("text".encode("utf-16"), "line 1: this is not UTF-8"),
        ("text".encode("utf-16-le"), "line 1: text cannot hold a zero byte"),
        ("\ufeff \r\n", "is empty"),
    ],
)
def test_text_that_cannot_be_read_is_named(saved, content, message):
    with pytest.raises(InputError, match=f"input.*{message}"):
        files.read_prose(saved(content))


def test_a_folder_gives_its_visible_files_once_and_in_order(saved, tmp_path):
    paths = [saved("x", name) for name in ("b.txt", "a/z.md", ".git/HEAD", ".DS_Store")]
    assert [file.name for file in files.find([tmp_path, paths[0]])] == ["a/z.md", "b.txt"]


@pytest.mark.parametrize(
    "content",
    [
        f"{LINE}\n{LINE}",
        f"\ufeff\r\n{LINE}\r\n \r\n\r\n{LINE}\r\n\r\n",
        f"{json.dumps(CHAT)}\n{json.dumps(CHAT)}\n",
        json.dumps([CHAT, CHAT]),
        json.dumps([{"id": "x", "conversations": SHAREGPT}] * 2, indent=2),
        json.dumps([{"system": "Be brief.", "conversations": SHAREGPT[1:]}] * 2),
        json.dumps([[m | {"content": [{"type": "text", "text": m["content"]}]} for m in CHAT]] * 2),
    ],
    ids=["lines", "windows", "bare lines", "bare list", "sharegpt", "system apart", "parts"],
)
def test_chats_as_people_save_them(saved, content):
    assert [chat.messages for chat in chats.read(saved(content))] == [CHAT, CHAT]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (LINE[:-2], "this is not JSON"),
        ('{"text": "hello"}', "expected a chat"),
        ('[{"from": "narrator", "value": "x"}]', "unknown role 'narrator'"),
        ('[{"role": "user", "text": "x"}]', 'has no "content"'),
        ('[{"role": "user", "content": [{"type": "image_url"}]}]', "media"),
        ('[{"role": "user", "content": "\\ud83e"}]', "surrogate"),
    ],
)
def test_a_bad_chat_is_named_by_its_line(saved, line, message):
    with pytest.raises(InputError, match=f"input, line 3: .*{message}"):
        list(chats.read(saved(f"{LINE}\r\n\r\n{line}\r\n{LINE}")))


def test_a_model_carries_settings_and_is_named_without_its_folders():
    text = "/x/m.gguf:lora=/y/a.gguf:0.5,tensor-split=3,1:cache_type=q4_0"
    (model,) = models.parse([text], "threads=2,cache_type_k=q8_0")
    assert model.path == Path("/x/m.gguf")
    assert model.name == "m.gguf:lora=a.gguf:0.5,tensor-split=3,1:cache_type=q4_0"
    own = {"lora": {"/y/a.gguf": 0.5}, "tensor_split": "3,1"}
    assert model.arguments == own | {"threads": "2", "cache_type_k": "q4_0", "cache_type_v": "q4_0"}
    names = [model.name for model in models.parse(["a/m.gguf", "b/m.gguf", "c/n.gguf"])]
    assert names == ["a/m.gguf", "b/m.gguf", "n.gguf"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("a.gguf --text t.txt b.gguf", "name the models before"),
        ("a.gguf --text t.txt", "at least one candidate"),
        ("a.gguf b.gguf --text t.txt --limit 5", "only to --tasks"),
        ("a.gguf b.gguf --text t.txt --context 1", "at least 2"),
    ],
)
def test_a_wrong_command_line_says_what_to_change(capsys, words, message):
    with pytest.raises(SystemExit):
        cli.parse(words.split())
    assert message in capsys.readouterr().err
