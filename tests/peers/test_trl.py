"""The manual's DPO recipe, with the real trainer on the same weights in Transformers."""

import json
import math

import pytest

from support import models, oracle, peers
from support.datasets import load, save, score

pytestmark = [pytest.mark.peers, pytest.mark.timeout(900)]

SYSTEM = {"role": "system", "content": "Be brief."}
ASKED = {"role": "user", "content": "Which bird hunts at night?"}
OWL, TROUT = ({"role": "assistant", "content": text} for text in ("The owl.", "A trout."))
TALK = "\n\nHuman: Which bird hunts at night?\n\nAssistant:"
SETS = {
    "plain": [
        {"prompt": "The sky is", "chosen": " blue.", "rejected": " a fish."},
        {"prompt": "The sky is ", "chosen": "blue.", "rejected": "\n1"},
        {"prompt": "The sky is bl", "chosen": "ue.", "rejected": " what?"},
    ],
    "chat": [
        {"prompt": [SYSTEM, ASKED], "chosen": [OWL], "rejected": [TROUT]},
        {"prompt": [ASKED], "chosen": [OWL, ASKED, OWL], "rejected": [TROUT]},
    ],
    "implicit text": [
        {"chosen": f"{TALK} The owl.", "rejected": f"{TALK} A trout."},
        {"chosen": f"{TALK} The owl.", "rejected": f"{TALK} The otter."},
        {"chosen": f"{TALK} The owl", "rejected": f"{TALK} The owl flies."},
    ],
    "implicit chat": [{"chosen": [ASKED, OWL, ASKED, OWL], "rejected": [ASKED, OWL, ASKED, TROUT]}],
}
SIDES = ["ref_chosen_logps", "ref_rejected_logps"]
# Runs the recipe in each folder, and then lets the trainer compute the columns by itself.
PROGRAM = """
import functools, json, os, sys, trl
settings = dict(use_cpu=True, bf16=False, max_steps=1, report_to=[], save_strategy="no")
trl.DPOConfig = functools.partial(trl.DPOConfig, **settings)
recipe = open("recipe.py").read()
for folder in sys.argv[1:]:
    os.chdir(folder)
    exec(recipe)
    bare = pairs.remove_columns(["ref_chosen_logps", "ref_rejected_logps"])
    own = DPOTrainer("original-model", args=config, train_dataset=bare).train_dataset
    loss, has_second = trainer.state.log_history[-1]["train_loss"], trainer.ref_model is not None
    json.dump([own.to_list(), loss, has_second], open("results.json", "w"))
"""


@pytest.mark.parametrize("name", ["tiny", "spm"])
def test_the_recipe_gives_the_trainers_own_values_and_trains_on_them(twin, tmp_path, name):
    command, code = (b for b in peers.documented("data.md", "Recipes") if "trl" in b)
    template = "{{ bos_token }}" * (name == "spm") + models.CHAT_TEMPLATE
    original, folders = twin(name, template), [tmp_path / kind for kind in SETS]
    (tmp_path / "template.jinja").write_text(template)
    for folder, rows in zip(folders, SETS.values(), strict=True):
        folder.mkdir()
        (folder / "model.gguf").symlink_to(models.path(name))
        (folder / "original-model").symlink_to(original)
        save(folder / "pairs.jsonl", [*rows, rows[0] | {"rejected": None}])
        words = [folder / word if "." in word else word for word in command.split()[1:]]
        words += ["--settings", f"chat_template={tmp_path / 'template.jinja'}"]
        done = score(*words)
        if name == "spm" and "chat" in folder.name:  # the GGUF's scores would be up to 5 off
            assert "scores for 0 of" in done.said and "name the model's Transformers" in done.said
            score(original, *words[1:], "--overwrite")
    (tmp_path / "recipe.py").write_text(code)
    (tmp_path / "program.py").write_text(PROGRAM)
    peers.run("trl", "python program.py " + " ".join(f"'{f}'" for f in folders), tmp_path)
    for folder in folders:
        theirs, loss, has_second_model = json.loads((folder / "results.json").read_text())
        ours = load(folder / "reference.parquet")[:-1]
        for side in SIDES:
            oracle.assert_close([row[side] for row in ours], [row[side] for row in theirs])
        # Before the first step the policy is the reference, so every reward is zero.
        assert loss == pytest.approx(math.log(2), abs=1e-3) and not has_second_model
