"""The real OpenCompass with our model class, against its own HuggingFaceBaseModel."""

import json

import numpy as np
import pytest

from support import models, oracle, peers

pytestmark = [pytest.mark.peers, pytest.mark.timeout(1800)]

CONFIG, COMMAND = peers.documented("clients.md", "OpenCompass")
QUESTIONS = peers.ROOT / "tests" / "peers" / "questions.jsonl"
TOLERANCE = oracle.TOLERANCE / 10  # these scores are means over some tens of tokens


def ours(name, path, **arguments):
    model = {"type": "proxy.harness.opencompass.Scoreproxy", "path": str(path), "batch_size": 4}
    return model | {"abbr": name, "max_out_len": 8} | arguments


def theirs(name, path, **arguments):
    model = {
        "type": "opencompass.models.HuggingFaceBaseModel",
        "model_kwargs": {"torch_dtype": "torch.float32"},
    }
    return ours(name, path, batch_size=1, **model | arguments)


def datasets(folder):
    """A task for each way in which OpenCompass calls a model."""
    rows = map(json.loads, QUESTIONS.read_text(encoding="utf-8").splitlines())
    (folder / "rows.jsonl").write_text("\n".join(json.dumps(r | {"cont": " is so"}) for r in rows))

    def task(name, template, inferencer, **options):
        return {
            "abbr": name,
            "type": "CustomDataset",
            "path": str(folder / "rows.jsonl"),
            "reader_cfg": {"input_columns": ["question", *"ABC"], "output_column": "answer"},
            "infer_cfg": {
                "prompt_template": {"type": "PromptTemplate", "template": template},
                "retriever": {"type": "ZeroRetriever"},
                "inferencer": {"type": inferencer, **options},
            },
        }

    endings = {letter: f"{{question}} That it is {{{letter}}} is so" for letter in "ABC"}
    return [
        {"abbr": "ppl", "path": str(QUESTIONS), "infer_method": "ppl"},
        task("ll", endings, "LLInferencer"),
        task("gen", "Question: {question}\nAnswer:", "GenInferencer", stopping_criteria=["e"]),
    ]


def predictions(folder):
    """For each model and task, the answer to each question."""
    files = folder.glob("outputs/**/predictions/*/*.json")
    found = {(file.parent.name, file.stem): json.loads(file.read_text("utf-8")) for file in files}
    return {key: list(answers.values()) for key, answers in found.items()}


def infer(folder, model_list, tasks, check=True):
    (folder / "eval.py").write_text(f"models = {model_list!r}\ndatasets = {tasks!r}\n")
    return peers.run("opencompass", f"{COMMAND} --mode infer", folder, check)


@pytest.fixture(scope="module")
def answers(twin, spm, tmp_path_factory):
    """One run of all the models, since OpenCompass takes long to start."""
    folder, files = tmp_path_factory.mktemp("opencompass"), ("tiny", "spm", "smol")
    model_list = [ours(f"{name}-file", models.path(name)) for name in files]
    model_list += [ours("spm-proxy", spm.url), ours("spm-server", spm.upstream.url)]
    model_list += [theirs(name, twin(name)) for name in files]
    infer(folder, model_list, datasets(folder))
    return predictions(folder)


def assert_same(actual, expected):
    assert len(actual) == len(expected) == 6
    assert [row["prediction"] for row in actual] == [row["prediction"] for row in expected]
    scores = [
        [choice.get("PPL", choice.get("Loglikelihood")) for row in side for choice in choices(row)]
        for side in (actual, expected)
    ]
    if scores[0]:
        print(f"worst of {len(scores[0])}: {np.abs(np.subtract(*scores)).max():.2g}")
    oracle.assert_close(*scores, TOLERANCE)
    return len(scores[0])


def choices(row):
    return [value for key, value in row.items() if key.startswith("label")]


@pytest.mark.parametrize("task", ["ppl", "ll", "gen"])
@pytest.mark.parametrize("model", ["tiny-file", "smol-file", "spm-file", "spm-proxy", "spm-server"])
def test_answers_are_those_of_transformers(answers, model, task):
    count = assert_same(answers[model, task], answers[model.partition("-")[0], task])
    assert count == (0 if task == "gen" else 18)


def test_the_manuals_config_gives_an_accuracy(answers, tmp_path):
    (tmp_path / "model.gguf").symlink_to(models.path("smol"))
    (tmp_path / "eval.py").write_text(CONFIG)
    peers.run("opencompass", COMMAND, tmp_path)
    (file,) = tmp_path.glob("outputs/**/results/mine/questions.json")
    right = [row["prediction"] == row["gold"] for row in answers["smol", "ppl"]]
    assert json.loads(file.read_text())["accuracy"] == pytest.approx(100 * np.mean(right))


def test_a_long_prompt_is_cut_as_transformers_cuts_it(answers, twin, tmp_path):
    cut = {"max_seq_len": 16}
    model_list = [ours("ours", models.path("spm"), **cut), theirs("theirs", twin("spm"), **cut)]
    ppl, _, gen = datasets(tmp_path)
    infer(tmp_path, model_list, [ppl, gen])
    found = predictions(tmp_path)
    for task in ("ppl", "gen"):
        assert_same(found["ours", task], found["theirs", task])
        assert found["ours", task] != answers["spm-file", task]


def test_refusals(tiny, tmp_path):
    calls = {
        "would move its mask": "model.get_ppl(['a b c d e f g h i j'], [3])",
        "no token to score": "model.get_ppl(['a b'], [2])",
        "cannot run InferencePPLOnly": "model.get_ppl_tokenwise(['a b'], [], None)",
        "min_new_tokens=2": "model.generate(['a'], 4, min_out_len=2)",
        "whose context holds 2048": f"Scoreproxy({tiny.url!r}, max_seq_len=4096)",
        "LLAMA_API_KEY": f"Scoreproxy({tiny.url!r}, api_key='hush')",
        "unknown setting padding": f"Scoreproxy({str(models.path('tiny'))!r}, padding=1)",
    }
    lines = ["import scorer", "from proxy.harness.opencompass import Scoreproxy"]
    lines += [f"model = Scoreproxy({tiny.url!r}, max_seq_len=8)"]
    lines += [f"try: {c}\nexcept scorer.ScorerError as e: print('No:', e)" for c in calls.values()]
    (tmp_path / "calls.py").write_text("\n".join(lines))
    refusals = peers.run("opencompass", "python calls.py", tmp_path).stdout.split("No:")[1:]
    for expected, refusal in zip(calls, refusals, strict=True):
        assert expected in refusal
