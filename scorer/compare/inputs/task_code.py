"""A task's own code for its metrics, and the search for rules of ours that give the same values.

A saved reference holds no code. So each metric is tried on made-up scores, and if one of the rules
in `questions.py` always agrees with it, that rule stands in for it.
"""

import functools
import itertools
import math
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, get_args

import numpy as np

from scorer.compare.inputs import questions
from scorer.compare.inputs.questions import (
    ANSWER,
    ANY_WINDOW,
    Choice,
    Metric,
    Pairs,
    Rule,
    Task,
    TaskQuestion,
)
from scorer.compare.results import Array
from scorer.errors import InputError
from scorer.text.task_prompts import ChatFormat

Items = dict[int, Any]  # what a metric keeps of each question, by the question's index

_TRIALS = 4
_RULES: tuple[Rule, ...] = ("greedy", "mass", "perplexity")


@dataclass
class TaskCode:
    task: Any
    limit: int | None
    seed: int  # of the examples before each question

    def __post_init__(self) -> None:
        self.requests = self._built()

    def _built(self, **options: Any) -> list[list[Any]]:
        """lm-eval's requests, for each question."""
        self.task.set_fewshot_seed(seed=self.seed)
        self.task.build_all_requests(limit=self.limit, **options)
        by_document = itertools.groupby(self.task.instances, lambda request: request.doc_id)
        return [list(requests) for _, requests in by_document]

    def as_chats(self, chat: ChatFormat, multiturn: bool) -> list[Pairs]:
        """Each question's pairs under a chat template, as `scoreproxy-eval` scores them."""

        def render(messages: list[Any], add_generation_prompt: bool = True) -> str:
            return chat.render(messages, add_generation_prompt)

        options = {"apply_chat_template": True, "fewshot_as_multiturn": multiturn}
        try:
            built = self._built(**options, chat_template=render)
        finally:  # the task's filters read its own list
            self.task._instances = [*itertools.chain.from_iterable(self.requests)]
        asked = ([request.args[:2] for request in requests] for requests in built)
        for_choices = functools.lru_cache(1)(chat.for_choices)
        return [[(for_choices(context), choice) for context, choice in pairs] for pairs in asked]

    @property
    def is_rolling(self) -> bool:
        return bool(self.requests[0][0].request_type == "loglikelihood_rolling")

    def items(self, answers: Sequence[Array]) -> dict[str, Items]:
        """By metric. As in lm-eval, one that follows a filter is named `metric,filter`."""
        for requests, own in zip(self.requests, answers, strict=True):
            for request, (logprob, is_greedy) in zip(requests, own.tolist(), strict=True):
                request.resps = [logprob if self.is_rolling else (logprob, is_greedy)]
        self.task.apply_filters()
        found = defaultdict[str, Items](dict)
        for index, requests in enumerate(self.requests):
            for name in requests[0].filtered_resps:
                marks = self._marks(requests, [r.filtered_resps[name] for r in requests])
                for metric, item in marks.items():
                    found[metric if name == "none" else f"{metric},{name}"][index] = item
        return found

    def aggregate(self, metric: str, items: Sequence[Any]) -> float:
        """NaN if these items give no number, as F1 may not for a few questions."""
        join = self.task.aggregation().get(metric.partition(",")[0], np.mean)
        with suppress(Exception), warnings.catch_warnings(action="ignore"):
            return float(join(list(items)))
        return math.nan

    def as_data(self, name: str, groups: Mapping[str, dict[str, bool]], notes: list[str]) -> Task:
        """`groups` is as `Task.by_size`. A metric that gives no number is added to `notes`."""
        asked, random = list(map(self._question, self.requests)), np.random.default_rng(0)
        trials = [[_made_up(random, q.size, n) for q in asked] for n in range(_TRIALS)]
        results = list(map(self.items, trials))

        def follows(metric: str, rule: Metric | Rule) -> bool:
            for answers, marked in zip(trials, results, strict=True):
                ours = [q.value(own, rule) for q, own in zip(asked, answers, strict=True)]
                theirs = list(marked[metric].values())
                if len(theirs) != len(ours) or not all(map(_is_close, theirs, ours)):
                    return False
                if not _is_close(self.aggregate(metric, theirs), questions.aggregate(rule, ours)):
                    return False
            return not self.is_rolling

        picking = [m for m in get_args(Metric) if m in results[0] and follows(m, m)]
        if self.task.OUTPUT_TYPE != "multiple_choice" and len(asked[0].choices) == 1:
            picking = []  # picking the only choice is always right
        rules: dict[str, Rule] = {}
        for metric in (metric for metric in results[0] if metric not in picking):
            if all(math.isnan(self.aggregate(metric, [*r[metric].values()])) for r in results):
                notes.append(f"{name}: its metric {metric} gives no number, and is left out.")
            else:
                rules[metric] = next((rule for rule in _RULES if follows(metric, rule)), "code")
        if not (picking or rules):
            raise InputError(f"{name} has no metric that gives a number, so it cannot be compared")
        return Task(
            name=name,
            groups=list(groups),
            metrics=picking,
            questions=asked,
            rules=rules,
            by_size={group: means for group, means in groups.items() if means},
            shots=self.task.get_config("num_fewshot"),
            window=ANY_WINDOW if self.is_rolling else None,
        )

    def _marks(self, requests: list[Any], results: list[Any]) -> dict[str, Any]:
        with np.errstate(all="ignore"):
            return dict(self.task.process_results(requests[0].doc, results))

    def _question(self, requests: list[Any]) -> TaskQuestion:
        pairs = [("", r.args[0]) if self.is_rolling else tuple(r.args[:2]) for r in requests]
        if not all(isinstance(text, str) for pair in pairs for text in pair):
            raise InputError(f"{self.task.task_name} has a context or a target that is not text")
        texts = [ending for _, ending in pairs]
        if self.task.OUTPUT_TYPE == "multiple_choice":
            texts = self.task.doc_to_choice(requests[0].doc)
        own, others = pairs[: len(texts)], pairs[len(texts) :]
        contexts = list(dict.fromkeys(context for context, _ in own))
        choices = [
            Choice(
                context=contexts.index(context),
                continuation=ending,
                length=len(text),
                is_right=self.is_rolling or self._is_right(requests, index),
            )
            for index, ((context, ending), text) in enumerate(zip(own, texts, strict=False))
        ]
        return TaskQuestion(contexts=contexts, choices=choices, others=others)

    def _is_right(self, requests: list[Any], index: int) -> bool:
        """Tasks define the right answer in many ways, so we let this one win and ask the task."""
        results = [(-1e-3, True) if n == index else (-1e3, False) for n in range(len(requests))]
        marks = self._marks(requests, results)
        return _is_close(marks.get("acc", marks.get("acc_norm", marks.get("exact_match"))), 1)


def _made_up(random: np.random.Generator, size: int, trial: int) -> Array:
    """Each answer is greedy in some trials and not in others, however few the questions are."""
    is_greedy = random.random(size) < 0.5 if trial > 1 else [bool(trial)] * size
    return np.array(list(zip(-random.uniform(1, 3, size), is_greedy, strict=True)), ANSWER)


def _is_close(item: object, value: float) -> bool:
    is_number = isinstance(item, int | float | np.number | np.bool_)
    return is_number and math.isclose(float(item), value, abs_tol=1e-9)  # type: ignore[arg-type]
