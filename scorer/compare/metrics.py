"""The metrics that do not mark each answer right or wrong, such as perplexity, mc2 or F1.

A task may join its questions' values in any way, so errors come from the jackknife: the metric is
computed again without each block of questions in turn.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from scorer.compare import questions, statistics
from scorer.compare.divergence import Array
from scorer.compare.marking import Key
from scorer.compare.questions import Task
from scorer.compare.results import Measure
from scorer.compare.statistics import Estimate
from scorer.compare.task_code import Items, TaskCode


class _Part(NamedTuple):
    """One task's metric."""

    value: float
    without_each: Array
    questions: int


class Values(NamedTuple):
    parts: list[_Part]
    by_size: bool
    shots: int | None

    @property
    def weights(self) -> Array:
        sizes = np.array([part.questions if self.by_size else 1 for part in self.parts])
        return np.asarray(sizes / sizes.sum())

    @property
    def value(self) -> float:
        return float(self.weights @ [part.value for part in self.parts])


def compute(
    tasks: Sequence[Task], answers: Array, code: Mapping[str, TaskCode]
) -> dict[Key, Values]:
    """A group has a metric only if lm-eval defines its mean."""
    found: dict[Key, Values] = {}
    for task, own in questions.by_task(tasks, answers):
        for metric, part in _parts(task, own, code.get(task.name)):
            for group, means in task.by_size.items():
                if metric in means:
                    blank = Values([], means[metric], None)
                    found.setdefault((group, (), metric), blank).parts.append(part)
            found[task.name, tuple(task.groups), metric] = Values([part], True, task.shots)
    return found


def measure(key: Key, values: Values, reference: Values | None = None) -> Measure:
    (task, groups, metric), value, weights = key, values.value, values.weights
    estimate, _ = statistics.jackknife(value, [p.without_each for p in values.parts], weights)
    if estimate.interval and "perplexity" in metric and value > 0:  # it has a long upper tail
        spread = math.exp(min((estimate.interval[1] - value) / value, 700))
        estimate = Estimate(value, (value / spread, value * spread))
    difference = p_value = None
    if reference:
        pairs = zip(values.parts, reference.parts, strict=True)
        gaps = [theirs.without_each - ours.without_each for theirs, ours in pairs]
        difference, p_value = statistics.jackknife(value - reference.value, gaps, weights)
    count = sum(part.questions for part in values.parts)
    return Measure(task, list(groups), metric, count, values.shots, estimate, difference, p_value)


def _parts(task: Task, answers: list[Array], code: TaskCode | None) -> Iterator[tuple[str, _Part]]:
    coded: Mapping[str, Items] = {}
    if code and "code" in task.rules.values():
        with suppress(Exception):  # its metrics are then undefined, and the others are not lost
            coded = code.items(answers)
    for metric, rule in task.rules.items():
        if rule == "code" and code:
            items = coded.get(metric, {})
            yield metric, _part(items, partial(code.aggregate, metric), len(answers))
        elif rule not in ("code", "greedy"):
            values = (q.value(own, rule) for q, own in zip(task.questions, answers, strict=True))
            join = partial(questions.aggregate, rule)
            yield metric, _part(dict(enumerate(values)), join, len(answers))


def _part(items: Items, aggregate: Callable[[list[Any]], float], count: int) -> _Part:
    """A block holds neighbouring questions, since those often share a passage."""
    blocks = min(count, statistics.MOST_BLOCKS)

    def without(block: int | None) -> float:
        kept = [item for index, item in items.items() if index * blocks // count != block]
        with suppress(OverflowError):
            return aggregate(kept) if kept else math.nan
        return math.inf

    return _Part(without(None), np.array(list(map(without, range(blocks)))), count)
