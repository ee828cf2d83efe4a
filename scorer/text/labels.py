"""Label scoring: the log-probabilities of a few labels after each of many prompts.

Labels that differ only in their last token are read from one row of logits. So a prompt with labels
of one token each is a single span, however many labels there are.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from scorer.errors import InputError, TooLong, about_item
from scorer.text import prompts
from scorer.text.markup import EscapedTokenizer
from scorer.text.pairs import common_length
from scorer.text.prompts import Framing, Source
from scorer.text.vocabulary import Tokenizer
from scorer.work import NO_TOKEN, Scored, Span

Doubles = NDArray[np.float64]
_NO_CHANCE = 1e-300  # keeps a logarithm finite


class Question(NamedTuple):
    """A prompt with its labels. The prompt's parts are tokenized separately and joined."""

    prompt: Sequence[Source]
    labels: Sequence[Source]
    is_escaped: bool = False  # the prompt holds text that `Markup` has escaped


class Answer(NamedTuple):
    """What follows one prompt. Each array has a value for each label."""

    logprobs: Doubles  # that the text goes on with the label
    exclusive: Doubles  # the same, but not with a longer label: "1" without "10"
    likeliest: int | None  # the likeliest next token, if the work asked for a top
    added_positions: int = 0  # by the prompt's images

    @property
    def mass(self) -> float:
        """The probability that the text goes on with any of the labels."""
        return min(float(np.exp(self.exclusive).sum()), 1.0)

    def among_labels(self, temperature: float = 1.0) -> Doubles:
        with np.errstate(over="ignore"):
            weights: Doubles = np.exp((self.exclusive - self.exclusive.max()) / temperature)
        return weights / float(weights.sum())


class Plan(NamedTuple):
    """The spans that answer one question."""

    spans: list[Span]
    labels: list[tuple[int, ...]]  # the scored tokens of each label

    @property
    def prompt_tokens(self) -> int:
        return self.spans[0].first

    def answer(self, results: Sequence[Scored]) -> Answer:
        found = {}
        for span, result in zip(self.spans, results, strict=True):
            stem = span.tokens[span.first : -1].tolist()
            before = sum(result.scores.logprobs[:-1].tolist())
            for token, logprob in zip(span.named_at(-1), result.named[-1].tolist(), strict=True):
                found[(*stem, token)] = before + logprob
        # A label's probability includes that of each longer label that starts with it.
        shares = dict.fromkeys(found, 1.0)
        for label, logprob in found.items():
            starts = (label[:length] for length in range(len(label) - 1, 0, -1))
            if start := next((start for start in starts if start in found), None):
                shares[start] -= np.exp(logprob - found[start])
        logprobs = np.array([found[label] for label in self.labels])
        kept = np.maximum([shares[label] for label in self.labels], _NO_CHANCE)
        top = results[0].scores.top_tokens[0].tolist()
        return Answer(
            logprobs, logprobs + np.log(kept), top[0] if top else None, results[0].added_positions
        )


def plan(tokenizer: Tokenizer, framing: Framing, questions: Iterable[Question]) -> list[Plan]:
    """Nothing is truncated, since that would cut off the instruction that the labels answer."""
    framing, plans, total = framing._replace(truncate=None), [], 0
    escaped = EscapedTokenizer(tokenizer)
    for index, question in enumerate(questions):
        with about_item(index):
            plans.append(
                _plan(escaped if question.is_escaped else tokenizer, framing, question, total)
            )
        total += sum(len(span.tokens) for span in plans[-1].spans)
    return plans


def spans_of(plans: Sequence[Plan]) -> list[Span]:
    return [span for one in plans for span in one.spans]


def answers(plans: Sequence[Plan], results: Sequence[Scored]) -> Iterator[Answer]:
    """`results` are those of `spans_of(plans)`."""
    remaining = iter(results)
    return (one.answer([next(remaining) for _ in one.spans]) for one in plans)


def check(tokenizer: Tokenizer, framing: Framing, questions: Sequence[Question]) -> None:
    """Raises the error that `plan` would raise, without sending the tokens back."""
    plan(tokenizer, framing, questions)


def _plan(tokenizer: Tokenizer, framing: Framing, question: Question, earlier_tokens: int) -> Plan:
    prompts.check_sources(tokenizer.vocabulary, framing, question.prompt, "items")
    prompts.check_sources(tokenizer.vocabulary, framing, question.labels, "labels")
    context, labels = _tokenize(tokenizer, framing, question)
    if not context and framing.bos is None:
        raise InputError("a label merges with the whole prompt, so nothing precedes it", "items")
    context = prompts.fit(framing, context, max(map(len, labels)), "items").ids
    endings: dict[tuple[int, ...], list[int]] = {}
    for label in labels:
        endings.setdefault(label[:-1], []).append(label[-1])
    framing.tokens.check(earlier_tokens + len(endings) * len(context))
    spans = []
    for stem, lasts in endings.items():
        named = np.full((len(stem) + 1, len(lasts)), NO_TOKEN, np.int32)
        named[-1] = lasts
        spans.append(Span.of([*context, *stem, lasts[0]], len(context))._replace(named=named))
    return Plan(spans, labels)


def _tokenize(
    tokenizer: Tokenizer, framing: Framing, question: Question
) -> tuple[list[int], list[tuple[int, ...]]]:
    """The tokens that all labels follow, and the tokens of each label after those."""
    *before, last = question.prompt
    ids = prompts.encode_parts(tokenizer, framing, [last], "items")
    if not ids and not any(before):
        raise InputError("the prompt is empty; it must hold at least one token", "items")
    if len(ids) > framing.max_length:  # refused before it is tokenized again for each label
        raise TooLong.of(f"at least {len(ids)}", framing.max_length, "items")
    shared, endings = len(ids), []
    for index, label in enumerate(question.labels):
        if isinstance(last, str) and isinstance(label, str):
            # Tokenized together, "Answer: " and "yes" give the token " yes", as in real text.
            whole = tokenizer.encode(last + label)
            own = common_length(ids, whole)
            shared, ending = min(shared, own), whole[own:]
        else:
            own, ending = len(ids), prompts.encode_following(tokenizer, label, True)
        if not ending:
            raise InputError(f"label {index} has no tokens", "labels")
        endings.append((own, ending))
    # If one label merges with the prompt's end, all are scored from there, so that they compare.
    places: dict[tuple[int, ...], int] = {}
    for index, (own, ending) in enumerate(endings):
        if (first := places.setdefault((*ids[shared:own], *ending), index)) != index:
            raise InputError(f"labels {first} and {index} are the same tokens", "labels")
    pieces = tokenizer.vocabulary.pieces
    common, labels = without_common(pieces, [*places], sum(len(pieces[t]) for t in ids[shared:]))
    return prompts.encode_parts(tokenizer, framing, before, "items") + ids[:shared] + common, labels


def without_common(
    pieces: Sequence[bytes], labels: Sequence[tuple[int, ...]], given: int
) -> tuple[list[int], list[tuple[int, ...]]]:
    """Splits off the first tokens that all labels share and that spell only `given` bytes.

    Those belong to the prompt, and must not lower the labels' mass. For example, a prompt that ends
    in two line breaks has one token for them, but two once a word follows.
    """
    common: list[int] = []
    for tokens in zip(*(label[:-1] for label in labels), strict=False):
        given -= len(pieces[tokens[0]])
        if given < 0 or len(set(tokens)) > 1:
            break
        common.append(tokens[0])
    return common, [label[len(common) :] for label in labels]
