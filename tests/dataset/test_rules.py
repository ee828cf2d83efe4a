"""How scoreproxy-score reads a row, writes its files and guards them. No model is needed."""

import datetime
import json
from decimal import Decimal

import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet

from scorer import InputError
from scorer.dataset import dispatch, reading, writing
from scorer.dataset.options import Options
from scorer.reader import spreadsheets
from scorer.reader.chats import Conversation
from scorer.reader.files import FileLayout
from scorer.text import words
from support.datasets import load, save, score

pytestmark = pytest.mark.quick

Q, Q2 = ({"role": "user", "content": text} for text in ("q", "q2"))
A, B = ({"role": "assistant", "content": text} for text in "ab")
SYSTEM = {"role": "system", "content": "s"}
CHOSEN_AND_REJECTED = [[[Q, A]], [[Q, B]]]


def examples(row, **options):
    found = dispatch.assignment_for(list(row), Options(**options)).content(row)
    if isinstance(found, InputError):
        raise found
    return found


def parts(row, **options):
    """For each side, its text, or the messages or the pair of each thing that is scored."""

    def spelled(one):
        if isinstance(one, Conversation):
            return [one.messages[: index + 1] for index in one.scored]
        text = one.text.removesuffix("</s>") + "</s>" * one.ends_in_eos
        return text if one.context is None else [(one.context, text)]

    return list(map(spelled, examples(row, **options)))


def asking(text):
    return {"role": "user", "content": text}


def sharegpt(*turns):
    return [{"from": {"user": "human"}.get(t["role"], "gpt"), "value": t["content"]} for t in turns]


PAIR, PLAIN = {"chosen": "a", "rejected": "b"}, {"no_template": True}
ALPACA = [[[asking("q\n\nq2"), answer]] for answer in (A, B)]
OWL = "\n\nHuman: Which bird hunts at night?\n\nAssistant:"


@pytest.mark.parametrize(
    ("row", "options", "expected"),
    [
        ({"Text": " a\n"}, {}, [" a\n"]),
        ({"text": "a", "body": "b"}, {"fields": {"text": "body"}}, ["b"]),
        ({"context": "", "continuation": 42}, {}, [[("", "42")]]),
        ({"prompt": "q", "completion": "a", "text": "qa"}, {}, [[[Q, A]]]),
        ({"prompt": "q", "completion": "a", "text": "qa"}, {"fields": {"text": "text"}}, ["qa"]),
        ({"prompt": [Q, B, Q2], "completion": [A], "system": "s"}, {}, [[[SYSTEM, Q, B, Q2, A]]]),
        ({"prompt": "q", "completion": " a"}, {"no_template": True}, [[("q", " a</s>")]]),
        ({"prompt": "q", "messages": [Q, A, Q2, B, Q]}, {}, [[[Q, A], [Q, A, Q2, B]]]),
        (
            {"conversations": '[{"from": "human", "value": "q"}, {"from": "gpt", "value": "a"}]'},
            {},
            [[[Q, A]]],
        ),
        ({"prompt": "q", "chosen": "a", "rejected": "b"}, {}, CHOSEN_AND_REJECTED),
        (
            {"ask": [Q], "chosen": A, "rejected": [B]},
            {"fields": {"prompt": "ask"}},
            CHOSEN_AND_REJECTED,
        ),
        (
            {"prompt": "q ", "chosen": [Q, A], "rejected": [Q, B], "messages": [Q]},
            {},
            CHOSEN_AND_REJECTED,
        ),
        (
            {"chosen": [Q, A, Q2, A], "rejected": [Q, A, Q2, B]},
            {},
            [[[Q, A, Q2, A]], [[Q, A, Q2, B]]],
        ),
        ({"chosen": [Q, A], "rejected": [Q, A]}, {}, [[[Q, A]], [[Q, A]]]),
        ({"instruction": "q", "input": "q2"} | PAIR, {}, ALPACA),
        ({"instruction": "q", "input": "q2"} | PAIR, {"fields": {"prompt": "instruction"}}, ALPACA),
        ({"Instruction": "q", "context": "q2", "response": "a"}, {}, ALPACA[:1]),
        ({"prompt": "q2", "completion": "b", "history": [["q", "a"]]}, {}, [[[Q, A, Q2, B]]]),
        ({"prompt": "q2", "completion": "b", "history": "[('q', 'a')]"}, {}, [[[Q, A, Q2, B]]]),
        ({"system": "s", "question": "q"} | PAIR, {}, [[[SYSTEM, Q, A]], [[SYSTEM, Q, B]]]),
        ({"system": "s", "question": "q "} | PAIR, PLAIN, [[("q ", f"{a}</s>")] for a in "ab"]),
        ({"prompt": [SYSTEM, Q], "completion": [Q, A]}, {}, [[[SYSTEM, Q, A]]]),
        (
            {"conversations": sharegpt(Q), "chosen": sharegpt(A)[0], "rejected": sharegpt(B)[0]},
            {},
            CHOSEN_AND_REJECTED,
        ),
        ({"messages": [Q, A], "chosen": [Q, A], "rejected": [Q, B]}, {}, CHOSEN_AND_REJECTED),
        ({"prompt": "q", "chosen": str([A]), "rejected": "b"}, {}, CHOSEN_AND_REJECTED),
        ({"messages": [Q, A | {"weight": 0}, Q2, B | {"weight": 1}]}, {}, [[[Q, A, Q2, B]]]),
        ({"messages": [Q, A | {"loss": False}, Q2, B], "images": []}, {}, [[[Q, A, Q2, B]]]),
        (
            {"chosen": f"{OWL} The owl.</s>", "rejected": f"{OWL} A trout."},
            PLAIN,
            [[(OWL, " The owl.</s>")], [(OWL, " A trout.</s>")]],
        ),
        ({"context": "the", "continuation": "door"}, {"separator": " "}, [[("the ", "door")]]),
        ({"context": "the", "continuation": " door"}, {"separator": " "}, [[("the", " door")]]),
        ({"context": "bl", "continuation": "ue"}, {"separator": ""}, [[("bl", "ue")]]),
        ({"context": "我喜欢", "continuation": "猫"}, {}, [[("我喜欢", "猫")]]),
        ({"context": "the door", "continuation": "."}, {}, [[("the door", ".")]]),
        ({"good": "a", "bad": "b"}, {"fields": {"text": ["good", "bad"]}}, ["a", "b"]),
        ({"text": ["The horse", "fell."]}, {"separator": " "}, ["The horse fell."]),
        ({"text": "The horse | fell |over."}, {"word_delimiter": "|"}, ["The horse fell over."]),
        ({"text": "我 喜欢 猫"}, {"word_delimiter": " "}, ["我喜欢猫"]),
    ],
)
def test_what_each_shape_of_row_scores(row, options, expected):
    assert parts(row, **options) == expected


def test_a_rows_own_template_variables_and_tools_reach_the_template():
    tools = [{"name": "look"}]
    row = {
        "messages": [Q, A],
        "tools": json.dumps(tools),
        "chat_template_kwargs": {"a": 2, "b": None},
    }
    assert examples(row)[0].variables == {"a": 2, "tools": tools}


@pytest.mark.parametrize(
    ("row", "options", "phrase"),
    [
        ({"question": "q"}, {}, 'the input has "question". Flags such as --text-field'),
        ({"body": "a"}, {"fields": {"text": "bodi"}}, "did you mean body"),
        ({"text": "a", "Perplexity": 1}, {}, 'a column "Perplexity".*--prefix'),
        ({"text": "a", "x_error": 1}, {"prefix": "x_"}, 'a column "x_error"'),
        ({"text": "a"}, {"truncate": True}, '--truncate does not apply to rows of "text"'),
        ({"messages": [Q, A]}, {"words": True}, "--words does not apply"),
        ({"text": ""}, {}, '"text" is empty'),
        ({"context": None, "continuation": "a"}, {}, '"context" is empty or missing'),
        ({"text": [1, 2]}, {}, "must be text, not a list"),
        ({"text": "a\ud83d"}, {}, "surrogate"),
        ({"prompt": "q", "chosen": "a", "rejected": None, "text": "a"}, {}, '"rejected" is empty'),
        ({"problem": "q"} | PAIR, {}, "--prompt-field"),
        ({"problem": "q"} | PAIR, PLAIN, "--prompt-field"),
        ({"prompt": "q", "chosen": str([A])[:-1], "rejected": "b"}, {}, "as JSON"),
        ({"prompt": "q", "completion": "a", "images": ["a.png"]}, {}, "cannot read the image"),
        ({"prompt": "q", "completion": " a", "images": ["a.png"]}, PLAIN, '"images" holds media'),
        ({"prompt": "q", "completion": "a", "audio": "a.wav"}, {}, '"audio" holds media'),
        ({"messages": [Q, A | {"weight": 0.5}]}, {}, "weight must be 0 or 1"),
        ({"messages": [Q, A | {"weight": 0}]}, {}, "no message from the assistant"),
        ({"context": "opened the", "continuation": "door"}, {}, "'thedoor'; pass --separator ' '"),
        ({"context": "Он ушёл.", "continuation": "Потом"}, {}, "--separator"),
        ({"prompt": "The sky is", "completion": "blue"}, PLAIN, "--separator"),
        ({"text": "The horse|fell"}, {"word_delimiter": "|"}, "'horsefell'"),
        ({"a": "q", "b": "q"} | PAIR, {"fields": {"prompt": ["a", "b"]}}, "only one column"),
        ({"text": "a"}, {"per": "word", "tokens": True}, "either words or tokens"),
        ({"question": "q"} | PAIR, {"trl": True}, 'TRL would not read the column "question"'),
        ({"prompt": "q", "chosen": [Q, A], "rejected": [Q, B]}, {"trl": True}, "all as messages"),
        ({"prompt": "q"} | PAIR, {"trl": True, "truncate": True}, "excludes --truncate"),
        ({"messages": [Q]}, {}, "no message from the assistant"),
        ({"messages": [Q, {"role": "asistant", "content": "a"}]}, {}, "did you mean assistant"),
    ],
)
def test_what_cannot_be_scored_names_its_cause(row, options, phrase):
    with pytest.raises(InputError, match=phrase):
        parts(row, **options)


def test_words_that_share_a_token_are_one_and_a_line_break_gets_no_correction():
    pieces = [b"a", b" of the", b"re", b"\n", b"b", b" c"]
    found = words.split("a of there\nb c", [0, 1, 8, 10, 11, 12], [1, 8, 10, 11, 12, 14])
    assert [(word.offset, word.end) for word in found] == [(0, 1), (2, 10), (11, 12), (13, 14)]
    assert words.logprobs(found, [1, 2, 4, 8, 16, 32]) == [1, 6, 24, 32]
    masses = [1, 2, 4, 8, 16, 32, 64]
    assert words.corrections(found, pieces, masses, False) == [2, -2, 32, 32]


def rewritten(source, output):
    """Writes the input's rows with no scores."""
    inputs = reading.find([source], FileLayout())
    names = reading.survey(inputs).names
    found = dispatch.assignment_for(names, Options(prefix="new_"))
    rows = ((row, dict.fromkeys(found.added)) for row in reading.rows(inputs))
    with output.open("wb") as stream:
        writing.writer(output, inputs, names, found)(stream, rows)
    return [{name: row.get(name) for name in names} for row in load(output)]


def test_text_in_a_csv_stays_text_in_a_spreadsheet_and_reads_back_the_same(tmp_path):
    formulas = ["=1+1", "+1", "-2+3", "@SUM(A1)", "\t=1", " =1", "'=1", "- a list", "＝1"]
    plain = ["a;=1", "-1.5", "'tis", 'say "é", 東京\nthen']
    rows = [{"text": text, "=name": -1} for text in formulas + plain]
    rewritten(save(tmp_path / "in.jsonl", rows), tmp_path / "out.csv")
    cells = load(tmp_path / "out.csv")
    assert [row["text"] for row in cells] == [f"'{text}" for text in formulas] + plain
    assert {row["'=name"] for row in cells} == {"-1"}
    assert (tmp_path / "out.csv").read_bytes().startswith(b'\xef\xbb\xbf"text"')
    again = reading.rows(reading.find([tmp_path / "out.csv"], FileLayout()))
    assert [row.columns["text"] for row in again] == formulas + plain


@given(st.text("'=-+@ \ta1."))
def test_guarding_a_cell_is_undone_only_in_our_own_files(text):
    assert spreadsheets.unguarded(spreadsheets.guarded(text)) == text
    assert spreadsheets.is_ours(["text", "a_n_tokens", "error"])
    assert not spreadsheets.is_ours(["text", "error"])


def test_parquet_keeps_its_types_and_json_spells_them(tmp_path):
    columns = {
        "text": pa.array(["a"], pa.large_string()),
        "small": pa.array([None], pa.int8()),
        "day": [datetime.date(2024, 2, 1)],
        "price": [Decimal("1.50")],
        "blob": [b"\xff"],
        "ratio": pa.array([float("inf")], pa.float32()),
    }
    parquet.write_table(pa.table(columns), source := tmp_path / "in.parquet")
    rewritten(source, tmp_path / "out.parquet")
    kept = parquet.read_table(tmp_path / "out.parquet", columns=list(columns))
    assert kept == parquet.read_table(source)
    (row,) = rewritten(source, tmp_path / "out.jsonl")
    assert list(row.values()) == ["a", None, "2024-02-01", "1.50", "/w==", None]


def test_a_column_with_no_one_type_is_text_in_parquet(tmp_path):
    early = {"text": "a", "id": 1, "big": 2**60 + 1, "n": 1, "meta": {}, "odd": "a"}
    late = {"text": "b", "id": "x", "big": 0.5, "n": 1.5, "meta": {}, "odd": "\ud83d", "new": [1]}
    source = save(tmp_path / "in.jsonl", [early] * reading.CHUNK_ROWS + [late])
    first, *_, last = rewritten(source, tmp_path / "out.parquet")
    assert first == early | {"id": "1", "big": str(2**60 + 1), "meta": "{}", "new": None}
    assert last == late | {"big": "0.5", "meta": "{}", "odd": "\\ud83d"}
    assert rewritten(source, tmp_path / "out.jsonl")[-1] == late


def test_parquet_keeps_what_pandas_and_datasets_know_of_its_columns(tmp_path):
    import datasets

    times = pd.to_datetime(["2024-02-01 00:00:00.123456789", None])
    columns = {"text": ["a", "b"], "big": pd.array([2**53 + 1, None], "Int64"), "time": times}
    frame = pd.DataFrame(columns, pd.Index(["x", "y"], name="key")).astype({"text": "category"})
    frame.to_parquet(source := tmp_path / "in.parquet")
    rewritten(source, output := tmp_path / "out.parquet")
    pd.testing.assert_frame_equal(pd.read_parquet(output)[list(frame)], frame)
    assert rewritten(source, tmp_path / "out.jsonl")[0]["time"] == "2024-02-01T00:00:00.123456789"
    kinds = {"text": datasets.Json(), "label": datasets.ClassLabel(names=["no", "yes"])}
    datasets.Dataset.from_list([{"text": "a", "label": 1}], datasets.Features(kinds)).to_parquet(
        source
    )
    rewritten(source, output)
    features = datasets.Features.from_arrow_schema(parquet.read_schema(output))
    assert {name: features[name] for name in kinds} == kinds


def test_parquet_changes_no_value_to_fit_a_type(tmp_path):
    deepest = json.loads("[" * 39 + "1" + "]" * 39)
    first = {"text": "a", "x": 1.5, "inner": {"x": 1.5}, "list": ["a"], "deep": deepest}
    second = {"text": "b", "x": True, "inner": {"x": True}, "list": "ab"}
    source = save(tmp_path / "in.jsonl", [first, second, {"text": "c", "deep": [deepest]}])
    rows = rewritten(source, tmp_path / "out.parquet")
    assert rows[1] == second | {"x": "true", "inner": '{"x": true}', "deep": None}
    assert rows[0]["deep"] == deepest and rows[2]["text"] is None


def test_a_csv_loses_no_column(tmp_path):
    (source := tmp_path / "in.csv").write_text(",text,,\n0,a,note,\n")
    expected = {"Unnamed: 0": "0", "text": "a", "Unnamed: 2": "note"}
    assert rewritten(source, tmp_path / "out.jsonl") == [expected]
    source.write_text("text,id,id\na,1,2\n")
    with pytest.raises(InputError, match='line 1: 2 columns are named "id"'):
        rewritten(source, tmp_path / "out.jsonl")


@pytest.mark.parametrize(
    ("words", "phrase"),
    [
        ("in.jsonl -o in.jsonl --overwrite", "already reads"),
        ("in.jsonl -o link.jsonl --overwrite", "already reads"),
        (". -o out.jsonl", "would be part of the input"),
        ("in.jsonl -o other.csv", "already exists.*--overwrite"),
        ("in.jsonl -o out.xlsx", "must end in .jsonl, .csv or .parquet"),
        ("in.jsonl -o absent/out.csv", "folder is missing"),
        ("absent.jsonl -o out.csv", "No such file"),
        ("other.csv -o out.csv", "has no rows"),
        ("spaced.csv -o out.csv", "spaces after its separators"),
        ("cloze.csv -o out.csv", "cloze.csv, line 3: .*'thedoor'; pass --separator"),
    ],
)
def test_a_bad_command_is_refused_before_the_model_is_opened(tmp_path, monkeypatch, words, phrase):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "link.jsonl").symlink_to(save(tmp_path / "in.jsonl", [{"text": "a"}]))
    (tmp_path / "other.csv").write_text("text\n")
    (tmp_path / "spaced.csv").write_text("context, continuation\nThe sky is,  (blue)\n")
    (tmp_path / "cloze.csv").write_text("context,continuation\nHe said,(no)\nOpen the,door\n")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(InputError, match=phrase):
        score("absent.gguf", *words.split())
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
