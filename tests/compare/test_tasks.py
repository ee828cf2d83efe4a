"""Tasks of every log-likelihood kind. Made-up scores go to our marking and to lm-eval's own."""

import zlib

import numpy as np
import pytest
import yaml
from lm_eval.api.model import LM
from scipy import stats

from scorer import InputError
from scorer.compare.analysis import metrics
from scorer.compare.inputs import harness
from scorer.compare.inputs.questions import ANSWER
from support.compare import by_lm_eval

ROWS = """
import numpy as np
from datasets import Dataset

def rows(size, **_):
    made = [
        {"q": f"Is {n} odd?", "choices": ["no", "oui, é", "it is"], "answer": n % 2, "n": n}
        for n in range(size)
    ]
    return {"test": Dataset.from_list(made)}

def mass(doc, results):
    weights = np.exp([logprob for logprob, _ in results])
    return {"acc": weights[doc["answer"] :][:2].sum() / weights.sum()}

def gap(doc, results):
    (first, _), (second, _), _ = results
    return {"gap": abs(first - second)} | ({"odd": 1 / first} if doc["answer"] else {})
"""
CHOICE = {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "answer"}


def task(size, *names, **fields):
    own = {"perplexity": "perplexity", "f1": "f1", "mcc": "matthews_corrcoef"}
    own |= {"bits_per_byte": "bits_per_byte", "brier_score": "brier_score"}
    listed = [
        {"metric": n, "aggregation": own.get(n, "mean"), "higher_is_better": 1} for n in names
    ]
    base = {"custom_dataset": "F:rows.rows", "dataset_kwargs": {"size": size}, "test_split": "test"}
    return base | {"doc_to_text": "q", "metric_list": listed} | CHOICE | fields


def text_task(kind, *names):
    return task(30, *names, output_type=kind, doc_to_choice=None, doc_to_target=" {{n}} is")


TASKS = {
    "plain": task(40, "acc", "acc_norm", "acc_bytes", "acc_mutual_info", "exact_match"),
    "small": task(7, "acc", "brier_score", num_fewshot=0),
    "binary": task(30, "f1", "mcc", doc_to_choice=["no", "yes"]),
    "mc2": task(30, "acc", process_results="F:rows.mass"),
    "custom": task(30, "gap", "odd", process_results="F:rows.gap"),
    "lambada": text_task("loglikelihood", "acc", "perplexity"),
    "rolling": text_task("loglikelihood_rolling", "bits_per_byte"),
    "writing": text_task("generate_until", "exact_match"),
}
GROUPS = {"by_task": False, "by_question": True}
NAMES = [*GROUPS, "binary", "mc2", "custom", "lambada", "rolling"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    (folder / "rows.py").write_text(ROWS)
    configs = {name: config | {"task": name} for name, config in TASKS.items()}
    for name, by_size in GROUPS.items():
        mean = {"metric": "acc", "aggregation": "mean", "weight_by_size": by_size}
        members = [f"{name}_{member}" for member in ("plain", "small")]
        configs |= {m: TASKS[m.rpartition("_")[2]] | {"task": m} for m in members}
        configs[name] = {"group": name, "task": members, "aggregate_metric_list": [mean]}
    for name, config in configs.items():
        (folder / f"{name}.yaml").write_text(yaml.dump(config).replace("F:", "!function "))
    return folder


def made_up(pair, seed=0):
    number = zlib.crc32(repr((pair, seed)).encode())
    return -1 - number % 1000 / 300, number % 7 < 3


class MadeUp(LM):
    def loglikelihood(self, requests):
        return [made_up(tuple(request.args)) for request in requests]

    def loglikelihood_rolling(self, requests):
        return [made_up(("", *request.args))[0] for request in requests]

    def generate_until(self, requests):
        raise AssertionError("no task here generates")


def answers(loaded, seed=0):
    pairs = (pair for task in loaded.tasks for q in task.questions for pair in q.pairs())
    return np.array([made_up(pair, seed) for pair in pairs], ANSWER)


def figures(loaded, code):
    return {
        key[::2]: own.estimate(key[2])
        for key, own in metrics.compute(loaded.tasks, answers(loaded), code).items()
    }


@pytest.fixture(scope="module")
def loaded(folder):
    return harness.load(NAMES, folder, None, 2)


@pytest.fixture(scope="module")
def expected(folder):
    return by_lm_eval(MadeUp(), folder, tasks=NAMES, num_fewshot=2, bootstrap_iters=0)["results"]


def test_every_metric_and_each_groups_mean_is_lm_evals(loaded, expected):
    theirs = {
        (name, key.removesuffix(",none")): value
        for name, results in expected.items()
        for key, value in results.items()
        if key.endswith(",none") and "_stderr" not in key
    }
    ours = {key: estimate.value for key, estimate in figures(loaded, loaded.code).items()}
    assert ours == pytest.approx(theirs) and len(ours) == 24
    assert abs(ours["by_task", "acc"] - ours["by_question", "acc"]) > 0.02


def test_the_common_metrics_need_no_code_so_a_saved_reference_has_them(loaded):
    with_code, without = figures(loaded, loaded.code), figures(loaded, {})
    assert without.items() < with_code.items()
    assert {("lambada", "acc"), ("lambada", "perplexity"), ("mc2", "acc")} < without.keys()


def test_num_fewshot_leaves_a_task_of_zero_shots_as_lm_eval_does(loaded):
    shots = {
        task.name: (task.shots, task.questions[0].contexts[0].count("?")) for task in loaded.tasks
    }
    assert (shots["by_task_plain"], shots["by_task_small"]) == ((2, 3), (0, 1))
    assert any("by_task_small sets num_fewshot to 0" in note for note in loaded.notes)


def test_a_means_interval_and_test_are_students(loaded):
    key, (mc2,) = ("mc2", (), "acc"), (task for task in loaded.tasks if task.name == "mc2")
    both = [answers(loaded._replace(tasks=[mc2]), seed) for seed in (0, 1)]
    ours, theirs = (metrics.compute([mc2], own, {})[key] for own in both)
    before, after = (
        [q.value(part, "mass") for q, part in zip(mc2.questions, mc2.split(own), strict=True)]
        for own in both
    )
    found, test = metrics.measure(key, theirs, ours), stats.ttest_rel(after, before)
    assert found.p_value == pytest.approx(test.pvalue)
    assert found.difference.interval == pytest.approx(tuple(test.confidence_interval()))


def test_flips_in_a_small_task_weigh_more_in_a_mean_by_task():
    def marks(*tasks, by_size):
        return metrics.Values([metrics.marked(right, right) for right in tasks], by_size, None)

    large, small = np.arange(64) < 20, np.arange(8) < 3
    for by_size, differ in ((True, True), (False, False)):
        first = marks(large, 0 * small, by_size=by_size)
        second = marks(0 * large, small, by_size=by_size)
        assert (first.p_value(second) < 0.01) == differ


def test_a_task_that_generates_is_refused(folder):
    with pytest.raises(InputError, match="writing generates text"):
        harness.load(["writing"], folder, None)
