"""Marks each model's answers right or wrong, and compares two models question by question."""

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from scorer.compare import questions, statistics
from scorer.compare.divergence import Array
from scorer.compare.questions import Task
from scorer.compare.results import Accuracy, Flips, TaskPair

Key = tuple[str, tuple[str, ...], str]  # a task or a group, the groups that hold it, and a metric

_MARK = np.dtype([("picked", int), ("is_right", int)])


class Marks(NamedTuple):
    parts: list[Array]  # of each task, with a `_MARK` for each question
    by_size: bool  # each question counts the same; otherwise each task does
    shots: int | None

    @property
    def pooled(self) -> Array:
        return np.concatenate(self.parts)


def mark(tasks: Sequence[Task], answers: Array) -> dict[Key, Marks]:
    """A group takes the mean that lm-eval does. If it defines none, it pools its questions, for
    each metric that all its tasks have."""
    marked = [(task, _marks(task, own)) for task, own in questions.by_task(tasks, answers)]
    found: dict[Key, Marks] = {}
    for task, own in marked:
        for metric, part in own.items():
            for group in task.groups:
                by_size = task.by_size.get(group, {}).get(metric)
                others = (theirs for other, theirs in marked if group in other.groups)
                if by_size is not None or all(metric in theirs for theirs in others):
                    blank = Marks([], by_size is not False, None)
                    found.setdefault((group, (), metric), blank).parts.append(part)
            found[task.name, tuple(task.groups), metric] = Marks([part], True, task.shots)
    return found


def _marks(task: Task, answers: list[Array]) -> dict[str, Array]:
    scored, found = list(zip(task.questions, answers, strict=True)), dict[str, Array]()
    for metric in task.metrics:
        rows = [(q.pick(own, metric), q.value(own, metric)) for q, own in scored]
        found[metric] = np.array(rows, _MARK)
    for name in (name for name, rule in task.rules.items() if rule == "greedy"):
        # What the model would say in place of the right answer is not known.
        found[name] = np.array([(q.value(own, "greedy"),) * 2 for q, own in scored], _MARK)
    return found


def accuracy(key: Key, marks: Marks) -> Accuracy:
    (task, groups, metric), right = key, marks.pooled["is_right"]
    share, count = float(right.mean()), float(len(right))
    if not marks.by_size:  # small tasks weigh more, so the mean is as sure as fewer questions'
        share = float(np.mean([part["is_right"].mean() for part in marks.parts]))
        count = len(marks.parts) ** 2 / sum(1 / len(part) for part in marks.parts)
    estimate = statistics.wilson(share, count)
    return Accuracy(task, list(groups), metric, len(right), estimate, marks.shots)


def flips(key: Key, before: Marks, after: Marks) -> Flips:
    lost, gained, p_value = _test(before, after)
    changed = int(np.sum(before.pooled["picked"] != after.pooled["picked"]))
    own = vars(accuracy(key, after))
    return Flips(
        **own, right_to_wrong=lost, wrong_to_right=gained, changed=changed, p_value=p_value
    )


def pairs(key: Key, candidates: Mapping[int, Mapping[Key, Marks]]) -> list[TaskPair]:
    tests = [
        (first, second, *_test(candidates[first][key], candidates[second][key]))
        for first, second in itertools.combinations(candidates, 2)
    ]
    verdicts = statistics.holm([p_value for *_, p_value in tests])
    return [TaskPair(key[0], key[2], *test, verdicts[n]) for n, test in enumerate(tests)]


def _test(first: Marks, second: Marks) -> tuple[int, int, float]:
    """Counts the questions that only the first or only the second gets right, with a p-value."""
    gaps = [a["is_right"] - b["is_right"] for a, b in zip(first.parts, second.parts, strict=True)]
    lost, gained = (np.array([np.sum(some == sign) for some in gaps]) for sign in (1, -1))
    if first.by_size:
        p_value = statistics.mcnemar(int(lost.sum()), int(gained.sum()))
    else:
        p_value = statistics.weighted_mcnemar(lost, gained, 1 / np.array([*map(len, gaps)]))
    return int(lost.sum()), int(gained.sum()), p_value
