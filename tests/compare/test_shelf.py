"""One table for models of any family, against scoreproxy-eval's backend and lm-eval's own logs."""

import csv
import json
import math
import shutil
from types import SimpleNamespace

import psutil
import pytest
from lm_eval.loggers import EvaluationTracker

from proxy.harness.backend import ScoreproxyLM
from scorer import InputError, Scorer
from scorer.compare.inputs import stretches
from scorer.compare.measuring import answers
from scorer.worker.local import LocalModel
from support import models, servers, small_models
from support.compare import TEXT, assert_all_in_view, browser_page, by_lm_eval, compare
from support.harness import TASKS

NAMES, LIMIT = ["own_sums", "own_last_word"], 8
ASKED = ["--tasks", *NAMES, "--include_path", TASKS, "--limit", LIMIT, "--num_fewshot", 1]
ASKED += ["--settings", "threads=1"]
READ = ["--context", 24, "--chunks", 6]


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return small_models.write(tmp_path_factory.mktemp("models"))


def table(folder, *words):
    done = compare(*words, "--json", folder / "out.json")
    return SimpleNamespace(**vars(done), **json.loads((folder / "out.json").read_bytes()))


def cells(run, name):
    (n,) = (n for n, column in enumerate(run.grid["columns"]) if column["name"] == name)
    return [row["cells"][n] and row["cells"][n]["value"] for row in run.grid["rows"]]


def evaluated(model, folder, **options):
    """Runs lm-eval on our backend, and logs its samples as its command does."""
    backend, tracker = ScoreproxyLM(pretrained=str(model), threads=1), EvaluationTracker(folder)
    options = {"tasks": NAMES, "limit": LIMIT, "num_fewshot": 1, "bootstrap_iters": 0} | options
    results = by_lm_eval(backend, TASKS, evaluation_tracker=tracker, **options)
    backend.close()
    tracker.general_config_tracker.model_name = str(model)
    samples = results.pop("samples")
    tracker.save_results_aggregated(results, samples)
    for name, own in samples.items():
        tracker.save_results_samples(name, own)
    return results["results"]


@pytest.fixture(scope="module")
def shelf(small, tmp_path_factory):
    """Two vocabularies, in a folder whose last file does not open."""
    folder = tmp_path_factory.mktemp("shelf")
    (folder / "text.txt").write_text(TEXT, encoding="utf-8")
    (folder / "models").mkdir()
    files = {"a": small / "base.gguf", "b": small / "far.gguf", "c": models.path("tiny")}
    for name, path in files.items():
        (folder / "models" / f"{name}.gguf").symlink_to(path)
    (folder / "models" / "d.gguf").write_bytes((small / "base.gguf").read_bytes()[:-100])
    words = [*ASKED, "--text", folder / "text.txt", *READ, "--results", folder / "kept"]
    outputs = ["--csv", folder / "out.csv", "--report", folder / "out.html"]
    run = table(folder, folder / "models", *words, *outputs)
    return SimpleNamespace(**vars(run), folder=folder, words=words, paths=[*files.values()])


@pytest.fixture(scope="module")
def logs(shelf):
    return evaluated(shelf.paths[2], shelf.folder / "logs"), shelf.folder / "logs"


def test_a_model_of_another_family_gets_the_cells_that_scoreproxy_eval_gives(shelf, logs):
    expected = [logs[0]["own_sums"]["acc_norm,none"], logs[0]["own_last_word"]["acc,none"]]
    found = [cells(shelf, name)[2] for name in (*NAMES, "Mean")]
    assert found == pytest.approx([*expected, sum(expected) / 2])
    (measure, _) = shelf.candidates[1]["task_metrics"]
    assert measure["value"]["value"] == pytest.approx(logs[0]["own_last_word"]["perplexity,none"])
    assert [bool(kl) for kl in cells(shelf, "Mean KL")] == [False, True, False, False]
    assert shelf.table.count("another vocabulary") == 1
    assert shelf.status == 1 and "d.gguf failed" in shelf.table


def test_all_models_read_the_same_stretches_of_bytes(shelf):
    texts = list(stretches.cut(TEXT, 96))[:6]
    for path, found in zip(shelf.paths[::2], cells(shelf, "the text")[::2], strict=True):
        with Scorer(path, threads=1) as scorer:
            nats = -sum(scorer.perplexity(text).logprob for text in texts)
        assert found == pytest.approx(nats / math.log(2) / len("".join(texts).encode()))


@pytest.mark.quick
@pytest.mark.parametrize("text", [TEXT, "灿烂🦔" * 40, " \n" * 30 + "a"])
def test_stretches_lose_nothing_but_white_space(text):
    found = list(stretches.cut(text, 8))
    assert "".join("".join(found).split()) == "".join(text.split())
    assert all(0 < len(stretch.encode()) <= 8 for stretch in found)


def test_the_csv_holds_the_grid(shelf):
    with (shelf.folder / "out.csv").open(encoding="utf-8-sig", newline="") as stream:
        rows = list(csv.DictReader(stream))
    shares = [f"{100 * share:.1f}" for share in cells(shelf, "own_sums")[:3]]
    assert [row["own_sums acc_norm"] for row in rows] == [*shares, ""]
    assert int(rows[2]["size_bytes"]) == models.path("tiny").stat().st_size
    assert "best" in [row["Mean mark"] for row in rows] and rows[3]["remark"] == "failed"


def test_the_report_ranks_plots_and_lists_disagreements(shelf):
    with browser_page() as page:
        page.goto((shelf.folder / "out.html").as_uri())
        ranked = [line.split() for line in page.locator(".ranking li").all_inner_texts()]
        means = sorted(cells(shelf, "Mean")[:3], reverse=True)
        assert [(line[0][0], line[-1]) for line in ranked] == [
            (str(place), f"{mean:.1%}") for place, mean in enumerate(means, 1)
        ]
        assert page.get_by_text("Score against size").is_visible()
        assert_all_in_view(page)
        first = shelf.disagreements[0]["examples"][0]
        assert first["question"].strip() in page.locator(".disputed").first.inner_text().replace(
            "↵", "\n"
        )
        assert first["first_answer"] != first["second_answer"]


def test_another_model_is_scored_alone_and_one_model_is_in_memory(shelf, small, monkeypatch):
    def load(self, load=LocalModel.load):
        lines = [" ".join(child.cmdline()) for child in psutil.Process().children()]
        assert sum("scorer.worker.tokenizing" in line for line in lines) == processes + 1
        return load(self)

    def score(self, *given, score=LocalModel.score):
        scored.add(self.describe().path)
        return score(self, *given)

    lines = [" ".join(child.cmdline()) for child in psutil.Process().children()]
    scored, processes = set(), sum("scorer.worker.tokenizing" in line for line in lines)
    monkeypatch.setattr(LocalModel, "load", load)
    monkeypatch.setattr(LocalModel, "score", score)
    again = table(shelf.folder, shelf.folder / "models", small / "near.gguf", *shelf.words)
    assert scored == {str(small / "near.gguf")}
    assert again.candidates[:2] == shelf.candidates[:2] and again.reference == shelf.reference


def test_an_interrupted_run_resumes_and_other_settings_share_nothing(small, tmp_path, monkeypatch):
    def scored(scorer, pairs, window, real=answers._scored):
        for result in real(scorer, pairs, window):
            if len(seen) == stop:
                raise KeyboardInterrupt
            seen.append(pairs[result[0]])
            yield result

    monkeypatch.setattr(answers, "_scored", scored)
    seen, stop, words = [], 5, [*ASKED, "--results", tmp_path / "kept"]
    with pytest.raises(KeyboardInterrupt):
        compare(small / "base.gguf", *words)
    stop = None
    compare(small / "base.gguf", f"{small / 'base.gguf'}:fast=true", *words)
    assert len(seen) == 2 * len({*seen}) > 10


def test_each_model_gets_its_own_template_with_thinking_off(tmp_path):
    expected = evaluated(models.path("thinker"), tmp_path / "logs", apply_chat_template=True)
    words = [models.path("spm"), models.path("thinker"), tmp_path / "logs"]
    run = table(tmp_path, *words, *ASKED, "--apply_chat_template")
    assert (run.reference["has_chat_template"], run.candidates[0]["has_chat_template"]) == (0, 1)
    for model in run.candidates:  # lm-eval's log is taken only if its prompts are ours
        (measure,) = model["task_metrics"]
        perplexity = expected["own_last_word"]["perplexity,none"]
        assert measure["value"]["value"] == pytest.approx(perplexity)
    (samples,) = tmp_path.rglob("samples_own_sums_*")
    assert "<think>\\n\\n</think>" in samples.read_text()


def test_a_logged_run_is_a_model_and_the_first_may_fail(shelf, logs, tmp_path):
    words = [shelf.folder / "models" / "d.gguf", logs[1], shelf.paths[2]]
    run = table(tmp_path, *words, *ASKED, "--results", shelf.folder / "kept")
    assert run.reference["name"] == "tiny.gguf (ScoreproxyLM)" and run.candidates[0]["error"]
    assert cells(run, "Mean") == [(mean := cells(shelf, "Mean")[2]), None, mean]
    assert {task["changed"] for task in run.candidates[1]["tasks"]} == {0}


@pytest.mark.parametrize(
    ("flags", "old", "new", "message"),
    [
        (["--num_fewshot", 2], "", "", "ran with 1 shots, and we use 2"),
        (["--limit", 9], "", "", "holds 8 of our 9 questions"),
        (["--apply_chat_template"], "", "", "ran with no chat template"),
        ([], '"arg_0": "', '"arg_0": "Hi. ', "question 0 has 'Hi. .*' where we have"),
        ([], '"acc": 0.0', '"acc": 1.0', "has another right answer"),
        ([], '"resps"', '"other"', "is damaged"),
    ],
)
def test_a_logged_run_that_asked_otherwise_is_refused(logs, tmp_path, flags, old, new, message):
    for file in shutil.copytree(logs[1], tmp_path / "logs").rglob("samples_*"):
        file.write_text(file.read_text().replace(old, new))
    with pytest.raises(InputError, match=message):
        compare(tmp_path / "logs", *ASKED, *flags)


def test_a_router_stands_for_its_models_and_is_left_as_it_was(shelf, tmp_path):
    (tmp_path / "served").mkdir()
    for name, path in zip("ab", shelf.paths, strict=False):
        (tmp_path / "served" / f"{name}.gguf").symlink_to(path)
    flags, no_cache = ("--models-dir", tmp_path / "served"), {"LLAMA_CACHE": str(tmp_path)}
    with servers.llama_server(None, *flags, env=no_cache) as router:
        run = table(tmp_path, router.url, *ASKED, "--results", tmp_path / "kept")
        servers.wait_until(
            lambda: (
                {m["status"]["value"] for m in router.get("/v1/models").json()["data"]}
                == {"unloaded"}
            )
        )
    assert [row["name"] for row in run.grid["rows"]] == ["a", "b"] and not run.status
    assert cells(run, "own_sums") == cells(shelf, "own_sums")[:2]
    assert not [*(tmp_path / "kept").iterdir()]  # a server's model may change unseen
