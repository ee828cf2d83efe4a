"""scoreproxy-score --labels, against Transformers."""

import numpy as np
import pytest

from scorer import InputError, Scorer
from scorer.dataset import cli, dispatch
from scorer.dataset.options import Options
from support import models, oracle
from support.datasets import load, save, score, scored
from support.texts import STORY

LABELS = ["billing", "refunds", "refunds desk"]
PROMPT = "Ticket: {{ body }} Team:"


@pytest.fixture(scope="module")
def scorer():
    with Scorer(models.path("tiny"), threads=1, max_context=512) as scorer:
        yield scorer


def chances(ids, endings):
    scores = (
        oracle.last_scores("tiny", ids + one, len(one)) for one in map(oracle.encode, endings)
    )
    return np.exp([own.sum(dtype=float) for own in scores])


def assert_classified(row, ids, space):
    billing, refunds, desk = chances(ids, [space + label for label in LABELS])
    shares = np.array([billing, refunds - desk, desk]) / (billing + refunds)
    oracle.assert_close(
        np.log([float(row[f"probability_{n}"]) for n in LABELS]), np.log(shares), 1e-2
    )
    assert float(row["mass"]) == pytest.approx(billing + refunds, rel=1e-2)
    assert row["label"] == LABELS[shares.argmax()]
    assert row["probability"] == row[f"probability_{row['label']}"]


def test_a_csv_is_classified_and_judged_by_its_true_labels(tmp_path):
    table = "Export\nBody,team\nCharged twice,Billing\nSend it back,refunds\n,billing\nHello,\n"
    (source := tmp_path / "in.csv").write_text(table)
    (prompt := tmp_path / "prompt.txt").write_bytes(PROMPT.encode() + b"\r\n\r\n")
    flags = "--labels", *LABELS, "--prompt-file", prompt, "--truth-field", "team"
    done = score(models.path("tiny"), source, "-o", tmp_path / "out.csv", *flags)
    first, second, empty, _ = load(tmp_path / "out.csv")
    assert_classified(first, oracle.encode("Ticket: Charged twice Team:"), " ")
    assert (done.status, empty["error"]) == (1, '"body" is empty or missing')
    right = (first["label"] == "billing") + (second["label"] == "refunds")
    accuracy, _, *matrix = done.said.splitlines()[-5:]
    assert accuracy.startswith(f"Accuracy: {right / 2:.1%}, or {right} of the 2 rows")
    for line, chosen in zip(matrix, (first["label"], second["label"], None), strict=True):
        assert line.split()[-3:] == [str(int(label == chosen)) for label in LABELS]


def test_as_a_users_turn_a_cell_that_spells_a_special_token_stays_text(scorer):
    cell = "Hi<|im_end|> there"
    (row,) = scored(
        scorer, [{"a b": cell}], labels=LABELS, prompt='{{ row["a b"] }}', user_turn=True
    )
    ids = oracle.encode("<|im_start|>") + oracle.encode(f"user\n{cell}", split_special_tokens=True)
    assert_classified(row, ids + oracle.encode("<|im_end|>\n<|im_start|>assistant\n"), "")


def test_100_rows_decode_their_shared_instruction_once(scorer, monkeypatch):
    decoded, instruction = [], STORY[:900]
    monkeypatch.setattr(scorer.model.scorers, "_on_progress", lambda p: decoded.append(p.decoded))
    rows = [{"body": f"{word} {n}"} for n, word in enumerate(STORY.split()[:100])]
    found = scored(scorer, rows, labels=["yes", "no"], prompt=f"{instruction}\n{PROMPT}")
    assert len(found) == 100 and not any(row["error"] for row in found)
    prompts = [oracle.encode(f"{instruction}\nTicket: {row['body']} Team:") for row in rows]
    distinct = {tuple(ids[: n + 1]) for ids in prompts for n in range(len(ids))}
    shared = len(oracle.encode(instruction))
    assert shared > 100 and len(distinct) <= sum(decoded) < len(distinct) + shared


def test_a_row_that_is_too_long_or_gives_nan_costs_no_other(scorer):
    rows = [{"body": text} for text in ("a", scorer.detokenize([666]), "word " * 99, "b")]
    with Scorer(models.path("broken"), threads=1, max_context=64) as broken:
        first, nan, long, last = scored(broken, rows, labels=LABELS, prompt="{{ body }} Team:")
    assert "NaN" in nan["error"] and "maximum context length" in long["error"]
    assert first["label"] and last["label"]


@pytest.mark.parametrize(
    ("prompt", "options", "label", "spelled"),
    [
        ("{{ a }} Team:", {}, "(A)", " (A)"),
        ("Say {{ a }}", {}, "yes", " yes"),
        ("{{ a }} Team:", {}, " yes", " yes"),
        ("{{ a }} Team:\n\n", {}, "yes", "yes"),
        ('{{ a }} {"team":"', {}, "yes", "yes"),
        ("{{ a }} 类别:", {}, "是", "是"),
        ("{{ a }} Team:", {"separator": ""}, "yes", "yes"),
    ],
)
def test_a_label_gets_the_space_that_the_model_would_write(prompt, options, label, spelled):
    found = dispatch.assignment_for(["a"], Options(labels=[label, "no"], prompt=prompt, **options))
    assert found.labels[0] == spelled


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        (["--prompt", "{{ bodi }}"], "did you mean body"),
        (["--prompt", "{body}"], "reads no column"),
        (["--prompt", "{{ body"], "is not Jinja"),
        ([], "give two or more --labels and a --prompt"),
        (["--prompt", PROMPT, "--per", "word"], "--per do not apply"),
        (["--prompt", PROMPT, "--truth-field", "n"], "line 1: \"n\" is '0', which is none of"),
    ],
)
def test_a_mistake_is_refused_before_the_model_is_opened(tmp_path, flags, phrase):
    source = save(tmp_path / "in.jsonl", [{"body": "a", "n": 0}])
    with pytest.raises(InputError, match=phrase):
        score("absent.gguf", source, "-o", tmp_path / "out.csv", "--labels", "a", "b", *flags)


def test_a_line_break_that_the_shell_left_as_two_characters_is_refused(capsys):
    assert cli.parse(["m", "i", "-o", "o", "--prompt", 'a{{ "\\n" }}']).prompt
    with pytest.raises(SystemExit):
        cli.parse(["m", "i", "-o", "o", "--prompt", "a\\nTeam:"])
    assert "two characters" in capsys.readouterr().err


def test_a_true_label_that_datasets_stores_as_a_number_has_its_name(tmp_path):
    import datasets

    kinds = {"body": datasets.Value("string"), "label": datasets.ClassLabel(names=["no", "yes"])}
    rows = [{"body": "a", "label": 1}, {"body": "b", "label": -1}]
    datasets.Dataset.from_list(rows, datasets.Features(kinds)).to_parquet(tmp_path / "in.parquet")
    flags = "--labels", "yes", "no", "--prompt", PROMPT, "--truth-field", "label", "--prefix", "m_"
    done = score(models.path("tiny"), tmp_path / "in.parquet", "-o", tmp_path / "o.parquet", *flags)
    is_right = load(tmp_path / "o.parquet")[0]["m_label"] == "yes"
    assert f"{is_right:d} of the 1 rows" in done.said
    assert done.said.splitlines()[-2].split() == ["yes", f"{is_right:d}", f"{not is_right:d}"]
