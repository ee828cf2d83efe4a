"""Marks each model's answers to the tasks, and compares two models question by question."""

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from scorer.compare import questions, statistics
from scorer.compare.divergence import Doubles
from scorer.compare.questions import Task
from scorer.compare.results import Accuracy, Flips, TaskPair


class Key(NamedTuple):
    task: str
    groups: tuple[str, ...]
    metric: str


class Answer(NamedTuple):
    choice: int
    is_right: bool


Sheets = dict[Key, list[Answer]]


def mark(tasks: Sequence[Task], logprobs: Doubles) -> Sheets:
    """The answers for each task and metric, and for each group with the metrics that all share."""
    sheets = defaultdict(list)
    partial = {(g, m) for t in tasks for g in t.groups for m in {"acc", "acc_norm"} - {*t.metrics}}
    for task, question, scores in questions.with_scores(tasks, logprobs):
        for metric in task.metrics:
            choice = question.answer(scores, metric)
            keys = [Key(g, (), metric) for g in task.groups if (g, metric) not in partial]
            for key in (*keys, Key(task.name, tuple(task.groups), metric)):
                sheets[key].append(Answer(choice, question.choices[choice].is_right))
    return sheets


def accuracies(sheets: Sheets) -> list[Accuracy]:
    return [_accuracy(key, sheet) for key, sheet in sheets.items()]


def flips(reference: Sheets, candidate: Sheets) -> list[Flips]:
    found = []
    for key, before in reference.items():
        after = candidate[key]
        lost, gained = _right_in_one(before, after)
        found.append(
            Flips(
                **vars(_accuracy(key, after)),
                right_to_wrong=lost,
                wrong_to_right=gained,
                changed=sum(a != b for a, b in zip(before, after, strict=True)),
                p_value=statistics.mcnemar(lost, gained),
            )
        )
    return found


def pairs(key: Key, candidates: Mapping[int, Sheets]) -> list[TaskPair]:
    tests = []
    for first, second in itertools.combinations(candidates, 2):
        counts = _right_in_one(candidates[first][key], candidates[second][key])
        tests.append((first, second, *counts, statistics.mcnemar(*counts)))
    verdicts = statistics.holm([p_value for *_, p_value in tests])
    return [
        TaskPair(key.task, key.metric, *test, verdict)
        for test, verdict in zip(tests, verdicts, strict=True)
    ]


def _accuracy(key: Key, sheet: list[Answer]) -> Accuracy:
    share = sum(answer.is_right for answer in sheet) / len(sheet)
    estimate = statistics.wilson(share, len(sheet))
    return Accuracy(key.task, list(key.groups), key.metric, len(sheet), estimate)


def _right_in_one(first: list[Answer], second: list[Answer]) -> tuple[int, int]:
    gaps = [a.is_right - b.is_right for a, b in zip(first, second, strict=True)]
    return gaps.count(1), gaps.count(-1)
