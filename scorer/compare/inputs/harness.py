"""Takes the questions from lm-eval's log-likelihood tasks, with its default prompts and seeds."""

import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from scorer.compare.inputs.questions import Task
from scorer.compare.inputs.task_code import TaskCode
from scorer.errors import InputError, did_you_mean


class Loaded(NamedTuple):
    tasks: list[Task]
    code: dict[str, TaskCode]  # by the task's name
    notes: list[str]


def load(
    names: Sequence[str], include_path: Path | None, limit: float | None, shots: int | None = None
) -> Loaded:
    found = Loaded([], {}, [])
    if not names:
        return found
    if include_path and not include_path.is_dir():
        raise InputError(f"--include_path: {include_path} is not a folder")
    from lm_eval.defaults import DEFAULT_OTHER_SEED, DEFAULT_RANDOM_SEED

    manager, matched = _find(names, include_path)
    random.seed(DEFAULT_RANDOM_SEED)
    np.random.seed(DEFAULT_OTHER_SEED)
    try:
        loaded = manager.load(matched)
        groups = {name: group for name, group in loaded["groups"].items() if name in matched}
        members = {g: {task.task_name for task in groups[g].get_all_tasks()} for g in groups}
        for name, task in loaded["tasks"].items():
            code = found.code[name] = _prepared(name, task, limit, shots, DEFAULT_OTHER_SEED)
            own = {group: _means(groups[group]) for group in groups if name in members[group]}
            found.tasks.append(code.as_data(name, own, found.notes))
            if shots and not task.get_config("num_fewshot"):
                found.notes.append(
                    f"{name} sets num_fewshot to 0, which lm-eval does not override."
                )
    except InputError:
        raise
    except Exception as error:  # a task runs its own code and downloads data, so anything can fail
        reason = f"{type(error).__name__}: {error}"
        raise InputError(f"lm-eval could not load {', '.join(names)}: {reason}") from error
    return found


def _find(names: Sequence[str], include_path: Path | None) -> tuple[Any, list[str]]:
    from lm_eval.tasks import TaskManager

    if include_path:  # the user's tasks are tried first, since indexing lm-eval's takes seconds
        own = TaskManager(include_path=str(include_path), include_defaults=False)
        if all(name in own.all_subtasks for name in names):
            return own, list(dict.fromkeys(names))
        if all(_is_self_contained(own, name) for name in names):
            return own, own.match_tasks(list(names))
    manager = TaskManager(include_path=include_path and str(include_path))
    for name in names:
        if not manager.match_tasks([name]):
            raise InputError(f"lm-eval has no task {name}{did_you_mean(name, manager.all_tasks)}")
    return manager, manager.match_tasks(list(names))


def _is_self_contained(manager: Any, name: str) -> bool:
    """Whether it is one of the user's tasks, or a group that holds none of lm-eval's."""
    members = manager.task_index[name].cfg.get("task") if name in manager.all_groups else [name]
    return isinstance(members, list) and all(member in manager.all_subtasks for member in members)


def _means(group: Any) -> dict[str, bool]:
    return {mean.metric: bool(mean.weight_by_size) for mean in group.aggregate_metric_list or ()}


def _prepared(name: str, task: Any, limit: float | None, shots: int | None, seed: int) -> TaskCode:
    from lm_eval.evaluator_utils import get_sample_size

    refusal = InputError(f"{name} generates text, so it cannot be compared; use scoreproxy-eval")
    if task.OUTPUT_TYPE == "generate_until":
        raise refusal
    if getattr(task, "UNSAFE_CODE", False) or getattr(task, "MULTIMODAL", False):
        raise InputError(f"{name} runs unsafe code or holds media, so it cannot be compared")
    own = task.get_config("num_fewshot")
    task.set_config(key="num_fewshot", value=(own or 0) if shots is None or own == 0 else shots)
    code = TaskCode(task, get_sample_size(task, limit), seed)
    if any(request.request_type == "generate_until" for request in task.instances):
        raise refusal
    return code
