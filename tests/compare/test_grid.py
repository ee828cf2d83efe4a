"""The grid's marks, on simulated models."""

import numpy as np
import pytest

from scorer.compare.analysis import grid, metrics
from scorer.compare.inputs.questions import Choice, Task, TaskQuestion
from scorer.compare.results import ModelResult

pytestmark = pytest.mark.quick

QUESTION = TaskQuestion(
    contexts=["?"],
    choices=[Choice(context=0, continuation=c, length=1, is_right=c == "b") for c in "ab"],
)


def simulated(random, skills, sizes=(200, 100, 60, 30)):
    """All models find the same questions hard, as real ones do."""
    tasks, values = [], {row: {} for row in range(len(skills))}
    for number, size in enumerate(sizes):
        asked, ease = [QUESTION] * size, random.normal(0, 1, size)
        tasks.append(Task(name=f"t{number}", groups=[], metrics=["acc"], questions=asked[:1]))
        for row, skill in enumerate(skills):
            right = (ease + skill + random.normal(0, 1, size) > 0).astype(int).tolist()
            part = metrics.marked(right, right, asked)
            values[row][f"t{number}", (), "acc"] = metrics.Values([part], True, 0)
    contests, _ = grid.of_tasks(tasks, {}, values)
    found, verdicts = grid.build([ModelResult(str(row)) for row in values], contests)
    return [[cell.mark for cell in row.cells] for row in found.rows], verdicts


@pytest.mark.parametrize("count", [2, 5])
def test_at_most_one_table_of_equal_models_in_twenty_claims_a_difference(count):
    random = np.random.default_rng(0)
    tables = [simulated(random, [0] * count)[0] for _ in range(120)]
    assert np.mean([any(None in row for row in marks) for marks in tables]) <= 0.05


def test_a_real_difference_is_marked_and_equal_models_tie():
    marks, verdicts = simulated(np.random.default_rng(0), [0.8, 0, 0.8])
    assert {marks[0][-1], marks[2][-1]} == {"best", "tied"} and marks[1][-1] is marks[1][0] is None
    assert len(verdicts) == 3 * 5
