"""Where a context ends and its continuation begins."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from scorer.errors import InputError, about_item
from scorer.text import fim
from scorer.text.fim import Infill
from scorer.text.prompts import Framing, Prompt, Source, check_sources, encode_following, fit
from scorer.text.vocabulary import Tokenizer, Vocabulary
from scorer.work import Span


class Item(NamedTuple):
    """A context with its continuations. With `infill`, each of those is a middle."""

    context: Source
    continuations: Sequence[Source]
    infill: Infill | None = None


class _Pair(NamedTuple):
    context: list[int]
    continuation: list[int]


def spans(tokenizer: Tokenizer, framing: Framing, items: Sequence[Item]) -> list[Span]:
    """One span for each continuation, in order."""
    return [span for some in _spans_by_item(tokenizer, framing, items) for span in some]


def check(tokenizer: Tokenizer, framing: Framing, items: Sequence[Item]) -> None:
    """Fails as `spans` would, and keeps nothing."""
    for _ in _spans_by_item(tokenizer, framing, items):
        pass


def _spans_by_item(
    tokenizer: Tokenizer, framing: Framing, items: Sequence[Item]
) -> Iterator[list[Span]]:
    for index, item in enumerate(items):
        with about_item(index):
            yield list(_spans_of(tokenizer, framing, item))


def _spans_of(tokenizer: Tokenizer, framing: Framing, item: Item) -> Iterator[Span]:
    vocabulary = tokenizer.vocabulary
    check_sources(vocabulary, framing, [item.context], "context")
    check_sources(vocabulary, framing._replace(truncate=None), item.continuations, "continuations")
    if item.infill:
        middles = [encode_following(tokenizer, source, False) for source in item.continuations]
        # One cut for all the middles, so that their scores can be compared.
        longest = max(map(len, middles), default=0)
        around = _for_context(framing, longest)
        (prompt,) = fim.prepare(tokenizer, around, [[item.context]], item.infill, longest, "items")
        yield from (Prompt(prompt.ids + middle).span(len(prompt.ids)) for middle in middles)
        return
    for context, continuation in _pairs(tokenizer, item.context, item.continuations):
        if not context:
            context, continuation = _with_start(vocabulary, continuation)
        length = len(continuation)
        context = fit(_for_context(framing, length), context, length, "items").ids
        yield Prompt(context + continuation).span(len(context))


def _for_context(framing: Framing, continuation: int) -> Framing:
    """Truncation counts a context and its continuation together, but cuts the context."""
    truncate = framing.truncate
    if truncate is None or truncate < 0:
        return framing
    if truncate <= continuation:
        reason = f"a continuation of {continuation} tokens leaves no context within {truncate}"
        raise InputError(reason, "truncate_prompt_tokens")
    return framing._replace(truncate=truncate - continuation)


def _pairs(tokenizer: Tokenizer, context: Source, endings: Sequence[Source]) -> Iterator[_Pair]:
    if context and not isinstance(context, str):
        yield from (_Pair(context, encode_following(tokenizer, end, True)) for end in endings)
        return
    text = context if isinstance(context, str) else ""
    # Trailing whitespace belongs to the next word's token, so it is scored with the continuation.
    stripped = tokenizer.encode(text.rstrip())
    as_sent = stripped if text == text.rstrip() else None
    for ending in endings:
        if ending and isinstance(ending, str):
            whole = tokenizer.encode(text + ending)
            # A token that spans the boundary holds some of the continuation, so it is scored.
            shared = _common_length(stripped, whole)
            yield _Pair(whole[:shared], whole[shared:])
        else:
            as_sent = tokenizer.encode(text) if as_sent is None else as_sent
            yield _Pair(as_sent, ending or [])


def _common_length(first: list[int], second: list[int]) -> int:
    differences = (n for n, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))


def _with_start(vocabulary: Vocabulary, continuation: list[int]) -> _Pair:
    """What stands for an empty context: BOS, else EOS, and never twice."""
    start = vocabulary.start
    if start is None:
        raise InputError("the context is empty, and the model has no BOS or EOS", "context")
    return _Pair([start], continuation[1:] if continuation[:1] == [start] else continuation)
