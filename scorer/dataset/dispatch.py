"""A run gives either likelihoods or labels. The command and the Ray mapper choose here."""

from collections.abc import Collection

from scorer.dataset import classification, likelihoods
from scorer.dataset.assignment import Assignment
from scorer.dataset.classification import Classification, RowClassifier
from scorer.dataset.likelihoods import Likelihoods
from scorer.dataset.options import Options
from scorer.dataset.scoring import RowScorer
from scorer.errors import InputError
from scorer.library.scorer import Scorer
from scorer.reader.fields import Fields

Worker = RowScorer | RowClassifier


def assignment_for(names: Collection[str], options: Options) -> Assignment:
    """`names` are the data set's columns."""
    classifies = options.labels or options.prompt or options.user_turn
    found = (classification.find if classifies else likelihoods.find)(names, options)
    if taken := Fields(dict.fromkeys(names, True)).find(*found.added):
        reason = f'the input already has a column "{taken}"'
        raise InputError(f"{reason}; give the new columns a --prefix")
    return found


def worker_for(scorer: Scorer, assignment: Assignment) -> Worker:
    if isinstance(assignment, Classification):
        return RowClassifier(scorer, assignment)
    assert isinstance(assignment, Likelihoods)
    return RowScorer(scorer, assignment)
