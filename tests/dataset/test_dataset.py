"""scoreproxy-score from end to end, against the library."""

import dataclasses
import math
import random
import re
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from scorer import InputError, Scorer
from scorer.dataset import reading
from support import models, oracle
from support.datasets import load, preferences, save, score, scored
from support.texts import STORY

ONE_THREAD = ("--settings", "threads=1")
NO_FAULT = {"caveat": None, "error": None}
ASKED = [{"role": "user", "content": "Which gas?"}]


def said(content):
    return {"role": "assistant", "content": content}


@pytest.fixture(scope="module")
def scorer():
    with Scorer(models.path("tiny"), threads=1, max_context=256) as scorer:
        yield scorer


def totals(*scores, side=""):
    logprob, n_tokens = math.fsum(s.logprob for s in scores), sum(s.n_tokens for s in scores)
    values = {"logprob": logprob, "n_tokens": n_tokens, "perplexity": math.exp(-logprob / n_tokens)}
    return {side + name: value for name, value in values.items()}


def test_texts_of_any_length_with_their_tokens_and_words(scorer):
    texts, size = [STORY[:300], "a \x04", "Owls 🦉"], {"window": 30, "stride": 20}
    rows = scored(scorer, [{"text": t} for t in texts], tokens=True, bow_correction=True, **size)
    assert "has no tokens" in rows.pop(1)["error"]
    for text, row in zip(texts[::2], rows, strict=True):
        tokens = map(dataclasses.asdict, scorer.score_tokens(text, moments=True, **size))
        assert [token | {"top": ()} for token in row.pop("tokens")] == list(tokens)
        words = scorer.score_words(text, bow_correction=True, **size)
        assert row.pop("words") == list(map(dataclasses.asdict, words))
        whole = scorer.perplexity(text, **size)
        assert row == totals(whole) | {"bits_per_byte": whole.bits_per_byte, "error": None}


def test_a_chat_is_the_sum_of_the_assistants_turns(scorer):
    chat = [*ASKED, said("Air"), *ASKED, said("Neon")]
    (row,) = scored(scorer, [{"messages": chat}], tokens=True)
    assert "".join(token["text"] for token in row.pop("tokens")) == "Air<|im_end|>Neon<|im_end|>"
    assert row == totals(*scorer.score([(chat[:n], chat[n]) for n in (1, 3)])) | NO_FAULT


def test_a_plain_answer_ends_in_eos(scorer):
    (row,) = scored(scorer, [{"prompt": "The sky is", "completion": " blue"}], no_template=True)
    expected = oracle.scores("tiny", [*oracle.encode("The sky is blue"), 0])[-2:].sum()
    assert (row["n_tokens"], row["logprob"]) == (2, pytest.approx(expected, abs=2e-2))


def test_a_long_row_is_an_error_unless_it_may_be_cut(scorer):
    rows = [{"context": "word " * n, "continuation": "end"} for n in (300, 3)]
    long, short = scored(scorer, rows)
    assert "maximum context length is 256" in long["error"] and "--truncate" in long["error"]
    assert short == totals(*scorer.score([("word " * 3, "end")])) | {"error": None}
    assert [row["truncated"] for row in scored(scorer, rows, truncate=True)] == [True, False]


def test_chats_on_a_base_model_are_refused_for_the_whole_run(scorer, monkeypatch):
    monkeypatch.setattr(scorer, "chat_template", None)
    with pytest.raises(InputError, match=r"no chat template.*--no-template"):
        scored(scorer, [{"prompt": "a", "completion": "b"}])


def test_one_row_comes_out_for_each_row_in_and_a_bad_one_costs_no_other(scorer, tmp_path):
    good = {"prompt": "Which gas?", "chosen": "Air", "rejected": "Neon"}
    nan = good | {"rejected": scorer.detokenize([666]) + " gives NaN in this model"}
    first = save(tmp_path / "a.jsonl", [good | {"id": 7}, "{cut", nan, good | {"chosen": ""}])
    (second := tmp_path / "b.csv").write_text("Prompt;Chosen;Rejected\r\nWhich gas?;Air;Neon\r\n")
    done = score(models.path("broken"), first, second, "-o", tmp_path / "o.parquet", *ONE_THREAD)
    rows, (air, neon) = (
        load(tmp_path / "o.parquet"),
        scorer.score([(ASKED, said(a)) for a in ("Air", "Neon")]),
    )
    expected = totals(air, side="chosen_") | totals(neon, side="rejected_") | {"error": None}
    for row in rows[0], rows[4]:
        assert {name: row[name] for name in expected} == pytest.approx(expected)
    assert [row["id"] for row in rows] == [7, None, None, None, None]
    errors = [
        "a.jsonl, line 2: this is not JSON",
        "rejected: the model computed NaN",
        '"chosen" is',
    ]
    for row, error in zip(rows[1:4], errors, strict=True):
        assert row["error"].startswith(error) and row["chosen_logprob"] is None
    assert done.status == 1 and "a.jsonl, line 3: rejected" in done.said and "5/5" in done.said


def test_a_folder_of_texts_on_a_llama_server(tiny, scorer, tmp_path):
    (folder := tmp_path / "texts").mkdir()
    (folder / "a.txt").write_bytes(b"\xef\xbb\xbfOwls hunt\r\nat night\r\n")
    done = score(tiny.upstream.url, folder, "--output", tmp_path / "out.jsonl", "--tokens")
    (row,) = load(tmp_path / "out.jsonl")
    assert (done.status, row["file"], row["text"]) == (0, "a.txt", "Owls hunt\nat night")
    assert row["logprob"] == pytest.approx(scorer.perplexity(row["text"]).logprob, abs=2e-2)
    assert "error" not in row and row["tokens"][0]["entropy"] is None and "are null" in done.said


def test_killed_at_random_moments_it_writes_the_file_of_an_unbroken_run(tmp_path, monkeypatch):
    source, draw = save(tmp_path / "in.jsonl", preferences(80, 6)), random.Random(0)
    words = [models.path("tiny"), source, *ONE_THREAD, "-o", output := tmp_path / "out.csv"]
    for _ in range(2):
        command, shown = [sys.executable, "-m", "scorer.dataset", *words], b""
        with subprocess.Popen(command, stderr=subprocess.PIPE) as process:
            while not re.search(rb"[1-9]\d+ tokens", shown):
                shown += (more := process.stderr.read1())
                assert more, shown
            time.sleep(draw.uniform(0, 0.03))
            process.kill()
    assert not output.exists()
    with pytest.raises(InputError, match=r"begun with other settings \(cache_type_k"):
        score(*words, "--settings", "cache_type_k=q8_0")
    resumed = score(*words)
    assert 8 < int(re.search(r"Resuming after (\d+) of 80 rows", resumed.said)[1]) < 80
    monkeypatch.setattr(reading, "_CHUNK_CHARACTERS", 5000)  # nor do the chunks matter
    assert resumed.status == score(*words[:-1], tmp_path / "whole.csv").status == 1
    assert output.read_bytes() == (tmp_path / "whole.csv").read_bytes()
    again = score(*words)
    assert again.status == 1 and "already complete" in again.said


def test_the_manuals_recipes(scorer, tmp_path, monkeypatch, capsys):
    page = (Path(__file__).parents[2] / "docs" / "data.md").read_text(encoding="utf-8")
    texts = [STORY[n : n + 40] for n in range(0, 160, 40)]
    monkeypatch.chdir(tmp_path)
    Path("model.gguf").symlink_to(models.path("tiny"))
    save(Path("corpus.jsonl"), [{"text": text} for text in texts])
    for kind, code in re.findall(r"```(\w+)\n(.*?)```", page.partition("## Recipes")[2], re.S):
        if "trl" in code:
            continue  # the opt-in tier runs it, with the real trainer
        if kind == "sh":
            score(*code.split()[1:], *ONE_THREAD)
        else:
            exec(code.replace('"model.gguf"', '"model.gguf", threads=1'), {})
    kept = sorted(texts, key=lambda text: scorer.perplexity(text).perplexity)[:2]
    assert {row["text"] for row in load(Path("filtered.jsonl"))} == set(kept)
    min_k = capsys.readouterr().out
    ids = oracle.encode("It was the best of times, it was the worst of times")
    rows = oracle.rows("tiny", ids)[:-1].astype(float)
    mean = (np.exp(rows) * rows).sum(1)
    spread = np.sqrt((np.exp(rows) * rows**2).sum(1) - mean**2)
    lowest = np.sort((oracle.scores("tiny", ids) - mean) / spread)[:2]
    assert float(min_k) == pytest.approx(lowest.mean(), abs=2e-2)


def test_trls_rule_scores_text_plainly_and_a_reply_to_the_end_of_its_rendering(scorer):
    plain = {"prompt": "The sky is", "chosen": " blue.", "rejected": " red."}
    chat = {"prompt": ASKED, "chosen": [said("Air")], "rejected": [said("Neon")]}
    header = "<|im_start|>user\nWhich gas?<|im_end|>\n<|im_start|>assistant\n"
    texts = [("The sky is", " blue.<|endoftext|>"), (header, "Air<|im_end|>\n")]
    for row, (before, after) in zip(scored(scorer, [plain, chat], trl=True), texts, strict=True):
        values = oracle.scores("tiny", oracle.encode(before + after))[-len(oracle.encode(after)) :]
        assert list(row) == ["ref_chosen_logps", "ref_rejected_logps", "error"]
        assert row["ref_chosen_logps"] == pytest.approx(values.sum(), abs=2e-2)


def test_trl_refuses_a_quantised_reference_unless_it_is_allowed(scorer, monkeypatch):
    rows, info = [{"prompt": "a", "chosen": " b", "rejected": " c"}], scorer.load()
    quantised = dataclasses.replace(info, tensor_bytes=info.parameters)
    monkeypatch.setattr(scorer, "load", lambda: quantised)
    with pytest.raises(InputError, match=r"8\.0 bits a weight.*--allow-quantised"):
        scored(scorer, rows, trl=True)
    assert scored(scorer, rows, trl=True, allow_quantised=True)[0]["error"] is None
