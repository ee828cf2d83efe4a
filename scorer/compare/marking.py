"""Marks each model's answers to the tasks, and compares two models question by question."""

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from scorer.compare import statistics
from scorer.compare.divergence import Array
from scorer.compare.questions import Choice, Task
from scorer.compare.results import Accuracy, Flips, TaskPair

Key = tuple[str, tuple[str, ...], str]  # a task or a group, the groups that hold it, and a metric


def mark(tasks: Sequence[Task], logprobs: Array) -> dict[Key, list[Choice]]:
    """The choices that a model picks. A group pools its tasks, for each metric that all have."""
    answers, remaining = defaultdict[Key, list[Choice]](list), iter(logprobs)
    lacking = {(g, m) for t in tasks for g in t.groups for m in {"acc", "acc_norm"} - {*t.metrics}}
    for task in tasks:
        scored = [(q, np.fromiter(remaining, float, len(q.choices))) for q in task.questions]
        for metric in task.metrics:
            picked = [question.answer(scores, metric) for question, scores in scored]
            for group in (group for group in task.groups if (group, metric) not in lacking):
                answers[group, (), metric] += picked
            answers[task.name, tuple(task.groups), metric] += picked
    return answers


def accuracy(key: Key, answers: list[Choice]) -> Accuracy:
    (task, groups, metric), count = key, len(answers)
    share = sum(answer.is_right for answer in answers) / count
    return Accuracy(task, list(groups), metric, count, statistics.wilson(share, count))


def flips(key: Key, before: list[Choice], after: list[Choice]) -> Flips:
    lost, gained, p_value = _mcnemar(before, after)
    changed = sum(a is not b for a, b in zip(before, after, strict=True))  # choices can be equal
    own = vars(accuracy(key, after))
    return Flips(
        **own, right_to_wrong=lost, wrong_to_right=gained, changed=changed, p_value=p_value
    )


def pairs(key: Key, candidates: Mapping[int, Mapping[Key, list[Choice]]]) -> list[TaskPair]:
    tests = [
        (first, second, *_mcnemar(candidates[first][key], candidates[second][key]))
        for first, second in itertools.combinations(candidates, 2)
    ]
    verdicts = statistics.holm([p_value for *_, p_value in tests])
    return [TaskPair(key[0], key[2], *test, verdicts[n]) for n, test in enumerate(tests)]


def _mcnemar(first: list[Choice], second: list[Choice]) -> tuple[int, int, float]:
    """Counts the questions that only the first or only the second gets right, with a p-value."""
    gaps = [a.is_right - b.is_right for a, b in zip(first, second, strict=True)]
    return gaps.count(1), gaps.count(-1), statistics.mcnemar(gaps.count(1), gaps.count(-1))
