"""The real lighteval with our model file, against its own Transformers model."""

import functools
import json
import shutil

import numpy as np
import pytest
from pyarrow import parquet

from support import models, oracle, peers

pytestmark = [pytest.mark.peers, pytest.mark.timeout(900)]

(COMMAND,) = peers.documented("clients.md", "lighteval")
CHOICES = "'own_choice|2,own_trailing_space,own_joined'"
WITH_GENERATION = f"{CHOICES},own_generate"


@pytest.fixture(scope="module", autouse=True)
def offline():
    """lighteval fails to start if it can neither find nor download this file. We never read it."""
    (tasks,) = peers.environment_of("lighteval").glob("lib/*/site-packages/lighteval/tasks/tasks")
    (tasks / "tinyBenchmarks.pkl").touch()


def lighteval(folder, model, tasks, transformers=False, check=True):
    """Runs the manual's command. Returns the run, and what it answered to each question."""
    shutil.rmtree(folder / "results", ignore_errors=True)
    command = COMMAND.replace(" own_choice ", f" {tasks} ").replace("model.gguf", f"'{model}'")
    if transformers:
        arguments = f"model_name={model},dtype=float32,batch_size=1"
        command = f"lighteval accelerate {arguments} {command.split('.py', 1)[1]}"
    # lighteval keeps its cache in the home folder.
    done = peers.run("lighteval", f"{command} --save-details", folder, check, HOME=str(folder))
    answers = {}
    for file in folder.glob("results/details/**/*.parquet"):
        for row in parquet.read_table(file).to_pylist():
            answers[row["doc"]["task_name"], row["doc"]["id"]] = row["model_response"]
    return done, dict(sorted(answers.items()))


@pytest.fixture(scope="module")
def reference(twin, tmp_path_factory):
    @functools.cache
    def answers(name, template=None, arguments="", tasks=WITH_GENERATION):
        model = f"{twin(name, template)}{arguments}"
        return lighteval(tmp_path_factory.mktemp("theirs"), model, tasks, transformers=True)[1]

    return answers


def assert_same(ours, theirs):
    assert ours and ours.keys() <= theirs.keys() and len(ours) % 6 == 0
    for key, answer in ours.items():
        expected = theirs[key]
        assert (answer["text"] or []) == (expected["text"] or []), key
        if answer["logprobs"]:
            assert answer["input_tokens"] == expected["input_tokens"]
            unpadded = [[t for t in choice if t != -1] for choice in expected["output_tokens"]]
            # lighteval's model pads its list of choices, and sometimes drops the last ones.
            assert answer["output_tokens"][: len(unpadded)] == unpadded
            assert answer["argmax_logits_eq_gold"] == expected["argmax_logits_eq_gold"]
    scores = [[s for key in ours for s in side[key]["logprobs"]] for side in (ours, theirs)]
    print(f"worst of {len(scores[0])}: {np.abs(np.subtract(*scores)).max():.2g}")
    oracle.assert_close(*scores)


def test_a_file_with_its_chat_template(reference, tmp_path):
    _, ours = lighteval(tmp_path, models.path("tiny"), WITH_GENERATION)
    assert len(ours) == 24
    assert_same(ours, reference("tiny", models.CHAT_TEMPLATE))
    (file,) = tmp_path.glob("results/results/tiny.gguf/*.json")
    scored = json.loads(file.read_text())["config_general"]["model_config"]["scored"]
    assert scored["model_path"] == str(models.path("tiny")) and scored["system_fingerprint"]


@pytest.mark.parametrize("where", ["file", "proxy", "llama-server"])
def test_sentencepiece_with_bos(reference, spm, where, tmp_path):
    model = {"file": models.path("spm"), "proxy": spm.url, "llama-server": spm.upstream.url}[where]
    assert_same(lighteval(tmp_path, model, WITH_GENERATION)[1], reference("spm"))


def test_choices_are_scored_with_thinking_off_and_generation_thinks(tmp_path):
    _, answers = lighteval(tmp_path, models.path("thinker"), "own_choice,own_generate")
    endings = {(bool(a["logprobs"]), a["input"].partition("<think>")[2]) for a in answers.values()}
    assert endings == {(True, "\n\n</think>\n\n"), (False, "\n")}


def test_a_trained_model(reference, tmp_path):
    tasks = "own_choice,own_generate"
    assert_same(lighteval(tmp_path, models.path("smol"), tasks)[1], reference("smol", tasks=tasks))


def test_arguments_and_truncation(reference, tmp_path):
    arguments = ",max_length=24,override_chat_template=False,system_prompt=Answer."
    _, ours = lighteval(tmp_path, f"model_name={models.path('tiny')}{arguments}", CHOICES)
    assert_same(ours, reference("tiny", models.CHAT_TEMPLATE, arguments, CHOICES))


def test_a_template_that_writes_bos_gets_only_one(reference, tmp_path):
    template = "{{ bos_token }}" + models.CHAT_TEMPLATE
    (tmp_path / "own.jinja").write_text(template)
    model = f"model_name={models.path('tiny')},add_bos=True,chat_template=own.jinja"
    theirs = reference("tiny", template, ",add_special_tokens=False", "own_choice")
    assert_same(lighteval(tmp_path, model, "own_choice")[1], theirs)


def test_the_cache_follows_the_weights_and_not_the_name(tmp_path):
    def run(name):
        shutil.copyfile(models.path(name), tmp_path / "model.gguf")
        return lighteval(tmp_path, "model.gguf", "own_choice")[1]

    assert run("tiny") != run("other")
    assert len(list(tmp_path.glob(".cache/**/model.gguf/*/own_choice*/*/*.parquet"))) == 2


def test_perplexity_is_refused(tiny, tmp_path):
    done, answers = lighteval(tmp_path, tiny.url, "own_perplexity", check=False)
    assert done.returncode and not answers and "measures perplexity" in done.stdout[-400:]
