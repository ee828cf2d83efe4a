"""Multiple-choice questions as plain data, so that a saved reference can hold them."""

from collections.abc import Iterator, Sequence
from typing import Literal, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, model_validator

from scorer.compare.divergence import Doubles

Metric = Literal["acc", "acc_norm"]


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Choice(Strict):
    context: NonNegativeInt  # an index, since most questions have one context for all choices
    continuation: str
    length: NonNegativeInt  # what acc_norm divides by
    is_right: bool


class Question(Strict):
    contexts: list[str]
    choices: list[Choice] = Field(min_length=1)

    @model_validator(mode="after")
    def _has_its_contexts(self) -> Self:
        if any(choice.context >= len(self.contexts) for choice in self.choices):
            raise ValueError("a choice has no context")
        return self

    def pairs(self) -> list[tuple[str, str]]:
        return [(self.contexts[choice.context], choice.continuation) for choice in self.choices]

    def answer(self, logprobs: Doubles, metric: Metric) -> int:
        if metric == "acc_norm":
            with np.errstate(divide="ignore", invalid="ignore"):  # an empty choice, as in lm-eval
                logprobs = logprobs / [choice.length for choice in self.choices]
        return int(np.argmax(logprobs))


class Task(Strict):
    name: str
    groups: list[str]
    metrics: list[Metric] = Field(min_length=1)
    questions: list[Question] = Field(min_length=1)


def all_of(tasks: Sequence[Task]) -> list[Question]:
    return [question for task in tasks for question in task.questions]


def count_choices(questions: Sequence[Question]) -> int:
    return sum(len(question.choices) for question in questions)


def with_scores(
    tasks: Sequence[Task], logprobs: Doubles
) -> Iterator[tuple[Task, Question, Doubles]]:
    """`logprobs` has a value for each choice of each question, in order."""
    start = 0
    for task in tasks:
        for question in task.questions:
            yield task, question, logprobs[start : (start := start + len(question.choices))]
