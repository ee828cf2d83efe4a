"""Each task's metrics, and the tests that compare two models question by question.

An accuracy marks each answer right or wrong. Any other metric, such as perplexity, mc2 or F1, may
join its questions' values in any way. So its error comes from the jackknife: the metric is computed
again without each block of questions in turn.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from scorer.compare import statistics
from scorer.compare.inputs import questions
from scorer.compare.inputs.questions import Task, TaskQuestion
from scorer.compare.inputs.task_code import Items, TaskCode
from scorer.compare.results import Accuracy, Array, Estimate, Flips, Measure, TaskPair

Key = tuple[str, tuple[str, ...], str]  # a task or a group, the groups that hold it, and a metric


class Part(NamedTuple):
    """One task's metric."""

    value: float
    without_each: Array
    questions: int
    marks: Array | None = None  # of an accuracy: each question's pick, and 1 if that is right
    asked: Sequence[TaskQuestion] = ()


class Values(NamedTuple):
    """One model's metric on a task, or on a group of them."""

    parts: list[Part]
    by_size: bool  # each question counts the same; otherwise each task does
    shots: int | None
    shares: Array | None = None  # the weights of the parts, in a mean of tasks and groups

    @classmethod
    def mean(cls, columns: Sequence["Values"]) -> "Values":
        parts = [part for values in columns for part in values.parts]
        return cls(parts, False, None, np.concatenate([values.weights for values in columns]))

    @property
    def is_accuracy(self) -> bool:
        return all(part.marks is not None for part in self.parts)

    @property
    def marks(self) -> Array:
        return np.concatenate([part.marks for part in self.parts if part.marks is not None], 1)

    @property
    def sizes(self) -> Array:
        return np.array([part.questions for part in self.parts])

    @property
    def weights(self) -> Array:
        shares = self.sizes if self.by_size else np.ones(len(self.parts))
        shares = shares if self.shares is None else self.shares
        return np.asarray(shares / shares.sum())

    @property
    def value(self) -> float:
        return float(self.weights @ [part.value for part in self.parts])

    def estimate(self, metric: str) -> Estimate:
        value, weights = self.value, self.weights
        if self.is_accuracy:  # if small tasks weigh more, the mean is as sure as fewer questions'
            return statistics.wilson(value, 1 / float(np.sum(weights**2 / self.sizes)))
        estimate, _ = statistics.jackknife(value, [p.without_each for p in self.parts], weights)
        if estimate.interval and "perplexity" in metric and value > 0:  # it has a long upper tail
            spread = math.exp(min((estimate.interval[1] - value) / value, 700))
            return Estimate(value, (value / spread, value * spread))
        return estimate

    def minus(self, other: "Values") -> tuple[Estimate, float | None]:
        both = zip(self.parts, other.parts, strict=True)
        gaps = [ours.without_each - theirs.without_each for ours, theirs in both]
        return statistics.jackknife(self.value - other.value, gaps, self.weights)

    def only_right(self, other: "Values") -> int:
        return int(np.sum(self.marks[1] > other.marks[1]))

    def p_value(self, other: "Values") -> float | None:
        if self.is_accuracy and self.by_size:
            return statistics.mcnemar(self.only_right(other), other.only_right(self))
        return self.minus(other)[1]


def compute(
    tasks: Sequence[Task], answers: Array, code: Mapping[str, TaskCode]
) -> dict[Key, Values]:
    """A group takes the means that lm-eval defines. It pools any accuracy that all tasks have."""
    split = questions.by_task(tasks, answers)
    parts = {task.name: dict(_parts(task, own, code.get(task.name))) for task, own in split}
    found: dict[Key, Values] = {}
    for task, _ in split:
        for metric, part in parts[task.name].items():
            for group in task.groups:
                by_size = task.by_size.get(group, {}).get(metric)
                others = (parts[other.name].get(metric) for other in tasks if group in other.groups)
                if by_size is not None or all(p and p.marks is not None for p in others):
                    blank = Values([], by_size is not False, None)
                    found.setdefault((group, (), metric), blank).parts.append(part)
            found[task.name, tuple(task.groups), metric] = Values([part], True, task.shots)
    return found


def _about(key: Key, values: Values) -> tuple[str, list[str], str, int, int | None]:
    return key[0], list(key[1]), key[2], int(values.sizes.sum()), values.shots


def accuracy(key: Key, values: Values) -> Accuracy:
    return Accuracy(*_about(key, values), values.estimate(key[2]))


def flips(key: Key, before: Values, after: Values) -> Flips:
    changed = int(np.sum(before.marks[0] != after.marks[0]))
    counts = before.only_right(after), after.only_right(before), changed
    return Flips(*_about(key, after), after.estimate(key[2]), *counts, before.p_value(after))


def measure(key: Key, values: Values, reference: Values | None = None) -> Measure:
    test = values.minus(reference) if reference else (None, None)
    return Measure(*_about(key, values), values.estimate(key[2]), *test)


def pairs(key: Key, candidates: Mapping[int, Values]) -> list[TaskPair]:
    tests = [
        (first, second, a.only_right(b), b.only_right(a), a.p_value(b))
        for (first, a), (second, b) in itertools.combinations(candidates.items(), 2)
    ]
    verdicts = statistics.holm([p_value for *_, p_value in tests])
    return [TaskPair(key[0], key[2], *test, verdicts[n]) for n, test in enumerate(tests)]


def marked(
    picks: Sequence[float], right: Sequence[float], asked: Sequence[TaskQuestion] = ()
) -> Part:
    part = _part(dict(enumerate(right)), partial(questions.aggregate, "acc"), len(right))
    return part._replace(marks=np.array([picks, right], int), asked=asked)


def _parts(task: Task, answers: list[Array], code: TaskCode | None) -> Iterator[tuple[str, Part]]:
    asked = list(zip(task.questions, answers, strict=True))
    for name in task.metrics:
        right = [q.value(own, name) for q, own in asked]
        yield name, marked([q.pick(own, name) for q, own in asked], right, task.questions)
    coded: Mapping[str, Items] = {}
    if code and "code" in task.rules.values():
        with suppress(Exception):  # its metrics are then undefined, and the others are not lost
            coded = code.items(answers)
    for metric, rule in task.rules.items():
        values = [q.value(own, rule) for q, own in asked]
        if rule == "greedy":  # what the model would say in place of the right answer is not known
            picks = [
                q.right_choice if is_right else -1
                for (q, _), is_right in zip(asked, values, strict=True)
            ]
            yield metric, marked(picks, values, task.questions)
        elif rule == "bytes":
            sizes = (question.choices[0].length for question in task.questions)
            items = dict(enumerate(zip(values, sizes, strict=True)))
            yield metric, _part(items, _bits_per_byte, len(asked))
        elif rule != "code":
            join = partial(questions.aggregate, rule)
            yield metric, _part(dict(enumerate(values)), join, len(asked))
        elif code:
            yield metric, _part(coded.get(metric, {}), partial(code.aggregate, metric), len(asked))


def _bits_per_byte(items: list[tuple[float, int]]) -> float:
    logprob, size = np.sum(items, axis=0)
    return float(-logprob / size / math.log(2))


def _part(items: Items, aggregate: Callable[[list[Any]], float], count: int) -> Part:
    """A block holds neighbouring questions, since those often share a passage."""
    blocks = min(count, statistics.MOST_BLOCKS)

    def without(block: int | None) -> float:
        kept = [item for index, item in items.items() if index * blocks // count != block]
        with suppress(OverflowError):
            return aggregate(kept) if kept else math.nan
        return math.inf

    return Part(without(None), np.array(list(map(without, range(blocks)))), count)
