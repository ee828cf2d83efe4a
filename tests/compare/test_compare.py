"""scoreproxy-compare from end to end, against Transformers and lm-eval's own `hf`."""

import json
import re
import zipfile
from types import SimpleNamespace

import numpy as np
import pytest
from lm_eval.models.huggingface import HFLM
from scipy import stats

from scorer import ScorerError
from scorer.library.scorer import Scorer
from support import models, oracle, small_models
from support.compare import assert_all_in_view, browser_page, by_lm_eval, compare
from support.harness import TASKS
from support.texts import STORY

CONTEXT = 48
MARKUP = "<img src=x onerror=alert(1)></td><script>alert(2)</script>\x1b[2J"
TEXTS = {"a.txt": f"{STORY}\n{STORY[::-1]}", "<i>[red]b.txt": f"{MARKUP} " * 3 + "end"}
TASK_NAMES = "own_sums,own_last_word,own_rolling"
NEAR, FAR, SAME, BROKEN = range(4)


def near():
    return f"{models.path('tiny')}:lora={models.path('lora1')}:0.125"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """One run with every kind of output, whose last candidate has weights that do not load."""
    folder = tmp_path_factory.mktemp("compare")
    (folder / "texts").mkdir()
    for name, text in TEXTS.items():
        (folder / "texts" / name).write_text(text)
    weights = models.path("tiny").read_bytes()
    (folder / "<b>.gguf").write_bytes(weights.replace(b"blk.2.attn_q.", b"blk.2.attn_x.", 1))
    words = [models.path("tiny"), near(), models.path("other"), models.path("tiny")]
    words += [folder / "<b>.gguf", "--text", folder / "texts", "--context", CONTEXT]
    words += ["--tasks", TASK_NAMES, "--include_path", TASKS, "--limit", 24]
    words += ["--json", folder / "out.json", "--report", folder / "out.html"]
    words += ["--markdown", folder / "out.md"]
    done = compare(*words, "--save-reference", folder / "saved.zip", "--settings", "threads=1")
    results = json.loads((folder / "out.json").read_text())
    return SimpleNamespace(**vars(done), **results, folder=folder, saved=folder / "saved.zip")


def exact(text, name, lora):
    """For each scored token: KL, whether the top tokens agree, and both log-probabilities."""
    ids, columns = oracle.encode(text), []
    for start in range(0, len(ids) - 1, CONTEXT):
        window = ids[start : start + CONTEXT]
        p, q = oracle.rows("tiny", window)[:-1], oracle.rows(name, window, lora)[:-1]
        true = np.arange(len(p)), window[1:]
        kl = np.sum(np.exp(p) * (p - q), axis=1, dtype=float)
        columns.append([kl, p.argmax(axis=1) == q.argmax(axis=1), p[true], q[true]])
    return np.concatenate(columns, axis=1)


@pytest.mark.parametrize(
    ("index", "name", "lora"), [(NEAR, "tiny", ((1, 0.125),)), (FAR, "other", ())]
)
def test_the_numbers_are_those_of_transformers_full_logits(run, index, name, lora):
    result = run.candidates[index]
    parts = {file: exact(TEXTS[file], name, lora) for file in sorted(TEXTS)}
    kl, agrees, ours, theirs = np.concatenate(list(parts.values()), axis=1)
    assert run.tokens == len(kl) > 400
    # Random weights give flat rows, which are the estimate's worst case.
    later = np.concatenate([np.arange(part.shape[1]) % (CONTEXT - 1) for part in parts.values()])
    assert result["kl"]["mean"] == pytest.approx(kl[later > 0].mean(), rel=0.01)
    assert [(p["first"], p["last"]) for p in result["kl_by_position"]][::4] == [(2, 3), (32, 47)]
    for part in result["kl_by_position"]:
        inside = kl[(part["first"] <= later + 1) & (later + 1 <= part["last"])]
        assert part["tokens"] == len(inside)
        assert part["kl"]["value"] == pytest.approx(inside.mean(), rel=0.05)
    assert result["kl"]["median"] == pytest.approx(np.median(kl[later > 0]), rel=0.02)
    assert result["top_agreement"]["value"] == pytest.approx(agrees.mean(), abs=0.01)
    assert run.reference["perplexity"]["value"] == pytest.approx(np.exp(-ours.mean()), rel=1e-3)
    assert result["perplexity"]["value"] == pytest.approx(np.exp(-theirs.mean()), rel=1e-3)
    ratio, change = np.exp(np.mean(ours - theirs)), np.exp(theirs) - np.exp(ours)
    assert result["perplexity_ratio"]["value"] == pytest.approx(ratio, rel=1e-3)
    assert result["true_token_change"]["mean"] == pytest.approx(change.mean(), rel=0.1)
    assert result["true_token_change"]["rms"] == pytest.approx(
        np.hypot(change.mean(), change.std()), rel=0.02
    )
    for file, (file_name, part) in zip(result["files"], parts.items(), strict=True):
        assert (file["name"], file["tokens"]) == (file_name, part.shape[1])
        assert file["kl"]["mean"] == pytest.approx(part[0].mean(), rel=0.03)


def test_of_a_chat_only_the_assistants_turn_counts(tmp_path):
    turns = [{"from": "human", "value": STORY[:80]}, {"from": "gpt", "value": STORY[80:200]}]
    (tmp_path / "chat.jsonl").write_text(json.dumps({"conversations": turns}))
    words = [models.path("tiny"), models.path("other"), "--chats", tmp_path / "chat.jsonl"]
    assert compare(*words, "--json", tmp_path / "out.json", "--settings", "threads=1").status == 0
    results = json.loads((tmp_path / "out.json").read_text())
    prompt = f"<|im_start|>user\n{STORY[:80]}<|im_end|>\n<|im_start|>assistant\n"
    ids, first = oracle.encode(f"{prompt}{STORY[80:200]}<|im_end|>"), len(oracle.encode(prompt))
    p, q = (oracle.rows(name, ids)[first - 1 : -1] for name in ("tiny", "other"))
    assert results["tokens"] == len(p)
    expected = np.sum(np.exp(p) * (p - q), axis=1).mean()
    assert results["candidates"][0]["kl"]["mean"] == pytest.approx(expected, rel=0.03)


def test_a_model_against_itself_gives_zero(run):
    result = run.candidates[SAME]
    assert result["system_fingerprint"] == run.reference["system_fingerprint"]
    assert result["kl"]["max"] == 0 and result["top_agreement"]["value"] == 1
    assert result["perplexity_ratio"]["value"] == 1
    assert [task["changed"] for task in result["tasks"]] == [0, 0, 0]
    assert {measure["difference"]["value"] for measure in result["task_metrics"]} == {0}


@pytest.fixture(scope="module")
def of_hf():
    """The results of its own `hf`, for the reference and for the far candidate."""
    options = {"tasks": TASK_NAMES.split(","), "limit": 24, "bootstrap_iters": 0}
    hf = {"tokenizer": oracle._tokenizer(), "batch_size": 32, "max_length": 64}
    return [
        by_lm_eval(HFLM(oracle._model(name), **hf), TASKS, **options) for name in ("tiny", "other")
    ]


def test_the_other_metrics_are_lm_evals(run, of_hf):
    for model, expected in zip((run.reference, run.candidates[FAR]), of_hf, strict=True):
        found = {(m["task"], m["metric"]): m["value"]["value"] for m in model["task_metrics"]}
        assert [metric for _, metric in sorted(found)] == ["perplexity", "word_perplexity"]
        for (task, metric), value in found.items():
            assert value == pytest.approx(expected["results"][task][f"{metric},none"], rel=5e-3)
        (greedy,) = (task for task in model["tasks"] if task["task"] == "own_last_word")
        assert greedy["accuracy"]["value"] == expected["results"]["own_last_word"]["acc,none"]
        assert (greedy["accuracy"]["value"] > 0) == (model is run.reference)


def test_accuracies_and_flips_are_those_of_lm_evals_samples(run, of_hf):
    ours, theirs = (results["samples"]["own_sums"] for results in of_hf)
    both = zip(run.reference["tasks"], run.candidates[FAR]["tasks"], strict=True)
    results = [pair for pair in both if pair[0]["task"] == "own_sums"]
    for metric, (reference, result) in zip(("acc", "acc_norm"), results, strict=True):
        before, after = (np.array([s[metric] for s in some], bool) for some in (ours, theirs))
        lost, gained = np.sum(before & ~after), np.sum(after & ~before)
        assert result["metric"] == metric and lost and gained
        assert reference["accuracy"]["value"] == before.mean()
        assert result["accuracy"]["value"] == after.mean()
        assert (result["right_to_wrong"], result["wrong_to_right"]) == (lost, gained)
        assert result["p_value"] == pytest.approx(stats.binomtest(lost, lost + gained).pvalue)
        pairs = {(p["first"], p["second"], p["task"], p["metric"]): p for p in run.task_pairs}
        pair = pairs[FAR, SAME, "own_sums", metric]
        assert (pair["only_first"], pair["only_second"]) == (gained, lost)


def test_the_noise_floor_is_rounding_and_the_reference_itself_is_not_the_closest(run):
    assert 0 < run.noise_floor["kl"] < 1e-5 and run.noise_floor["tokens"] > 300
    assert "noise floor" in run.table and run.closest == NEAR


def test_a_candidate_that_does_not_load_loses_no_others_results(run):
    names = ["tiny.gguf:lora=lora1.gguf:0.125", "other.gguf", "tiny.gguf", "<b>.gguf"]
    assert [candidate["name"] for candidate in run.candidates] == names
    assert [bool(candidate["kl"]) for candidate in run.candidates] == [True, True, True, False]
    assert run.status == 1 and "blk.2.attn_q" in run.candidates[BROKEN]["error"]
    assert "<b>.gguf failed" in run.table


def test_the_terminal_shows_the_numbers_and_says_what_they_cannot_tell(run):
    assert f"{run.candidates[FAR]['kl']['mean']:.3g}" in run.table
    assert "<i>[red]b.txt" in run.table and "\x1b" not in run.table
    assert "Too little data for KL at 99% and 99.9%" in run.table
    assert re.search("Too little data in .*own_sums", run.table)
    assert all(pair["distinguishable"] for pair in run.pairs) and len(run.pairs) == 3
    assert f"{run.tokens}/{run.tokens}" in run.progress


def test_the_report_loads_nothing_and_keeps_text_as_text(run):
    with browser_page() as page:
        requests = []
        page.on("request", lambda request: requests.append(request.url))
        page.goto((run.folder / "out.html").as_uri())
        assert len(requests) == 1 and page.locator("svg").count() == 4
        assert page.locator("img, script, i, b").count() == 0
        text = page.text_content("body")
        assert "<i>[red]b.txt" in text and "<b>.gguf failed" in text
        moved = run.candidates[NEAR]["moved_most"]
        spread = run.candidates[NEAR]["kl"]
        assert spread["max"] >= moved[0]["kl"] > spread["p99"] > moved[-1]["kl"] > spread["p90"]
        for token in moved:
            assert token["before"] + token["token"] + token["after"] in TEXTS[token["file"]]
        assert page.locator("mark").count() == 2 * len(moved)
        assert_all_in_view(page)


def test_a_saved_reference_stands_in_for_the_model_and_the_inputs(run, tmp_path):
    done = compare(
        run.saved, near(), near(), "--json", tmp_path / "out.json", "--settings", "threads=1"
    )
    results = json.loads((tmp_path / "out.json").read_text())

    def without_rolling(model):  # its metric needs the task's code
        kept = [measure for measure in model["task_metrics"] if measure["task"] != "own_rolling"]
        return model | {"task_metrics": kept}

    assert results["reference"] == without_rolling(run.reference)
    assert results["candidates"] == [without_rolling(run.candidates[NEAR])] * 2
    assert "own_rolling: word_perplexity can be computed only by" in done.table
    assert done.status == 0 and "cannot tell" in done.table


def test_numpy_reads_a_saved_reference_as_the_manual_says(run):
    with np.load(run.saved, allow_pickle=False) as saved:
        header, sketches = json.loads(saved["header.json"]), saved["sketches"]
        assert saved["scored"].sum() == run.tokens
        rows = saved["windows"]["length"] - 1
    copies = np.concatenate([[1 + min(count // 32, 15)] + [1] * (count - 1) for count in rows])
    assert len(sketches) == copies.sum() > run.tokens
    sketches = sketches[np.cumsum(copies) - 1]
    assert (header["format"], header["version"]) == ("scoreproxy-reference", 3)
    assert np.exp(-sketches["logprob"].mean()) == pytest.approx(
        run.reference["perplexity"]["value"]
    )
    with zipfile.ZipFile(run.saved) as archive:
        assert archive.getinfo("sketches.npy").compress_size < 2300 * run.tokens


def test_a_model_card_has_one_table_with_kl_perplexity_and_tasks(run):
    lines = (run.folder / "out.md").read_text(encoding="utf-8").splitlines()
    header, _, *rows = (line for line in lines if line.startswith("|"))
    assert len(rows) == 5 and header.count("|") == rows[0].count("|")
    assert all(name in header for name in ("Mean KL", "Perplexity", "own_sums", "Mean |"))


def test_another_vocabulary_is_refused_where_only_kl_is_asked_for(tmp_path):
    swapped = _changed(small_models.write(tmp_path), "near.gguf", _swap_pieces)
    with pytest.raises(ScorerError, match=r"another vocabulary: token 985.*--tasks"):
        compare(tmp_path / "base.gguf", swapped)


def _changed(folder, name, change):
    (folder / "changed.gguf").write_bytes(change((folder / name).read_bytes()))
    return folder / "changed.gguf"


def _cut_short(data):
    return data[:-100]


def _swap_pieces(data):
    """Swaps two ordinary pieces that the inputs do not hold."""
    first, second = (b"\2" + bytes(7) + piece for piece in (b"zx", b"zy"))
    return data.replace(first + second, second + first, 1)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda f: f / "absent.gguf", "absent.gguf: No such file"),
        (lambda f: _changed(f, "near.gguf", _cut_short), "could not load .*changed.gguf"),
        (lambda f: f"{f}/near.gguf:lora={f}/absent.gguf", "absent.gguf: No such file"),
        (lambda f: f"{f}/near.gguf:cache_typ=q4_0", "did you mean cache_type"),
        (lambda f: f"{f}/near.gguf:max_context=32", "lower --context"),
        (lambda f: f"{f}/near.gguf:add_bos=false", "set add_bos on the reference"),
    ],
)
def test_errors_come_before_any_model_is_scored(tmp_path, monkeypatch, make, message):
    monkeypatch.setattr(Scorer, "load", lambda _: pytest.fail("a model was loaded"))
    (tmp_path / "text").write_text(STORY)
    reference = small_models.write(tmp_path) / "base.gguf"
    with pytest.raises(ScorerError, match=message):
        compare(reference, make(tmp_path), "--text", tmp_path / "text")
