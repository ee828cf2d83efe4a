"""scoreproxy-compare from end to end, against Transformers and lm-eval's own `hf`."""

import io
import json
import os
import shutil
import signal
import subprocess
import sys
import zipfile
from contextlib import redirect_stderr, redirect_stdout
from types import SimpleNamespace

import lm_eval
import numpy as np
import pytest
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager
from playwright.sync_api import sync_playwright
from scipy import stats

from scorer import InputError, ScorerError
from scorer.compare import arguments, command
from scorer.compare.reference import Reference
from scorer.library.bulk import BulkScorer
from tests.support import models, oracle
from tests.support.harness import TASKS
from tests.support.texts import STORY

CONTEXT = 48
MARKUP = "<img src=x onerror=alert(1)></td><script>alert(2)</script>\x1b[2J"
TEXTS = {"a.txt": f"{STORY}\n{STORY[::-1]}", "<i>[red]b.txt": f"{MARKUP} " * 3 + "end"}
NEAR, FAR, SAME, BROKEN = range(4)


def compare(*words):
    with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err:
        status = command.run(arguments.parse(list(map(str, words))))
    return SimpleNamespace(status=status, table=out.getvalue(), progress=err.getvalue())


def near():
    return f"{models.path('tiny')}:lora={models.path('lora1')}:0.125"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """One run with every kind of output, and a last candidate whose weights do not load."""
    folder = tmp_path_factory.mktemp("compare")
    (folder / "texts").mkdir()
    for name, text in TEXTS.items():
        (folder / "texts" / name).write_text(text)
    weights = models.path("tiny").read_bytes()
    (folder / "<b>.gguf").write_bytes(weights.replace(b"blk.2.attn_q.", b"blk.2.attn_x.", 1))
    words = [models.path("tiny"), near(), models.path("other"), models.path("tiny")]
    words += [folder / "<b>.gguf", "--text", folder / "texts", "--context", CONTEXT]
    words += ["--tasks", "own_sums", "--include_path", TASKS, "--limit", 24]
    words += ["--json", folder / "out.json", "--report", folder / "out.html"]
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
    assert result["kl"]["mean"] == pytest.approx(kl.mean(), rel=0.01)
    later = np.concatenate([np.arange(part.shape[1]) % (CONTEXT - 1) for part in parts.values()])
    assert result["kl_without_first"] == pytest.approx(kl[later > 0].mean(), rel=0.01)
    assert result["kl"]["median"] == pytest.approx(np.median(kl), rel=0.02)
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
    assert [task["changed"] for task in result["tasks"]] == [0, 0]


def test_accuracies_and_flips_are_those_of_lm_evals_samples(run):
    manager = TaskManager(include_path=str(TASKS), include_defaults=False)

    def samples(name):
        lm = HFLM(oracle._model(name), tokenizer=oracle._tokenizer(), batch_size=32)
        options = {"task_manager": manager, "limit": 24, "bootstrap_iters": 0}
        return lm_eval.simple_evaluate(lm, tasks=["own_sums"], **options)["samples"]["own_sums"]

    ours, theirs = samples("tiny"), samples("other")
    results = zip(run.reference["tasks"], run.candidates[FAR]["tasks"], strict=True)
    for metric, (reference, result) in zip(("acc", "acc_norm"), results, strict=True):
        before, after = (np.array([s[metric] for s in some], bool) for some in (ours, theirs))
        lost, gained = np.sum(before & ~after), np.sum(after & ~before)
        assert result["metric"] == metric and lost and gained
        assert reference["accuracy"]["value"] == before.mean()
        assert result["accuracy"]["value"] == after.mean()
        assert (result["right_to_wrong"], result["wrong_to_right"]) == (lost, gained)
        assert result["p_value"] == pytest.approx(stats.binomtest(lost, lost + gained).pvalue)
        pairs = {(p["first"], p["second"], p["metric"]): p for p in run.task_pairs}
        pair = pairs[FAR, SAME, metric]
        assert (pair["only_first"], pair["only_second"]) == (gained, lost)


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
    assert "Too little data in own_sums" in run.table
    assert all(pair["distinguishable"] for pair in run.pairs) and len(run.pairs) == 3
    assert f"{run.tokens}/{run.tokens}" in run.progress


def test_the_report_loads_nothing_and_keeps_text_as_text(run):
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        requests = []
        page.on("request", lambda request: requests.append(request.url))
        page.goto((run.folder / "out.html").as_uri())
        assert len(requests) == 1 and page.locator("svg").count() == 2
        assert page.locator("img, script, i, b").count() == 0
        text = page.text_content("body")
        assert "<i>[red]b.txt" in text and "<b>.gguf failed" in text
        moved = run.candidates[NEAR]["moved_most"]
        spread = run.candidates[NEAR]["kl"]
        assert spread["max"] >= moved[0]["kl"] > spread["p99"] > moved[-1]["kl"] > spread["p90"]
        for token in moved:
            assert token["before"] + token["token"] + token["after"] in TEXTS[token["file"]]
        assert page.locator("mark").count() == 2 * len(moved)


def test_a_saved_reference_stands_in_for_the_model_and_the_inputs(run, tmp_path):
    done = compare(
        run.saved, near(), near(), "--json", tmp_path / "out.json", "--settings", "threads=1"
    )
    results = json.loads((tmp_path / "out.json").read_text())
    assert results["reference"] == run.reference
    assert results["candidates"] == [run.candidates[NEAR]] * 2
    assert done.status == 0 and "cannot tell" in done.table
    with pytest.raises(InputError, match="drop --text"):
        compare(run.saved, near(), "--text", run.folder / "texts")


def test_numpy_reads_a_saved_reference_as_the_manual_says(run):
    with np.load(run.saved, allow_pickle=False) as saved:
        header, sketches = json.loads(saved["header.json"]), saved["sketches"]
        assert saved["scored"].sum() == run.tokens
        rows = saved["windows"]["length"] - 1
    copies = np.concatenate([[1 + min(count // 32, 15)] + [1] * (count - 1) for count in rows])
    assert len(sketches) == copies.sum() > run.tokens
    sketches = sketches[np.cumsum(copies) - 1]
    assert (header["format"], header["version"]) == ("scoreproxy-reference", 1)
    assert np.exp(-sketches["logprob"].mean()) == pytest.approx(
        run.reference["perplexity"]["value"]
    )
    with zipfile.ZipFile(run.saved) as archive:
        assert archive.getinfo("sketches.npy").compress_size < 2300 * run.tokens


def _array(change):
    def rewrite(data):
        stream = io.BytesIO()
        np.save(stream, change(np.load(io.BytesIO(data))))
        return stream.getvalue()

    return rewrite


def _with(field, value):
    def change(records):
        records[field][-1] = value
        return records

    return _array(change)


@pytest.mark.parametrize(
    ("member", "rewrite", "message"),
    [
        ("header.json", lambda d: d.replace(b'"version": 1', b'"version": 2'), "version 2"),
        ("header.json", lambda d: b"[]", "another format"),
        ("tasks.json", lambda d: b"[]", "answers do not match"),
        ("tokens.npy", _array(lambda a: a.astype(object)), "another type"),
        ("tokens.npy", _array(lambda a: a + 49152), "outside the vocabulary"),
        ("tokens.npy", lambda d: d[:-4], "another length"),
        ("windows.npy", _with("length", 10**9), "windows do not match"),
        ("sketches.npy", _array(lambda a: a[1:]), "sketches do not match"),
        ("sketches.npy", _with("ids", -1), "no distribution"),
        ("sketches.npy", _with("logprobs", np.nan), "no distribution"),
        ("sketches.npy", _with("tail_mass", 0), "no distribution"),
        ("answers.npy", None, "answers.npy"),
    ],
)
def test_a_saved_reference_is_not_trusted(run, tmp_path, member, rewrite, message):
    path = tmp_path / "changed.zip"
    with zipfile.ZipFile(run.saved) as old, zipfile.ZipFile(path, "w", compresslevel=1) as new:
        for name in old.namelist():
            if name != member:
                new.writestr(name, old.read(name))
            elif rewrite:
                new.writestr(name, rewrite(old.read(name)), zipfile.ZIP_DEFLATED)
    with pytest.raises(InputError, match=f"changed.zip.*{message}"):
        Reference(path)


def test_an_archive_that_unpacks_to_too_much_is_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "bomb.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("header.json", b" " * 80_000_000)
    with pytest.raises(InputError, match="unpacks to too much"):
        Reference(tmp_path / "bomb.zip")


def test_a_download_that_is_cut_short_or_has_a_wrong_byte_is_refused(run, tmp_path):
    data, path = run.saved.read_bytes(), tmp_path / "damaged.zip"
    middle = len(data) // 2
    for damaged in (data[:middle], data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :]):
        path.write_bytes(damaged)
        with pytest.raises(InputError, match=r"damaged\.zip is damaged"):
            compare(path, near())


def test_an_interrupted_run_resumes_to_the_same_file(tmp_path):
    (tmp_path / "text").write_text(STORY * 11)
    words = [models.path("tiny"), "--settings", "threads=1", "--text", tmp_path / "text"]
    words += ["--save-reference"]
    process = subprocess.Popen(
        [sys.executable, "-m", "scorer.compare", *words, tmp_path / "resumed"],
        stderr=subprocess.PIPE,
        env=os.environ | {"TQDM_MININTERVAL": "0"},
    )
    progress = b""
    while b" 511/" not in progress:
        progress += (part := process.stderr.read1())
        assert part, progress
    process.send_signal(signal.SIGTERM)
    assert b"the same command resumes it" in process.communicate()[1]
    assert process.returncode == 130
    assert {path.name for path in tmp_path.iterdir()} == {"text", "resumed.partial"}

    assert "Resuming after " in compare(*words, tmp_path / "resumed").progress
    compare(*words, tmp_path / "whole")
    assert (tmp_path / "resumed").read_bytes() == (tmp_path / "whole").read_bytes()
    assert {path.name for path in tmp_path.iterdir()} == {"text", "resumed", "whole"}


def _cut_short(folder):
    (folder / "cut.gguf").write_bytes(models.path("tiny").read_bytes()[:-1000])
    return folder / "cut.gguf"


def _cut_adapter(folder):
    (folder / "cut.gguf").write_bytes(models.path("lora1").read_bytes()[:-1000])
    return f"{models.path('tiny')}:lora={folder / 'cut.gguf'}"


def _other_piece(folder):
    """`tiny`, with two ordinary pieces swapped that the inputs do not hold."""
    caret, underscore = (b"\1" + bytes(7) + piece for piece in (b"^", b"_"))
    weights = models.path("tiny").read_bytes()
    (folder / "swapped.gguf").write_bytes(
        weights.replace(caret + underscore, underscore + caret, 1)
    )
    return folder / "swapped.gguf"


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda folder: folder / "absent.gguf", "absent.gguf: No such file"),
        (_cut_short, "could not load .*cut.gguf"),
        (_cut_adapter, "cut.gguf is damaged"),
        (_other_piece, "swapped.gguf has another vocabulary: token 78"),
        (lambda _: f"{models.path('tiny')}:cache_typ=q4_0", "did you mean cache_type"),
        (lambda _: f"{models.path('tiny')}:max_context=32", "lower --context"),
    ],
)
def test_errors_come_before_any_model_is_scored(run, tmp_path, monkeypatch, make, message):
    monkeypatch.setattr(BulkScorer, "load", lambda _: pytest.fail("a model was loaded"))
    with pytest.raises(ScorerError, match=message):
        compare(models.path("tiny"), make(tmp_path), "--text", run.folder / "texts")


def test_an_output_may_not_replace_an_input(run):
    text = run.folder / "texts" / "a.txt"
    with pytest.raises(InputError, match="already reads"):
        compare(models.path("tiny"), near(), "--text", text.parent, "--json", text)
