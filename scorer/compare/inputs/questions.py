"""The questions of lm-eval's tasks as plain data, so that a saved reference can hold them."""

import math
from collections.abc import Sequence
from typing import Literal, Self

import numpy as np
from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt, model_validator

from scorer.compare.results import Array

# These pick the likeliest choice, the second after dividing by each one's length.
Metric = Literal["acc", "acc_norm"]
# How any other metric is computed:
#   greedy      the share of questions whose right answer has only top tokens, as in LAMBADA
#   mass        the mean share of probability that the right choices get, as in TruthfulQA's mc2
#   perplexity  of the first choice, taken as one word
#   bytes       bits per byte of the first choice, whose `length` is its bytes
#   code        only by the task's own code, which a saved reference does not hold
Rule = Literal["greedy", "mass", "perplexity", "bytes", "code"]

ANSWER = np.dtype([("logprob", "<f8"), ("is_greedy", "?")])
ANY_WINDOW = 2**31 - 1  # as `Task.window`: the longest that each model takes

Pairs = list[tuple[str, str]]  # each is a context and a continuation


class Strict(BaseModel, extra="forbid", frozen=True, allow_inf_nan=False):
    """The base of whatever is read from a saved reference's JSON."""


class Choice(Strict):
    context: NonNegativeInt  # an index, since most questions have one context for all choices
    continuation: str
    length: NonNegativeInt  # acc_norm divides the log-likelihood by this
    is_right: bool


class TaskQuestion(Strict):
    contexts: list[str]
    choices: list[Choice] = Field(min_length=1)
    others: list[tuple[str, str]] = []  # more pairs to score, such as the choices with no context

    @model_validator(mode="after")
    def _has_its_contexts(self) -> Self:
        if any(choice.context >= len(self.contexts) for choice in self.choices):
            raise ValueError("a choice has no context")
        return self

    @property
    def size(self) -> int:
        return len(self.choices) + len(self.others)

    @property
    def right_choice(self) -> int:
        return int(np.argmax([choice.is_right for choice in self.choices]))

    def pairs(self) -> Pairs:
        own = [(self.contexts[choice.context], choice.continuation) for choice in self.choices]
        return own + self.others

    def pick(self, answers: Array, metric: Metric) -> int:
        lengths = [choice.length if metric == "acc_norm" else 1 for choice in self.choices]
        with np.errstate(divide="ignore", invalid="ignore"):  # lm-eval allows an empty choice
            return int(np.argmax(answers["logprob"][: len(lengths)] / lengths))

    def value(self, answers: Array, rule: Metric | Rule) -> float:
        """This question's part of a metric, which `aggregate` joins with the others'."""
        own, right = answers[: len(self.choices)], [choice.is_right for choice in self.choices]
        if rule == "acc" or rule == "acc_norm":
            return float(right[self.pick(answers, rule)])
        if rule == "greedy":
            return float(own["is_greedy"][right].any())
        if rule == "mass":
            weights = np.exp(own["logprob"] - own["logprob"].max())
            return float(weights[right].sum() / weights.sum())
        return float(own["logprob"][0])


def aggregate(rule: Metric | Rule, values: Sequence[float]) -> float:
    mean = math.fsum(values) / len(values)
    return math.exp(-mean) if rule == "perplexity" else mean


class Task(Strict):
    name: str
    groups: list[str]
    metrics: list[Metric]
    questions: list[TaskQuestion] = Field(min_length=1)
    rules: dict[str, Rule] = {}  # for each of its other metrics
    # For each group, the metrics that it averages, and whether it weights its tasks by their size.
    by_size: dict[str, dict[str, bool]] = {}
    shots: NonNegativeInt | None = None
    window: PositiveInt | None = None  # if its choices are whole texts, scored in rolling windows

    @property
    def size(self) -> int:
        return sum(question.size for question in self.questions)

    def split(self, answers: Array) -> list[Array]:
        """The answers of each question."""
        return np.split(answers, np.cumsum([question.size for question in self.questions])[:-1])


def by_task(tasks: Sequence[Task], answers: Array) -> list[tuple[Task, list[Array]]]:
    """Leaves out the last tasks, if the answers end before them."""
    stops = np.cumsum([task.size for task in tasks], dtype=int)
    parts = zip(tasks, np.split(answers, stops), strict=False)
    return [(task, task.split(part)) for task, part in parts if len(part)]
