"""Files as people, spreadsheets, R, pandas and `datasets` save them give the right rows."""

import csv
import datetime
import gzip
import io
import json
import tracemalloc

import openpyxl
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import parquet

from scorer import InputError
from scorer.reader import containers, files, json_rows, tables
from scorer.reader.files import FileLayout

pytestmark = pytest.mark.quick


def rows_of(path, **layout):
    """A row that cannot be read is its message."""
    found = []
    for file in files.find([path]):
        if not file.is_metadata:
            with containers.opened(file._replace(layout=FileLayout(**layout))) as container:
                found += [row.columns or str(row.value) for row in container.rows()]
    return found


@pytest.fixture
def read(tmp_path):
    def save_and_read(name, content, **layout):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return rows_of(tmp_path / name, **layout)

    return save_and_read


def tsv(*texts):
    return "id\ttext\n" + "".join(f"{n}\t{text}\n" for n, text in enumerate(texts, 1))


def texts_in(rows):
    return [row["text"] for row in rows]


SPEECH = ['"It is late.', "The shop is shut.", 'Go home."', "She left."]


@pytest.mark.parametrize(
    "texts",
    [
        SPEECH,
        ['"Stop," she said.', "She left."],
        ['"Never closed', "She left."],
        ['"Hello."', "She left."],
        ["Well, fine.", '"Go, now."'],
        ['He said "no".', '"Go, now."'],
        ['"', "a", '"', "b"],
    ],
)
@pytest.mark.parametrize("before", [0, 40])
def test_the_quotes_of_a_corpus_are_text_wherever_they_start(read, monkeypatch, texts, before):
    monkeypatch.setattr(containers, "_HEAD", 100)
    monkeypatch.setattr(tables, "_SAMPLE", 100)
    texts = ["Rain fell."] * before + texts + ["Rain fell."] * before
    assert texts_in(read("a.tsv", tsv(*texts))) == texts


@pytest.mark.parametrize(
    ("cell", "text"),
    [('"Well, fine."', "Well, fine."), ('"Say ""no""."', 'Say "no".'), ('"a\r\nb"', "a\r\nb")],
)
def test_the_quotes_of_excel_and_pandas_in_a_tsv_are_not(read, cell, text):
    assert texts_in(read("a.tsv", tsv("Rain fell.", cell))) == ["Rain fell.", text]


@pytest.mark.parametrize("cells", [['"Yes."', '"No."'], ['"Say ""no""."', 'Say "no".']])
def test_quotes_that_may_be_either_need_a_flag(read, cells):
    with pytest.raises(InputError, match=r"line 2: the quotes .* --tsv-quotes text"):
        read("a.tsv", tsv(*cells))
    assert texts_in(read("a.tsv", tsv(*cells), tsv_quotes="text")) == cells
    unquoted = [
        cells[0][1:-1].replace('""', '"'),
        cells[1].strip('"') if cells[1][0] == '"' else cells[1],
    ]
    assert texts_in(read("a.tsv", tsv(*cells), tsv_quotes="csv")) == unquoted


def test_a_cell_keeps_its_line_ends_spaces_and_apostrophes(read):
    content = '"Name, full",text\r\n"Doe, J"," a\r\nb\rc"\r\n# 1, blue\r\n\'tis,the dogs\'\r\n'
    assert [list(row.values()) for row in read("a.csv", content)] == [
        ["Doe, J", " a\r\nb\rc"],
        ["# 1", " blue"],
        ["'tis", "the dogs'"],
    ]


@pytest.mark.parametrize(("name", "gap"), [("a.txt", " "), ("a.tsv", "\t"), ("a.csv", ",")])
def test_a_table_from_r(read, name, gap):
    lines = ['"text"|"note"', '"1"|"Say \\"no\\", C:\\x"|""', '"2"|NA|""', '"3"|"NA"|""']
    assert read(name, "\n".join(lines).replace("|", gap)) == [
        {"Unnamed: 0": "1", "text": 'Say "no", C:\\x', "note": ""},
        {"Unnamed: 0": "2", "text": None, "note": ""},
        {"Unnamed: 0": "3", "text": "NA", "note": ""},
    ]


def test_row_names_are_told_from_a_stray_separator_and_from_a_comma_in_the_text(read):
    assert texts_in(read("a.tsv", "text\tnote\n1\tOwls\t\n2\tRain\tx\n")) == ["Owls", "Rain"]
    assert texts_in(read("a.tsv", "text\tnote\nOwls\tx\t\nRain\ty\t\n")) == ["Owls", "Rain"]
    assert texts_in(read("a.csv", '"text","n"\n"1","Owls",\n"2","Rain",\n')) == ["Owls", "Rain"]
    assert read("a.csv", "id,text\n1,Hello, world\n") == ["it has 3 cells, and the header has 2"]
    assert texts_in(read("a.csv", "text\nNA\n")) == ["NA"]
    with pytest.raises(InputError, match="may be R's row names"):
        read("a.tsv", "text\tnote\n1\tOwls\t\n2\tRain\t\n")


CLEAN = [{"id": "1", "text": "Owls hunt, at night; often."}, {"id": "2", "text": 'Say "no".'}]


def table(delimiter=",", quoting=csv.QUOTE_MINIMAL, end="\n", header=("id", "text")):
    writer = csv.writer(
        text := io.StringIO(), delimiter=delimiter, quoting=quoting, lineterminator=end
    )
    writer.writerows([header, *(row.values() for row in CLEAN)])
    return text.getvalue()


SAVED = {
    "CRLF": lambda gap: table(gap, end="\r\n"),
    "CR": lambda gap: table(gap, end="\r"),
    "mark": lambda gap: "\ufeff" + table(gap),
    "all quoted": lambda gap: table(gap, csv.QUOTE_ALL),
    "spaces after names": lambda gap: table(gap, header=("id ", "text ")),
    "no last line end": lambda gap: table(gap).rstrip(),
    "empty rows": lambda gap: "\n" + table(gap, end=f"\n\n  \n{gap}\n"),
    "separator at the end": lambda gap: table(gap, end=f"{gap}\n"),
    "title": lambda gap: "My stimuli\n" + table(gap),
    "title with a comma": lambda gap: "Stimuli, second version\n\n" + table(gap),
    "title from a sheet": lambda gap: f"Stimuli{gap}\n{gap}\n" + table(gap),
    "comments": lambda gap: "# Exported: May 1, 2024; by us\n#v2\n" + table(gap),
    "hint": lambda gap: f"sep={gap}\r\n" + table(gap),
}


@pytest.mark.parametrize("way", SAVED)
def test_a_table_saved_in_any_way_gives_the_clean_rows(read, way):
    for name in ("a.csv", "a.TSV", "a.txt", "a.dat", "a.tok"):
        for gap in ",;\t|":
            assert read(name, SAVED[way](gap)) == CLEAN, (name, gap)


def test_a_text_file_is_a_table_only_if_it_looks_like_one(read):
    assert read("a.tok", "word\tzone\nIf\t1\n") == [{"word": "If", "zone": "1"}]
    assert read("a.dat", "item  word\n1  If\n", named=("word",)) == [{"item": "1", "word": "If"}]
    assert read("a.txt", "word\nIf, so\n", named=("word",)) == [{"word": "If, so"}]
    for prose in ("Content, form and style\ndiffer.", "Question\nWhy?", "\ta\n\tb", "a\tb\nc"):
        assert texts_in(read("a.txt", prose)) == [prose]
    with pytest.raises(InputError, match="--plain or --text-field text"):
        read("a.txt", "text\nOwls hunt.\n")
    assert texts_in(read("a.txt", tsv("a"), plain=True)) == ["id\ttext\n1\ta"]


def test_a_row_is_never_taken_for_the_header(read):
    assert texts_in(read("a.csv", "id,text\n1,Owls\n2,a;text;b\n")) == ["Owls", "a;text;b"]


def test_a_table_with_no_header(read):
    content = 'gj04\t1\t\t"Stop," she said.\ngj04\t0\t*\tOwls, hunt.\n'
    rows = read("cola.tsv", content, no_header=True)
    assert [row["column_4"] for row in rows] == ['"Stop," she said.', "Owls, hunt."]
    assert read("a.txt", "a, b\nc, d\n", no_header=True) == [
        {"column_1": "a, b"},
        {"column_1": "c, d"},
    ]
    assert read("a.csv", "a;b,c\nd;e\n", no_header=True)[0] == {"column_1": "a", "column_2": "b,c"}


def test_an_empty_text_in_a_table_of_one_column_is_a_row(read):
    assert texts_in(read("a.csv", 'text\na\n""\n\nb\n')) == ["a", "", "b"]


def test_the_first_visible_sheet_of_a_workbook(tmp_path):
    book = openpyxl.Workbook()
    book.active.sheet_state = "hidden"
    sheet, day = book.create_sheet(), datetime.datetime(2024, 2, 1, 12)
    for cells in (
        ["Stimuli"],
        [],
        [None, "Text", "n", "day"],
        [None, " Owls", 14, day],
        [],
        [None, None, None, day],
    ):
        sheet.append(cells)
    sheet.append([None, "Rain", 1])
    sheet.append([None, None, 2])
    sheet.merge_cells("B7:B8")
    book.create_sheet().append(["text"])
    book.active = 1
    book.save(tmp_path / "a.xlsx")
    assert rows_of(tmp_path / "a.xlsx") == [
        {"Text": " Owls", "n": 14, "day": day},
        {"Text": "", "n": None, "day": day},
        *({"Text": "Rain", "n": n, "day": None} for n in (1, 2)),
    ]
    book.create_sheet("Notes", 0).append(["Read me"])
    book.save(tmp_path / "a.xlsx")
    with pytest.raises(InputError, match="only the first sheet is read"):
        rows_of(tmp_path / "a.xlsx")


@pytest.mark.parametrize("orient", ["records", "columns", "index", "split", "table"])
@pytest.mark.parametrize("indent", [0, 2])
def test_json_in_each_orientation_of_pandas(read, orient, indent):
    def saved(frame):
        return read("a.json", frame.to_json(orient=orient, indent=indent))

    frame = pd.DataFrame(CLEAN)
    assert [{name: row[name] for name in frame} for row in saved(frame)] == CLEAN
    labelled = saved(frame.set_axis(["x", "y"]))
    assert texts_in(labelled) == texts_in(CLEAN)
    assert orient == "records" or [row["index"] for row in labelled] == ["x", "y"]


def test_json_of_columns_and_json_that_is_one_row(read):
    columns = '{"original": ["Owls hunt.", "Rain fell."]}'
    assert read("a.json", columns) == [{"original": "Owls hunt."}, {"original": "Rain fell."}]
    assert read("a.json", json.dumps({"data": CLEAN})) == CLEAN
    assert read("a.json", '[[1, "a"]]') == [{"column_1": 1, "column_2": "a"}]
    mails = [{"from": "Ann", "text": "Hello"}] * 2
    assert read("a.json", json.dumps(mails)) == mails
    said = {"role": "assistant", "content": "a"}
    for row in ({"messages": [said]}, {"chosen": said, "rejected": said}):
        assert read("a.json", json.dumps(row)) == [row]
    assert read("a.jsonl", columns) == [json.loads(columns)]


@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
def test_a_json_value_that_cannot_be_a_row_costs_no_other(read, monkeypatch, name):
    monkeypatch.setattr(containers, "_HEAD", 20)
    monkeypatch.setattr(json_rows, "_READ_AT_ONCE", 7)
    values = ['"\\ud83d x"', "9" * 5000, "[" * 150 + "]" * 150, "NaN", '"b"']
    lines = [f'{{"text": {value}}}' for value in values]
    half, number, deep, nan, last = read(
        name, "[" + ",\n".join(lines) + "]" if name == "a.json" else "\n".join(lines)
    )
    assert half == {"text": "\ud83d x"} and last == {"text": "b"} and nan["text"] != nan["text"]
    assert "too many digits" in number and "nested too deeply" in deep


def test_what_datasets_saves(tmp_path):
    import datasets

    rows = [{"text": 'Say "no".\n', "messages": [{"role": "user", "content": "a", "n": 1}]}]
    rows.append({"text": 14, "messages": [{"role": "user", "content": "b"}]})
    features = datasets.Features(text=datasets.Json(), messages=datasets.List(datasets.Json()))
    saved = datasets.Dataset.from_list(rows, features)
    saved.to_parquet(tmp_path / "a.parquet")
    assert rows_of(tmp_path / "a.parquet") == rows
    saved.save_to_disk(folder := tmp_path / "set")
    datasets.load_from_disk(folder).map(lambda row: {"n": 1})
    assert [*folder.glob("cache-*.arrow")] and rows_of(folder) == rows
    next(folder.glob("data-*.arrow")).unlink()
    with pytest.raises(InputError, match="is missing, though state"):
        rows_of(folder)


@pytest.mark.parametrize(
    ("name", "start", "piece"),
    [
        ("a.jsonl.gz", '{"text": "a"}\n{"text": "', "a"),
        ("a.json.gz", '[{"text": "', "a"),
        ("a.csv.gz", "text\n", "a"),
        ("a.csv.gz", 'text\n"', "a" * 99 + "\n"),
        ("a.txt.gz", "", "a"),
    ],
)
def test_a_row_over_the_limit_is_refused_and_not_held(read, monkeypatch, name, start, piece):
    monkeypatch.setattr(files, "ROW_LIMIT", 2**17)
    monkeypatch.setattr(containers, "_HEAD", 2**10)
    monkeypatch.setattr(tables, "_SAMPLE", 2**10)
    content = gzip.compress((start + piece * (2**24 // len(piece))).encode(), 1)
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match="over the limit of 131,072 characters"):
            read(name, content)
        assert tracemalloc.get_traced_memory()[1] < 2**22
    finally:
        tracemalloc.stop()


def test_a_row_of_parquet_over_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "ROW_LIMIT", 1000)
    parquet.write_table(pa.table({"text": ["a"] * 9 + ["b" * 1001]}), tmp_path / "a.parquet")
    with pytest.raises(InputError, match="row 10: this row is over the limit"):
        rows_of(tmp_path / "a.parquet")


def as_r_does(frame, path):
    def line(*cells):
        return " ".join('"' + cell.replace('"', '\\"') + '"' for cell in cells) + "\n"

    lines = (line(str(n), *row) for n, row in enumerate(frame.values, 1))
    path.write_text(line(*frame) + "".join(lines), encoding="utf-8", newline="")


# With Unix line ends, Python's csv module leaves a CR unquoted, which no reader could undo.
WRITERS = {
    "a.csv": lambda frame, path: frame.to_csv(path, lineterminator="\r\n"),
    "b.csv": lambda frame, path: frame.to_csv(path, sep=";", index=False, lineterminator="\r\n"),
    "c.csv.gz": lambda frame, path: frame.to_csv(path, index=False, quoting=csv.QUOTE_ALL),
    "a.tsv": lambda frame, path: frame.to_csv(path, sep="\t", index=False, lineterminator="\r\n"),
    "r.txt": as_r_does,
    "a.jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "a.json": lambda frame, path: frame.to_json(path, force_ascii=False),
    "b.json": lambda frame, path: frame.to_json(path, orient="records", indent=1),
    "a.parquet": lambda frame, path: frame.to_parquet(path),
    "a.arrow": lambda frame, path: frame.to_feather(path),
    "a.xlsx": lambda frame, path: frame.to_excel(path, index=False),
}
CELLS = st.text('""\',;\t|\r\n #aNA1é猫', max_size=8)


@settings(max_examples=60)
@given(st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=5))
def test_random_rows_are_read_back_equal_from_every_container(tmp_path_factory, cells):
    rows = [{"text": a, "id": f"r{n}", "note": b} for n, (a, b) in enumerate(cells)]
    for name, write in WRITERS.items():
        write(pd.DataFrame(rows), path := tmp_path_factory.getbasetemp() / name)
        assert [{key: row[key] for key in rows[0]} for row in rows_of(path)] == rows, name
