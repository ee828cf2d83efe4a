"""Takes the questions from lm-eval's multiple-choice tasks, with its default prompts and seeds."""

import importlib.util
import itertools
import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any, get_args

import numpy as np

from scorer.compare.divergence import Array
from scorer.compare.questions import Choice, Metric, Question, Task
from scorer.errors import InputError, did_you_mean


def load(names: Sequence[str], include_path: Path | None, limit: float | None) -> list[Task]:
    if not names:
        return []
    if importlib.util.find_spec("lm_eval") is None:
        raise InputError("--tasks needs lm-eval: install scoreproxy with its extra [eval]")
    if include_path and not include_path.is_dir():
        raise InputError(f"--include_path: {include_path} is not a folder")
    from lm_eval.defaults import DEFAULT_OTHER_SEED, DEFAULT_RANDOM_SEED

    manager, matched = _find(names, include_path)
    random.seed(DEFAULT_RANDOM_SEED)
    np.random.seed(DEFAULT_OTHER_SEED)
    try:
        loaded = manager.load(matched)
        groups = {g: group.get_all_tasks() for g, group in loaded["groups"].items() if g in matched}
        members = {group: {task.task_name for task in tasks} for group, tasks in groups.items()}
        return [
            _task(name, task, [g for g in members if name in members[g]], limit, DEFAULT_OTHER_SEED)
            for name, task in loaded["tasks"].items()
        ]
    except InputError:
        raise
    except Exception as error:  # a task runs its own code and downloads data, so anything can fail
        reason = f"{type(error).__name__}: {error}"
        raise InputError(f"lm-eval could not load {', '.join(names)}: {reason}") from error


def _find(names: Sequence[str], include_path: Path | None) -> tuple[Any, list[str]]:
    from lm_eval.tasks import TaskManager

    if include_path:  # the user's tasks are tried first, since indexing lm-eval's takes seconds
        own = TaskManager(include_path=str(include_path), include_defaults=False)
        if all(name in own.all_subtasks for name in names):
            return own, list(dict.fromkeys(names))
    manager = TaskManager(include_path=include_path and str(include_path))
    for name in names:
        if not manager.match_tasks([name]):
            raise InputError(f"lm-eval has no task {name}{did_you_mean(name, manager.all_tasks)}")
    return manager, manager.match_tasks(list(names))


def _task(name: str, task: Any, groups: list[str], limit: float | None, seed: int) -> Task:
    from lm_eval.evaluator_utils import get_sample_size

    if task.OUTPUT_TYPE != "multiple_choice":
        raise InputError(f"{name} is a {task.OUTPUT_TYPE} task; only multiple_choice is compared")
    if getattr(task, "UNSAFE_CODE", False) or getattr(task, "MULTIMODAL", False):
        raise InputError(f"{name} runs unsafe code or holds media, so it cannot be compared")
    if task.get_config("num_fewshot") is None:
        task.set_config(key="num_fewshot", value=0)
    task.set_fewshot_seed(seed=seed)
    task.build_all_requests(limit=get_sample_size(task, limit), rank=0, world_size=1)
    by_document = itertools.groupby(task.instances, lambda request: request.doc_id)
    read = [_question(task, list(requests)) for _, requests in by_document]
    if not (metrics := [m for m in get_args(Metric) if all(m in valid for _, valid in read)]):
        raise InputError(
            f"{name} has no acc or acc_norm that marks the likeliest choice right or wrong, so "
            "its answers cannot be compared; run it with scoreproxy-eval"
        )
    return Task(name=name, groups=groups, metrics=metrics, questions=[q for q, _ in read])


def _question(task: Any, requests: list[Any]) -> tuple[Question, set[Metric]]:
    """The question, and the metrics under which we mark trial scores just as the task does.

    Tasks define the right answer in many ways, some in code. So we let each choice win in turn,
    and ask the task whether that is right.
    """

    def marks(logprobs: Array) -> Any:  # acc_mutual_info requests each choice twice
        results = [(value, False) for value in np.resize(logprobs, len(requests)).tolist()]
        with np.errstate(all="ignore"):
            return task.process_results(requests[0].doc, results)

    texts, choices = task.doc_to_choice(requests[0].doc), []
    contexts = list(dict.fromkeys(request.args[0] for request in requests[: len(texts)]))
    for text, request, wins in zip(texts, requests, np.eye(len(texts)), strict=False):
        marked, (context, ending) = marks(np.where(wins, -1e-3, -1e3)), request.args
        index, right = contexts.index(context), marked.get("acc", marked.get("acc_norm")) == 1
        choices.append(Choice(context=index, continuation=ending, length=len(text), is_right=right))
    question, metrics = Question(contexts=contexts, choices=choices), set(get_args(Metric))
    for scores in -np.random.default_rng(0).uniform(1, 3, (3, len(texts))):
        marked = marks(scores)
        metrics = {m for m in metrics if marked.get(m) == question.answer(scores, m).is_right}
    return question, metrics
