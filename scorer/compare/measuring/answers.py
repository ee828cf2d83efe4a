"""Scores the choices of a task, as our lm-eval backend does, so that both give the same numbers."""

from collections.abc import Iterator, Sequence
from itertools import chain

import numpy as np

from scorer.commands.journal import Journal
from scorer.commands.messages import progress_bar
from scorer.compare.inputs.questions import ANSWER, Pairs
from scorer.compare.measuring import kept
from scorer.compare.results import Array
from scorer.library.scorer import Scorer
from scorer.text.windows import longest_window


def score(
    label: str, scorer: Scorer, asked: Sequence[Pairs], window: int | None, saved: Journal | None
) -> Array:
    """An `ANSWER` for each pair of each question. With `window`, the pairs are whole texts."""
    window = window and min(window, longest_window(scorer.framing))
    numbers = {pair: kept.number(window, *pair) for pair in chain.from_iterable(asked)}
    found = {pair: saved.get(number) for pair, number in numbers.items()} if saved else {}
    if left := [pair for pair in numbers if not _is_answer(found.get(pair))]:
        with progress_bar(label, "choice", len(numbers), len(numbers) - len(left)) as progress:
            for index, answer in _scored(scorer, left, window):
                found[left[index]] = data = np.array(answer, ANSWER).tobytes()
                if saved:
                    saved.add(numbers[left[index]], data)
                progress.update()
    return np.frombuffer(b"".join(map(found.__getitem__, chain.from_iterable(asked))), ANSWER)


def count_cut(scorer: Scorer, asked: Sequence[Pairs]) -> int:
    """How many questions are too long for the model, and so lose their start."""
    limit = longest_window(scorer.framing) + 1
    texts = (max(map("".join, pairs), key=len) for pairs in asked)
    return sum(len(text.encode()) > limit and len(scorer.tokenize(text)) > limit for text in texts)


def _is_answer(data: object) -> bool:
    return isinstance(data, bytes) and len(data) == ANSWER.itemsize


def _scored(
    scorer: Scorer, pairs: Pairs, window: int | None
) -> Iterator[tuple[int, tuple[float, bool]]]:
    if window:
        for index, (_, text) in enumerate(pairs):
            yield index, (scorer.perplexity(text, window=window).logprob if text else 0, False)
    else:
        for index, one in scorer.as_scored(pairs, truncate=longest_window(scorer.framing) + 1):
            yield index, (one.logprob, one.is_greedy)
