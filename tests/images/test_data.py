"""The library's kinds of image, and scoreproxy-score's columns."""

import pyarrow as pa
import pytest
from pyarrow import parquet

from scorer import InputError, Scorer
from support import datasets
from support.vision import drawn, part, saved, user

COLOURS = ("red", "blue")
REPLY = {"role": "assistant", "content": "a dot"}


@pytest.fixture(scope="module")
def scorer(running):
    with Scorer(running("qwen").url) as opened:
        yield opened


@pytest.fixture
def folder(tmp_path):
    for colour in COLOURS:
        drawn(colour).save(tmp_path / f"{colour}.png")
    (tmp_path / "cut.png").write_bytes(saved(drawn("red"))[:-40])
    return tmp_path


def image(source):
    return {"type": "image", "image": source}


def test_a_path_bytes_and_a_picture_score_alike_and_a_bad_one_fails_alone(scorer, folder):
    red, path = drawn("red"), folder / "red.png"
    parts = [part(red), *map(image, (path, str(path), saved(red), red, folder / "cut.png"))]
    pairs = [([user(one, "what is it")], " a") for one in parts]
    pairs.append(([user(*[image(red)] * 99, "and these")], " a"))
    *good, damaged, long = scorer.score(pairs, return_exceptions=True)
    assert [one.logprob for one in good] == pytest.approx([good[0].logprob] * 5, abs=1e-5)
    assert "cut.png" in str(damaged) and damaged.item == 5
    assert "maximum context length" in str(long) and long.item == 6
    with pytest.raises(InputError, match="truncated"):
        scorer.score(pairs[:1], truncate=True)
    with pytest.raises(InputError, match="no such media"):
        scorer.score_tokens(pairs[0][0])


def run(scorer_url, source, *flags):
    output = source.with_name("scores.jsonl")
    return datasets.score(scorer_url, source, "-o", output, *flags).status, datasets.load(output)


def test_labels_classify_paths_and_the_images_that_datasets_stores(running, scorer, folder):
    chats = [[user(image(drawn(colour)), "which")] for colour in COLOURS]
    expected = [one.probabilities[0] for one in scorer.score_labels(chats, [" a", " b"])]
    assert abs(expected[0] - expected[1]) > 1e-3
    flags = "--labels", "a", "b", "--prompt", "{{ image }}which", "--user-turn", "--overwrite"

    (listed := folder / "pictures.csv").write_text("image\nred.png\nblue.png\ncut.png\nno.png\n")
    status, rows = run(running("qwen").url, listed, *flags)
    assert [row["probability_a"] for row in rows[:2]] == pytest.approx(expected, abs=1e-5)
    assert status == 1 and "damaged" in rows[2]["error"] and "no file" in rows[3]["error"]

    cells = [{"bytes": saved(drawn(colour)), "path": "gone.png"} for colour in COLOURS]
    parquet.write_table(pa.table({"image": cells}), stored := folder / "pictures.parquet")
    status, rows = run(running("qwen").url, stored, *flags)
    assert [row["probability_a"] for row in rows] == pytest.approx(expected, abs=1e-5)


def test_a_chats_images_go_where_its_row_marks_them(running, scorer, folder):
    red, blue = image(drawn("red")), image(drawn("blue"))
    chats = [[user(red, "so")], [user("is", red, "or", blue)], [user("is", blue, "it")]]
    expected = [one.logprob for one in scorer.score([(chat, REPLY) for chat in chats])]
    blank = {"type": "image", "text": None}
    given = [
        ("so", ["red.png"]),
        ("is<image>or<image>", ["red.png", "blue.png"]),
        (user("is", blank, "it")["content"], ["blue.png"]),
        ("is<image>it", ["red.png", "blue.png"]),
    ]
    rows = [{"messages": [{"role": "user", "content": c}, REPLY], "images": i} for c, i in given]
    source = datasets.save(folder / "chats.jsonl", rows)
    _, scored = run(running("qwen").url, source)
    assert [row["logprob"] for row in scored[:3]] == pytest.approx(expected, abs=1e-5)
    assert "1 places for an image, and the row has 2" in scored[3]["error"]

    drawn("green").save(folder / "red.png")  # the saved scores are of another picture now
    with pytest.raises(InputError, match="--overwrite"):
        run(running("qwen").url, source)
