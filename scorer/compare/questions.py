"""Multiple-choice questions as plain data, so that a saved reference can hold them."""

from typing import Literal, Self

import numpy as np
from pydantic import BaseModel, Field, NonNegativeInt, model_validator

from scorer.compare.divergence import Array

Metric = Literal["acc", "acc_norm"]


class Strict(BaseModel, extra="forbid", frozen=True, allow_inf_nan=False):
    """The base of whatever is read from a saved reference's JSON."""


class Choice(Strict):
    context: NonNegativeInt  # an index, since most questions have one context for all choices
    continuation: str
    length: NonNegativeInt  # acc_norm divides the log-likelihood by this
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

    def answer(self, logprobs: Array, metric: Metric) -> Choice:
        lengths = [choice.length if metric == "acc_norm" else 1 for choice in self.choices]
        with np.errstate(divide="ignore", invalid="ignore"):  # lm-eval allows an empty choice
            return self.choices[np.argmax(logprobs / lengths)]


class Task(Strict):
    name: str
    groups: list[str]
    metrics: list[Metric] = Field(min_length=1)
    questions: list[Question] = Field(min_length=1)
