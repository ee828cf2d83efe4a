"""How scoreproxy-score reads a row, writes its files and guards them. No model is needed."""

import datetime
import json
from decimal import Decimal
from types import SimpleNamespace

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet

from scorer import InputError
from scorer.dataset import cli, reading, shapes, spreadsheets, writing
from scorer.dataset.options import Options
from scorer.text import words
from support.datasets import load, save, score

pytestmark = pytest.mark.quick

VOCABULARY = SimpleNamespace(eos=2, spelling=lambda token: "</s>")
Q, Q2 = ({"role": "user", "content": text} for text in ("q", "q2"))
A, B = ({"role": "assistant", "content": text} for text in "ab")
SYSTEM = {"role": "system", "content": "s"}
CHOSEN_AND_REJECTED = [[[Q, A]], [[Q, B]]]


def parts(row, **options):
    """For each side, its text, or the messages or the pair of each thing that is scored."""
    found = shapes.find(list(row), Options(**options)).parts(VOCABULARY, row)
    return [p if isinstance(p, str) else [getattr(x, "messages", x) for x in p] for p in found]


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
        (
            {"chosen": "a</s>", "rejected": "b"},
            {"no_template": True},
            [[("", "a</s>")], [("", "b</s>")]],
        ),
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
    shape = shapes.find(list(row), Options(chat_template_args={"a": 1, "b": 1}))
    ((reply,),) = shape.parts(VOCABULARY, row)
    assert reply.variables == {"a": 2, "b": 1, "tools": tools}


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
        ({"question": "q", "chosen": "a", "rejected": "b"}, {}, "--prompt-field"),
        ({"prompt": "q", "chosen": str([A]), "rejected": "b"}, {}, "as Python prints them"),
        ({"messages": [Q]}, {}, "no message from the assistant"),
        ({"messages": [Q, {"role": "asistant", "content": "a"}]}, {}, "did you mean assistant"),
    ],
)
def test_what_cannot_be_scored_names_its_cause(row, options, phrase):
    with pytest.raises(InputError, match=phrase):
        parts(row, **options)


def test_every_column_has_its_flag():
    flags = {name for name in vars(cli.parse(["m", "i", "-o", "o"])) if name.endswith("_field")}
    assert flags == {f"{role}_field" for role in shapes.ROLES}


def test_words_that_share_a_token_are_one_and_a_line_break_gets_no_correction():
    pieces = [b"a", b" of the", b"re", b"\n", b"b", b" c"]
    found = words.split("a of there\nb c", [0, 1, 8, 10, 11, 12], [1, 8, 10, 11, 12, 14])
    assert [(word.offset, word.end) for word in found] == [(0, 1), (2, 10), (11, 12), (13, 14)]
    assert words.logprobs(found, [1, 2, 4, 8, 16, 32]) == [1, 6, 24, 32]
    assert words.corrections(found, pieces, [1, 2, 4, 8, 16, 32, 64]) == [2, -2, 32, 32]


def rewritten(source, output):
    """Writes the input's rows with no scores."""
    inputs = reading.find([source])
    names = reading.survey(inputs).names
    shape = shapes.find(names, Options(prefix="new_"))
    rows = (placed.columns | dict.fromkeys(shape.added) for placed in reading.rows(inputs))
    with output.open("wb") as stream:
        writing.writer(output, inputs, names, shape)(stream, rows)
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
    again = reading.rows(reading.find([tmp_path / "out.csv"]))
    assert [placed.row["text"] for placed in again] == formulas + plain


@given(st.text("'=-+@ \ta1."))
def test_guarding_a_cell_is_undone_only_in_our_own_files(text):
    cell, ours = spreadsheets.guarded(text), dict.fromkeys(("n_tokens", "perplexity", "error"), "")
    assert spreadsheets.restored({"text": cell} | ours)["text"] == text
    assert spreadsheets.restored({"text": cell})["text"] == cell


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
    ],
)
def test_a_bad_command_is_refused_before_the_model_is_opened(tmp_path, monkeypatch, words, phrase):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "link.jsonl").symlink_to(save(tmp_path / "in.jsonl", [{"text": "a"}]))
    (tmp_path / "other.csv").write_text("text\n")
    (tmp_path / "spaced.csv").write_text("context, continuation\nThe sky is,  blue\n")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(InputError, match=phrase):
        score("absent.gguf", *words.split())
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
