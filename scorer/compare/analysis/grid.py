"""The table with a row for each model, and the marks for what is best in each of its columns.

Which model is best is known only from the data. So every pair of models is tested in every column,
and Holm's correction covers all those tests: a table of equal models claims a difference in at
most 5% of runs.
"""

import itertools
import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from scorer.compare import statistics
from scorer.compare.analysis.metrics import Key, Values
from scorer.compare.inputs.questions import Task, TaskQuestion
from scorer.compare.inputs.task_code import TaskCode
from scorer.compare.results import (
    Disagreement,
    DisputedQuestion,
    Estimate,
    Grid,
    GridCell,
    GridColumn,
    GridRow,
    ModelResult,
)

_USUAL = ("acc_norm", "acc", "exact_match", "f1", "mcc", "bits_per_byte")
_SHARE = re.compile(r"(acc\w*|exact_match|em|f1|mc\d)(,.*)?")
_QUESTIONS_SHOWN, _CHARACTERS_SHOWN = 5, 400

Verdicts = dict[tuple[str, str, int, int], bool]  # by a column's kind and name, and two rows


class Contest(NamedTuple):
    """A column before it is marked. Models go by their rows."""

    column: GridColumn
    estimates: Mapping[int, Estimate]
    p_value: Callable[[int, int], float | None]
    outsiders: Collection[int] = ()  # they cannot be the best

    @property
    def best(self) -> int | None:
        sign, rivals = -1 if self.column.higher_is_better else 1, self.estimates.keys()
        values = {n: sign * self.estimates[n].value for n in rivals if n not in self.outsiders}
        return min(values, key=values.__getitem__, default=None)


def build(models: Sequence[ModelResult], contests: Sequence[Contest]) -> tuple[Grid, Verdicts]:
    tests = {
        (contest.column.kind, contest.column.name, *pair): contest.p_value(*pair)
        for contest in contests
        for pair in itertools.combinations(sorted(contest.estimates), 2)
    }
    verdicts = dict(zip(tests, statistics.holm([*tests.values()]), strict=True))

    def cell(contest: Contest, row: int) -> GridCell | None:
        estimate, best = contest.estimates.get(row), contest.best
        if estimate is None:
            return None
        if best is None or len(contest.estimates) == 1:
            return GridCell(estimate.value, estimate.interval, None)
        if math.isclose(estimate.value, contest.estimates[best].value, rel_tol=1e-12):
            return GridCell(estimate.value, estimate.interval, "best")
        differs = verdicts[contest.column.kind, contest.column.name, min(row, best), max(row, best)]
        return GridCell(estimate.value, estimate.interval, None if differs else "tied")

    rows = [
        GridRow(model.name, model.size_bytes, [cell(contest, row) for contest in contests])
        for row, model in enumerate(models)
    ]
    return Grid([contest.column for contest in contests], rows, len(tests)), verdicts


def of_tasks(
    tasks: Sequence[Task], code: Mapping[str, TaskCode], values: Mapping[int, Mapping[Key, Values]]
) -> tuple[list[Contest], list[Disagreement]]:
    """A column for each task or group that was asked for, and for the mean of their shares."""
    contests, disagreements, shares = [], list[Disagreement](), []
    for key in _usual_metrics(max(values.values(), key=len)):
        name, _, metric = key
        own = {row: found[key] for row, found in values.items() if key in found}
        own = {row: one for row, one in own.items() if math.isfinite(one.value)}
        if not own:
            continue
        some, members = next(iter(own.values())), [t for t in tasks if name in (t.name, *t.groups)]
        rises = _higher_is_better(metric, code.get(members[0].name))
        is_share = bool(_SHARE.fullmatch(metric)) and all(0 <= v.value <= 1 for v in own.values())
        shots = {task.shots for task in members}
        about = int(some.sizes.sum()), shots.pop() if len(shots) == 1 else None
        contests.append(_contest(GridColumn(name, "task", metric, is_share, rises, *about), own))
        shares += [own] * (is_share and rises)
        if some.is_accuracy and (best := contests[-1].best) is not None:
            disagreements += _disagreements(name, own, best)
    if len(shares) > 1:
        complete = (n for n in values if all(n in own for own in shares))
        means = {n: Values.mean([own[n] for own in shares]) for n in complete}
        contests.append(_contest(GridColumn("Mean", "mean", None, True, True), means))
    return contests, disagreements


def _contest(column: GridColumn, values: Mapping[int, Values]) -> Contest:
    estimates = {row: own.estimate(column.metric or "") for row, own in values.items()}
    return Contest(column, estimates, lambda first, second: values[first].p_value(values[second]))


def _usual_metrics(keys: Collection[Key]) -> list[Key]:
    """A group stands for its tasks, if it has a metric."""
    names, found = {name for name, *_ in keys}, dict[str, Key]()
    for key in sorted(keys, key=lambda key: (*_USUAL, key[2]).index(key[2])):
        if names.isdisjoint(key[1]):
            found.setdefault(key[0], key)
    return [key for key in keys if found.get(key[0]) == key]


def _higher_is_better(metric: str, code: TaskCode | None) -> bool:
    declared = code.task.higher_is_better().get(metric.partition(",")[0]) if code else None
    return not re.search("perplexity|bits", metric) if declared is None else bool(declared)


def _disagreements(name: str, values: Mapping[int, Values], best: int) -> Iterator[Disagreement]:
    """Between the best model and each other one, with examples from all over the task."""
    ours = values[best]
    asked = [question for part in ours.parts for question in part.asked]
    for row, theirs in values.items():
        marks = np.stack([ours.marks, theirs.marks])
        if len(differing := np.flatnonzero(marks[0, 1] != marks[1, 1])):
            shown = (part[0] for part in np.array_split(differing, _QUESTIONS_SHOWN) if len(part))
            examples = [_disputed(asked[n], *marks[:, :, n].T.tolist()) for n in shown]
            counts = ours.only_right(theirs), theirs.only_right(ours)
            yield Disagreement(name, best, row, *counts, examples)


def _disputed(question: TaskQuestion, picks: list[int], right: list[int]) -> DisputedQuestion:
    """The examples before a question are left out. Winogrande's choices are in its contexts."""
    texts = [text.rstrip().rpartition("\n\n")[2][-_CHARACTERS_SHOWN:] for text in question.contexts]
    said = [texts[c.context] * (len(texts) > 1) + c.continuation for c in question.choices]
    first, second = (said[pick] if pick >= 0 else None for pick in picks)
    return DisputedQuestion(texts[0] * (len(texts) == 1), first, second, bool(right[0]))
