"""Takes the questions of lm-eval's multiple-choice tasks, with its default prompts and seeds."""

import importlib.util
import itertools
import math
import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any, get_args

import numpy as np

from scorer.compare.divergence import Doubles
from scorer.compare.questions import Choice, Metric, Question, Task
from scorer.errors import InputError, did_you_mean

_TRIALS = 3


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
        members = {
            name: {task.task_name for task in group.get_all_tasks()}
            for name, group in loaded["groups"].items()
            if name in matched
        }
        return [
            _task(name, task, [g for g in members if name in members[g]], limit, DEFAULT_OTHER_SEED)
            for name, task in loaded["tasks"].items()
        ]
    except InputError:
        raise
    except Exception as error:  # a task is a program, and its data may be out of reach
        reason = f"{type(error).__name__}: {error}"
        raise InputError(f"lm-eval could not load {', '.join(names)}: {reason}") from error


def _find(names: Sequence[str], include_path: Path | None) -> tuple[Any, list[str]]:
    from lm_eval.tasks import TaskManager

    if include_path:  # indexing lm-eval's own tasks takes seconds
        own = TaskManager(include_path=str(include_path), include_defaults=False)
        if all(name in own.all_subtasks for name in names):
            return own, list(dict.fromkeys(names))
    manager = TaskManager(include_path=include_path and str(include_path))
    for name in names:
        if not manager.match_tasks([name]):
            raise InputError(f"lm-eval has no task {name}{did_you_mean(name, manager.all_tasks)}")
    return manager, manager.match_tasks(list(names))


def _task(name: str, task: Any, groups: list[str], limit: float | None, seed: int) -> Task:
    if task.OUTPUT_TYPE != "multiple_choice":
        raise InputError(f"{name} is a {task.OUTPUT_TYPE} task; only multiple_choice is compared")
    if getattr(task, "UNSAFE_CODE", False) or getattr(task, "MULTIMODAL", False):
        raise InputError(f"{name} runs unsafe code or holds media, so it cannot be compared")
    if task.get_config("num_fewshot") is None:
        task.set_config(key="num_fewshot", value=0)
    task.set_fewshot_seed(seed=seed)
    count = limit and (math.ceil(len(task.eval_docs) * limit) if limit < 1 else int(limit))
    task.build_all_requests(limit=count, rank=0, world_size=1)
    by_document = itertools.groupby(task.instances, lambda request: request.doc_id)
    graders = [_Grader(task, list(requests)) for _, requests in by_document]
    questions = [grader.question() for grader in graders]
    metrics = [
        metric
        for metric in get_args(Metric)
        if all(g.agrees(question, metric) for g, question in zip(graders, questions, strict=True))
    ]
    if not metrics:
        raise InputError(
            f"{name} has no acc or acc_norm that marks the likeliest choice right or wrong, so "
            "its answers cannot flip; run it with scoreproxy-eval"
        )
    return Task(name=name, groups=groups, metrics=metrics, questions=questions)


class _Grader:
    """Tasks name the right answer in many ways, some in code, so the task itself is asked."""

    def __init__(self, task: Any, requests: list[Any]) -> None:
        self._task, self._document = task, requests[0].doc
        self._texts = task.doc_to_choice(self._document)
        self._pairs = [request.args for request in requests]

    def question(self) -> Question:
        contexts = list(dict.fromkeys(context for context, _ in self._pairs[: len(self._texts)]))
        choices = []
        for index, (text, (context, ending)) in enumerate(
            zip(self._texts, self._pairs, strict=False)
        ):
            marks = self._marks(np.where(np.arange(len(self._texts)) == index, -1e-3, -1e3))
            choice = Choice(
                context=contexts.index(context),
                continuation=ending,
                length=len(text),
                is_right=marks.get("acc", marks.get("acc_norm")) == 1,
            )
            choices.append(choice)
        return Question(contexts=contexts, choices=choices)

    def agrees(self, question: Question, metric: Metric) -> bool:
        """Whether we mark made-up scores as the task does."""
        trials = -np.random.default_rng(0).uniform(1, 3, (_TRIALS, len(self._texts)))
        return all(
            self._marks(scores).get(metric)
            == question.choices[question.answer(scores, metric)].is_right
            for scores in trials
        )

    def _marks(self, logprobs: Doubles) -> dict[str, Any]:
        # For acc_mutual_info, a task asks for each choice a second time.
        results = [(value, False) for value in np.resize(logprobs, len(self._pairs)).tolist()]
        with np.errstate(all="ignore"):
            return dict(self._task.process_results(self._document, results))
