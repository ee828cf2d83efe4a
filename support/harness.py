"""Runs the real lm-eval on the tasks in tests/tasks."""

import functools
from pathlib import Path

import lm_eval
from lm_eval.tasks import TaskManager

import proxy.harness.backend  # noqa: F401  (registers it)

TASKS = Path(__file__).parents[1] / "tests" / "tasks"


@functools.cache
def _manager():
    return TaskManager(include_path=str(TASKS), include_defaults=False)


def evaluate(model, arguments, task, **options):
    options |= {"tasks": [task], "task_manager": _manager(), "bootstrap_iters": 0}
    return lm_eval.simple_evaluate(model, arguments, **options)


def responses(model, arguments, task, **options):
    """The answer to each request, in the task's order."""
    samples = evaluate(model, arguments, task, **options)["samples"][task]
    return [response for sample in samples for response in sample["filtered_resps"]]
