"""Small lighteval tasks on questions.jsonl."""

import atexit
import shutil
import tempfile
from pathlib import Path

from lighteval.metrics.metrics import Metrics
from lighteval.tasks.lighteval_task import LightevalTaskConfig
from lighteval.tasks.requests import Doc

# lighteval takes a data set only as a folder, which must hold nothing else.
FOLDER = Path(tempfile.mkdtemp())
atexit.register(shutil.rmtree, FOLDER)
shutil.copy(Path(__file__).with_name("questions.jsonl"), FOLDER / "test.jsonl")


def task(name, metric, ending="\nAnswer:", space=" ", **options):
    def prompt(row, task_name):
        choices = [space + row[letter] for letter in "ABC"]
        query, gold = f"Question: {row['question']}{ending}", "ABC".index(row["answer"])
        return Doc(task_name=task_name, query=query, choices=choices, gold_index=gold)

    splits = {"hf_avail_splits": ["test"], "evaluation_splits": ["test"], "few_shots_split": "test"}
    return LightevalTaskConfig(name, prompt, str(FOLDER), "default", [metric], **splits | options)


TASKS_TABLE = [
    task("own_choice", Metrics.loglikelihood_acc),
    task("own_trailing_space", Metrics.loglikelihood_acc, ending="\nAnswer: ", space=""),
    # A token would span the boundary if the question and the choice were tokenized together.
    task("own_joined", Metrics.loglikelihood_acc, ending=" Say", space=""),
    task("own_generate", Metrics.exact_match, generation_size=8, stop_sequence=["e"]),
    task("own_perplexity", Metrics.word_perplexity),
]
