"""Where a context ends and its continuation begins."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from scorer.errors import InputError, about_item
from scorer.text import fim
from scorer.text.fim import Infill
from scorer.text.prompts import (
    Framing,
    Source,
    check_sources,
    encode_following,
    encode_parts,
    fit,
    kept_text,
)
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
    return list(_spans(tokenizer, framing, items))


def check(tokenizer: Tokenizer, framing: Framing, items: Sequence[Item]) -> None:
    """Fails as `spans` would, and keeps nothing."""
    for _ in _spans(tokenizer, framing, items):
        pass


def _spans(tokenizer: Tokenizer, framing: Framing, items: Sequence[Item]) -> Iterator[Span]:
    total = 0
    for index, item in enumerate(items):
        with about_item(index):
            for done, span in enumerate(_spans_of(tokenizer, framing, item), 1):
                total += len(span.tokens)
                # Each continuation repeats the context, so a small item can stand for a huge one.
                framing.tokens.check(total + span.first * (len(item.continuations) - done))
                yield span


def _spans_of(tokenizer: Tokenizer, framing: Framing, item: Item) -> Iterator[Span]:
    vocabulary = tokenizer.vocabulary
    check_sources(vocabulary, framing, [item.context], "context")
    uncut = framing._replace(truncate=None)
    check_sources(vocabulary, uncut, item.continuations, "continuations")
    if item.infill:
        middles = [encode_following(tokenizer, source, False) for source in item.continuations]
        # One cut for all the middles, so that their scores can be compared.
        longest = max(map(len, middles), default=0)
        around = _for_context(framing, longest)
        (prompt,) = fim.prepare(tokenizer, around, [[item.context]], item.infill, longest, "items")
        yield from (Span.of(prompt.ids + middle, prompt.length) for middle in middles)
        return
    kept = _kept_context(tokenizer, framing, item)
    for context, continuation in _pairs(tokenizer, kept, item.continuations):
        if not context:
            context, continuation = _with_start(vocabulary, continuation)
        length = len(continuation)
        context = fit(_for_context(framing, length), context, length, "items").ids
        yield Span.of(context + continuation, len(context))


def _kept_context(tokenizer: Tokenizer, framing: Framing, item: Item) -> Source:
    if not isinstance(item.context, str):
        return encode_parts(tokenizer, framing, [item.context], "context")
    words = item.context.rstrip()
    space = item.context[len(words) :]
    # Only a continuation that is given as text takes the whitespace, which then cannot be cut.
    if any(end and isinstance(end, str) for end in item.continuations):
        check_sources(tokenizer.vocabulary, framing._replace(truncate=None), [space], "context")
    framing.characters.check(len(space))
    return kept_text(tokenizer, framing, words, len(item.continuations)) + space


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
        ids = list(context)
        yield from (_Pair(ids, encode_following(tokenizer, end, True)) for end in endings)
        return
    text = context if isinstance(context, str) else ""
    # Trailing whitespace belongs to the next word's token, so it is scored with the continuation.
    stripped = tokenizer.encode(text.rstrip())
    as_sent = stripped if text == text.rstrip() else None
    for ending in endings:
        if ending and isinstance(ending, str):
            whole = tokenizer.encode(text + ending)
            # A token that spans the boundary holds some of the continuation, so it is scored.
            shared = common_length(stripped, whole)
            yield _Pair(whole[:shared], whole[shared:])
        else:
            as_sent = tokenizer.encode(text) if as_sent is None else as_sent
            yield _Pair(as_sent, encode_following(tokenizer, ending or [], True))


def common_length(first: Sequence[object], second: Sequence[object]) -> int:
    """Of the prefix that they share."""
    if second[: len(first)] == first:
        return len(first)
    differences = (n for n, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))


def _with_start(vocabulary: Vocabulary, continuation: list[int]) -> _Pair:
    """What stands for an empty context: BOS, else EOS, and never twice."""
    start = vocabulary.start
    if start is None:
        raise InputError("the context is empty, and the model has no BOS or EOS", "context")
    return _Pair([start], continuation[1:] if continuation[:1] == [start] else continuation)
