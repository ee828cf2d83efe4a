"""The answers in a folder that lm-eval wrote with `--log_samples`, on any of its backends.

A run has a file `results_DATE.json`, and `samples_TASK_DATE.jsonl` with a line for each question.
Only each choice's score is taken from it, and only if its prompt is the one that we would score.
"""

import glob
import json
import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

import numpy as np

from scorer.compare.inputs.questions import ANSWER, Pairs, Task, TaskQuestion
from scorer.compare.results import Array
from scorer.errors import InputError
from scorer.text.pairs import common_length
from scorer.text.task_prompts import ChatFormat

_DATED = "*_????-??-??T*.json"
_CHARACTERS_SHOWN = 60


class LoggedRun(NamedTuple):
    path: Path
    results: dict[str, Any]

    @property
    def backend(self) -> str:
        return str(self.results["config"]["model"])

    @property
    def name(self) -> str:
        return f"{PureWindowsPath(self.results['model_name']).name} ({self.backend})"

    def samples(self, task: Task) -> Path:
        return self.path.with_name(f"samples_{task.name}_{self.path.stem.rpartition('_')[2]}.jsonl")

    def chat(self, variables: dict[str, Any]) -> ChatFormat:
        names = ("bos_token", "eos_token", "pad_token")
        tokens = {name: self.results.get(f"tokenizer_{name}", [None])[0] for name in names}
        return ChatFormat(self.results.get("chat_template"), tokens, variables)


def folders(source: str) -> list[str]:
    """lm-eval makes a folder for each model under its `--output_path`."""
    found = glob.glob(os.path.join(glob.escape(source), "**", _DATED), recursive=True)
    return sorted(set(map(os.path.dirname, found)))


def files(path: Path) -> list[Path]:
    """The results files that a path stands for, from the newest."""
    if os.path.isdir(path):
        return sorted(path.glob(_DATED), key=lambda file: file.stem.rpartition("_")[2])[::-1]
    return [path] if path.match(_DATED) else []


def read(
    path: Path, tasks: Sequence[Task], prompts: Callable[[Task, LoggedRun], list[Pairs]]
) -> tuple[LoggedRun, Array]:
    """Each task comes from the newest run whose prompts are those that `prompts` gives."""
    with _reporting_damage(path):
        runs = [LoggedRun(file, json.loads(file.read_bytes())) for file in files(path)]
        if any(_model(run) != _model(runs[0]) for run in runs):
            cure = f"name one results file, such as {runs[0].path}"
            raise InputError(f"it holds runs with different --model_args; {cure}")
        return runs[0], np.concatenate([_of_any(runs, task, prompts) for task in tasks])


def _model(run: LoggedRun) -> object:
    return run.name, run.results["config"].get("model_args")


def _of_any(
    runs: list[LoggedRun], task: Task, prompts: Callable[[Task, LoggedRun], list[Pairs]]
) -> Array:
    errors = []
    for run in (run for run in runs if run.samples(task).exists()):
        try:
            return _answers(run, task, prompts(task, run))
        except InputError as error:
            errors.append(InputError(f"{task.name}: {error}"))
    lacking = f"it holds no samples of {task.name}; run lm-eval on that with --log_samples"
    raise errors[0] if errors else InputError(lacking)


def _answers(run: LoggedRun, task: Task, asked: list[Pairs]) -> Array:
    if (shots := run.results["n-shot"].get(task.name) or 0) != (task.shots or 0):
        raise InputError(f"it ran with {shots} shots, and we use {task.shots}; see --num_fewshot")
    found: dict[int, Array] = {}
    with run.samples(task).open("rb") as lines:
        for sample in map(json.loads, lines):
            if (number := sample["doc_id"]) in range(len(asked)):
                found[number] = _answer(run, sample, task.questions[number], asked[number])
                if sample["filter"] == "none":
                    _require_same_marks(sample, task, found[number])
    if len(found) < len(asked):
        raise InputError(f"it holds {len(found):,} of our {len(asked):,} questions; see --limit")
    return np.concatenate([found[number] for number in range(len(asked))])


def _answer(run: LoggedRun, sample: dict[str, Any], question: TaskQuestion, ours: Pairs) -> Array:
    place = f"question {sample['doc_id']}"
    theirs = [("", *request.values())[-2:] for request in sample["arguments"].values()]
    if not len(theirs) == len(sample["resps"]) == question.size:
        raise InputError(f"{place} has {len(theirs)} choices there, and {question.size} here")
    for pair, other in zip(ours, theirs, strict=True):
        for here, there in (texts for texts in zip(pair, other, strict=True) if len({*texts}) > 1):
            start = max(common_length(here, there) - _CHARACTERS_SHOWN // 4, 0)
            here, there = (text[start : start + _CHARACTERS_SHOWN] for text in (here, there))
            raise InputError(f"{place} has {there!r} where we have {here!r}{_cause(run)}")
    scores = (np.ravel(response) for response in sample["resps"])
    answers = np.array([(float(one[0]), one[-1] == "True") for one in scores], ANSWER)
    if not np.isfinite(answers["logprob"]).all():
        raise InputError(f"{place} has a score that is not a number")
    return answers


def _cause(run: LoggedRun) -> str:
    names = ("chat_template", "fewshot_as_multiturn", "system_instruction")
    used = [name for name in names if run.results.get(name)]
    return f"; that run has {', '.join(used) or 'no chat_template'}"


def _require_same_marks(sample: dict[str, Any], task: Task, answers: Array) -> None:
    """The same prompts may come with another right answer, in another version of a data set."""
    question = task.questions[sample["doc_id"]]
    for metric in (metric for metric in task.metrics if metric in sample):
        if not math.isclose(sample[metric], question.value(answers, metric)):
            raise InputError(f"question {sample['doc_id']} has another right answer there")


@contextmanager
def _reporting_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        cause = f"{type(error).__name__}: {error}"
        raise InputError(f"{path} is damaged, or lm-eval 0.4 did not write it ({cause})") from None
