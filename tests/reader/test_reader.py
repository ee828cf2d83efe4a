"""The readers of documents and chats: every container and row shape gives the same data."""

import gzip
import io
import json
import os
import threading
import tracemalloc
import zipfile

import pytest

from scorer import InputError
from scorer.reader import containers, examples, files
from scorer.reader.remarks import Remarks
from scorer.reader.shapes import Meaning
from support.compare import CHAT, LINE, TEXT
from support.containers import CONTAINERS, lines

pytestmark = pytest.mark.quick

DOCUMENTS = [TEXT, 'She said: "a, b; c"\tand left.', "{not json}"]
SPEAKERS = {"system": "system", "user": "human", "assistant": "gpt"}
SHAREGPT = [{"from": SPEAKERS[m["role"]], "value": m["content"]} for m in CHAT]
SYSTEM, ASKED, ANSWERED, QUESTION, ANSWER = (message["content"] for message in CHAT)


@pytest.fixture
def saved(tmp_path):
    def save(content, name="input", skips=False, **layout):
        (path := tmp_path / name).parent.mkdir(exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return Remarks(
            files.find([path])[0]._replace(layout=files.FileLayout(**layout)), "rows", skips
        )

    return save


def texts(remarks, **options):
    return [text for _, text in examples.documents(remarks, Meaning(**options))]


def messages(remarks):
    return [chat.messages for _, chat in examples.chats(remarks)]


@pytest.mark.parametrize("name", CONTAINERS)
def test_every_container_gives_the_same_documents_and_chats(saved, name):
    file = saved(CONTAINERS[name]([{"text": text} for text in DOCUMENTS]), name)
    assert texts(file) == DOCUMENTS and not file.notes()
    file = saved(CONTAINERS[name]([{"messages": CHAT}, {"messages": CHAT[1:]}]), name)
    assert messages(file) == [CHAT, CHAT[1:]] and not file.notes()


@pytest.mark.parametrize("name", ["rows.jsonl.gz", "one-line.json", "rows.csv", "data.arrow"])
def test_a_container_is_not_held_in_memory(saved, monkeypatch, name):
    monkeypatch.setattr(containers, "_HEAD", 2**14)
    file = saved(CONTAINERS[name]([{"text": f"{n} {'long ' * 600}"} for n in range(1000)]), name)
    tracemalloc.start()
    try:
        assert sum(1 for _ in examples.documents(file)) == 1000
        assert tracemalloc.get_traced_memory()[1] < 1.5e6  # the texts take 3 MB
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "content",
    [
        TEXT.encode("utf-8-sig"),
        TEXT.replace("\n", "\r\n"),
        TEXT + "\n",
        f"\n \n{TEXT}\n\n\n",
        gzip.compress(TEXT.encode()),
        json.dumps({"Text": TEXT}),
        json.dumps({"content": TEXT}),
        json.dumps({"prompt": TEXT[: TEXT.index(" ")], "completion": TEXT[TEXT.index(" ") :]}),
    ],
    ids=["mark", "crlf", "last line end", "blank lines", "gzip", "row", "content", "pair"],
)
def test_text_as_people_save_it(saved, content):
    assert texts(saved(content)) == [TEXT]


def test_a_pipe_is_read_once(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    data = CONTAINERS["rows.jsonl.gz"]([{"text": text} for text in DOCUMENTS])
    threading.Thread(target=pipe.write_bytes, args=[data], daemon=True).start()
    assert texts(Remarks(*files.find([pipe]), "rows")) == DOCUMENTS


def zipped():
    with zipfile.ZipFile(stream := io.BytesIO(), "w") as archive:
        archive.writestr("a.txt", TEXT)
    return stream.getvalue()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a", b"one\ntwo\ncaf\xe9", "line 3: this is not UTF-8"),
        ("a", "text".encode("utf-16"), "line 1: this is not UTF-8"),
        ("a", "text".encode("utf-16-le"), "line 1: text cannot hold a zero byte"),
        ("a", "\ufeff \r\n", "is empty"),
        ("a.zip", zipped(), "unpack it"),
        ("a.txt.gz", gzip.compress(TEXT.encode())[:-20], "ended before"),
        ("a.parquet", "version https://git-lfs.github.com/spec/v1\n", "not a parquet file"),
        ("a.jsonl", '{"body": "x", "id": 1}', 'line 1: .*has "body", "id".*--text-field'),
        ("a.jsonl", '{"text": "x"}\n{"text": 5.5}', "line 2: .text. must be text"),
        ("a.jsonl", b'{"text": "x"}\n{"text": "caf\xe9"}', "line 2: this is not UTF-8"),
        ("a.jsonl", '{"text": "\\ud83e"}', "surrogate"),
        ("a.jsonl", LINE, "--chats"),
        ("a.json", '[\n{"text": "x"},\n{"text": }\n]', "line 3: this is not JSON"),
        ("a.json", '[\n{"text": "x"},\n{"text": "y"}\n', "line 3: this is not JSON"),
        ("a.csv", "text\nplain\nwith, a comma\n", "line 3: it has 2 cells"),
        ("a.csv", 'text\n"never closed\nmore\n', "line 2: this is not CSV"),
    ],
)
def test_text_that_cannot_be_read_is_named(saved, name, content, message):
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        texts(saved(content, name))


def test_a_field_can_be_named_and_a_file_can_be_read_as_it_is(saved):
    row = '{"body": "one", "text": "two"}'
    file = saved(row, "a.json")
    assert texts(file, fields={"text": "body"}) == ["one"]
    assert file.notes() == ["a.json: These fields are not read: text."]
    assert texts(saved(row, "a.json", plain=True)) == [row]


def test_a_csv_header_shows_whether_spaces_follow_the_commas(saved):
    assert texts(saved('id, text\n1, "a, b"\n', "a.csv")) == ["a, b"]
    assert texts(saved("id,text\n1, a\n", "a.csv")) == [" a"]


def test_a_bad_first_row_can_be_skipped(saved):
    file = saved(f"// exported\n{LINE}\n{LINE}", "a.jsonl", skips=True)
    assert messages(file) == [CHAT, CHAT] and "is line 1: this is not JSON" in file.notes()[0]


def test_empty_rows_are_counted(saved):
    file = saved(lines([{"text": "a"}, {"text": " \n"}, {"text": None}]), "a.jsonl")
    assert texts(file) == ["a"]
    assert file.sentences() == ["2 of 3 rows are empty, and are left out. The first is line 2."]


def test_a_folder_gives_its_visible_files_once_and_in_order(saved, tmp_path):
    paths = [saved("x", n).file.path for n in ("b.txt", "a/README.md", ".git/HEAD", ".DS_Store")]
    found = files.find([tmp_path, paths[0]])
    assert [(f.name, f.is_metadata) for f in found] == [("a/README.md", False), ("b.txt", False)]
    saved("x", "train.parquet")
    assert [file.is_metadata for file in files.find([tmp_path])] == [True, False, False]


def test_a_loop_of_links_is_named(tmp_path):
    (tmp_path / "loop").symlink_to("loop")
    for given in (tmp_path, tmp_path / "loop"):
        with pytest.raises(InputError, match=r"cannot read .*loop: Too many levels"):
            files.find([given])


EARLIER = {"system": SYSTEM, "history": [[ASKED, ANSWERED]]}
SHAPES = {
    "bare": CHAT,
    "sharegpt": {"conversations": SHAREGPT},
    "system apart": {"system": SYSTEM, "conversations": SHAREGPT[1:]},
    "parts": [m | {"content": [{"type": "text", "text": m["content"]}]} for m in CHAT],
    "padded": {"messages": [m | {"tool_calls": None} for m in CHAT], "tools": None},
    "encoded": {"messages": [json.dumps(message) for message in CHAT]},
    "prompt": {"prompt": CHAT[:4], "completion": CHAT[4:]},
    "prompt as text": EARLIER | {"prompt": QUESTION, "completion": ANSWER},
    "alpaca": EARLIER | {"instruction": QUESTION, "input": "", "output": ANSWER},
    "query": EARLIER | {"query": QUESTION, "response": ANSWER},
    "chosen": {"prompt": CHAT[:4], "chosen": CHAT[4:]},
    "chosen as JSON": {"prompt": json.dumps(CHAT[:4]), "chosen": json.dumps(CHAT[4:])},
    "more turns in the completion": {"prompt": CHAT[:3], "completion": CHAT[3:]},
    "chosen alone": {"chosen": CHAT},
    "chosen in full": {"prompt": QUESTION, "chosen": CHAT},
    "chosen in sharegpt": {"conversations": SHAREGPT[:4], "chosen": SHAREGPT[4]},
}


@pytest.mark.parametrize("shape", SHAPES)
def test_every_row_shape_gives_the_same_chat(saved, shape):
    row = SHAPES[shape]
    pretty = json.dumps(row, indent=1)
    for content in (lines([row] * 2), json.dumps([row] * 2, indent=1), f"{pretty}\n{pretty}"):
        file = saved(content)
        assert messages(file) == [CHAT, CHAT] and not file.notes()


@pytest.mark.parametrize(("detail", "answer"), [("input", "output"), ("context", "response")])
def test_an_instructions_input_follows_it_and_other_fields_are_named(saved, detail, answer):
    file = saved(json.dumps({"instruction": "Add.", detail: "2, 3", answer: 5, "rejected": "6"}))
    assert [message["content"] for message in messages(file)[0]] == ["Add.\n\n2, 3", "5"]
    assert file.sentences() == ["These fields are not read: rejected."]


def calling(arguments, name="find"):
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


ARGUMENTS = {"city": "Oslo", "near": {"km": 1.5}}
FUNCTION = {"name": "find", "arguments": json.dumps(ARGUMENTS)}


@pytest.mark.parametrize(
    "message",
    [
        calling(json.dumps(ARGUMENTS)),
        calling(json.dumps(json.dumps(ARGUMENTS))),
        {"role": "assistant", "tool_calls": json.dumps([FUNCTION])},
        {"role": "assistant", "content": None, "function_call": FUNCTION},
        {"from": "function_call", "value": json.dumps(FUNCTION)},
    ],
    ids=["string", "string in a string", "all in a string", "function_call", "sharegpt"],
)
def test_tool_arguments_in_a_string_become_the_object(saved, message):
    assert messages(saved(json.dumps([message]))) == [[calling(ARGUMENTS)]]


def test_the_nulls_that_arrow_pads_with_are_dropped_and_counted(saved):
    rows = [
        {"messages": [calling(arguments)], "tools": [{"name": "find", "parameters": arguments}]}
        for arguments in (ARGUMENTS, {"near": {"miles": 2}, "day": "Monday"})
    ]
    file = saved(CONTAINERS["rows.parquet"](rows))
    assert [{"messages": c.messages, **c.variables} for _, c in examples.chats(file)] == rows
    assert "2 of 2 rows have null tool arguments" in file.notes()[0]
    assert messages(saved(json.dumps([calling('{"day": null}')]))) == [[calling({"day": None})]]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (LINE[:-2], "this is not JSON"),
        ('{"text": "hello"}', "expected a chat.*--text"),
        ('[{"from": "narrator", "value": "x"}]', "unknown role 'narrator'"),
        (LINE.replace('"assistant", "content": "In N', '"asistant", "content": "'), "'asistant'"),
        ('[{"role": "user", "text": "x"}]', 'has no "content"'),
        ('[{"role": "user", "content": [{"type": "image_url"}]}]', "media"),
        ('[{"role": "user", "content": "\\ud83e"}]', "surrogate"),
        ("[" * 100_000, "nested too deeply"),
        ('{"chosen": "Human: Hi. Assistant: Hello."}', "no prompt"),
    ],
    ids=range(9),
)
def test_a_bad_chat_is_named_by_its_line_or_skipped_on_request(saved, line, message):
    content = f"{LINE}\r\n\r\n{line}\r\n{LINE}"
    with pytest.raises(InputError, match=f"input, line 3: .*{message}.*--skip-bad-rows"):
        messages(saved(content))
    file = saved(content, skips=True)
    assert messages(file) == [CHAT, CHAT]
    (note,) = file.notes()
    assert note.startswith("input: 1 of 3 rows cannot be read") and "is line 3: " in note
