"""Tokenizes a context with its continuations, and decides which tokens are scored."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from scorer.errors import InputError, TooLong, about_item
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
    """A context with its continuations. With `infill`, they fill the gap before a suffix."""

    context: Source
    continuations: Sequence[Source]
    infill: Infill | None = None


class Prepared(NamedTuple):
    span: Span
    truncated: bool  # some of the context was cut


def prepare(tokenizer: Tokenizer, framing: Framing, items: Iterable[Item]) -> list[Prepared]:
    """One span for each continuation, in order."""
    return list(_spans(tokenizer, framing, items))


def spans(tokenizer: Tokenizer, framing: Framing, items: Sequence[Item]) -> list[Span]:
    return [prepared.span for prepared in _spans(tokenizer, framing, items)]


def check(tokenizer: Tokenizer, framing: Framing, items: Sequence[Item]) -> None:
    """Raises the error that `prepare` would raise, without keeping any tokens in memory."""
    for _ in _spans(tokenizer, framing, items):
        pass


def _spans(tokenizer: Tokenizer, framing: Framing, items: Iterable[Item]) -> Iterator[Prepared]:
    total = 0
    for index, item in enumerate(items):
        several = len(item.continuations) > 1
        with about_item(index):
            for done, prepared in enumerate(_spans_of(tokenizer, framing, item), 1):
                span = prepared.span
                if span.first == len(span.tokens) and item.continuations[done - 1]:
                    # Its log-likelihood would be 0, and so it would win any ranking.
                    which = f"continuation {done - 1}" if several else "the continuation"
                    reason = f"{which} has no tokens: this model's tokenizer drops all of its text"
                    raise InputError(reason, "items")
                total += len(span.tokens)
                # Each span repeats the context, so a short request can expand to very many
                # tokens. Counting the spans still to come refuses it before they are made.
                framing.tokens.check(total + span.first * (len(item.continuations) - done))
                yield prepared


def _spans_of(tokenizer: Tokenizer, framing: Framing, item: Item) -> Iterator[Prepared]:
    vocabulary = tokenizer.vocabulary
    check_sources(vocabulary, framing, [item.context], "context")
    if framing.truncate is None:
        check_sources(vocabulary, framing, item.continuations, "continuations")
    else:
        _check_uncut(vocabulary, framing, item.continuations)
    if item.infill:
        middles = [encode_following(tokenizer, source, False) for source in item.continuations]
        # All the middles get the same truncated prompt, so that their scores can be compared.
        longest = max(map(len, middles), default=0)
        around = _for_context(framing, longest)
        (prompt,) = fim.prepare(tokenizer, around, [[item.context]], item.infill, longest, "items")
        for middle in middles:
            yield Prepared(Span.of(prompt.ids + middle, prompt.length), prompt.truncated)
        return
    kept = _kept_context(tokenizer, framing, item)
    for context, continuation in _split(tokenizer, kept, item.continuations):
        if not context:
            context, continuation = _with_start(vocabulary, continuation)
        length = len(continuation)
        prompt = fit(_for_context(framing, length), context, length, "items")
        yield Prepared(Span.of(prompt.ids + continuation, prompt.length), prompt.truncated)


def _check_uncut(vocabulary: Vocabulary, framing: Framing, endings: Sequence[Source]) -> None:
    try:
        check_sources(vocabulary, framing._replace(truncate=None), endings, "continuations")
    except TooLong as error:
        raise _beyond_truncation(error) from None


def _beyond_truncation(error: TooLong) -> TooLong:
    error.reason += " The continuation alone is too long, and truncation cuts only the context."
    error.truncation_helps = False
    return error


def _kept_context(tokenizer: Tokenizer, framing: Framing, item: Item) -> Source:
    """The context, without the start that truncation is sure to drop."""
    if not isinstance(item.context, str):
        return encode_parts(tokenizer, framing, [item.context], "context")
    words = item.context.rstrip()
    space = item.context[len(words) :]
    # Trailing whitespace is scored with a continuation of text, so truncation cannot drop it.
    if any(end and isinstance(end, str) for end in item.continuations):
        check_sources(tokenizer.vocabulary, framing._replace(truncate=None), [space], "context")
    framing.characters.check(len(space))
    return kept_text(tokenizer, framing, words, len(item.continuations)) + space


def _for_context(framing: Framing, continuation: int) -> Framing:
    """Truncation counts a context and its continuation together, but cuts only the context."""
    truncate = framing.truncate
    if truncate is None:
        return framing
    if 0 <= truncate <= continuation:
        reason = f"a continuation of {continuation} tokens leaves no context within {truncate}"
        raise InputError(reason, "truncate_prompt_tokens")
    if continuation >= framing.max_length:
        raise _beyond_truncation(TooLong.of(continuation + 1, framing.max_length, "items"))
    return framing if truncate < 0 else framing._replace(truncate=truncate - continuation)


def _split(
    tokenizer: Tokenizer, context: Source, endings: Sequence[Source]
) -> Iterator[tuple[list[int], list[int]]]:
    """For each ending, the ids that are only fed to the model and the ids that are scored."""
    if context and not isinstance(context, str):
        ids = list(context)
        yield from ((ids, encode_following(tokenizer, end, True)) for end in endings)
        return
    text = context if isinstance(context, str) else ""
    # Trailing whitespace belongs to the next word's token, so it is scored with the continuation.
    stripped = tokenizer.encode(text.rstrip())
    as_sent = stripped if text == text.rstrip() else tokenizer.encode(text)
    for ending in endings:
        if ending and isinstance(ending, str):
            whole = tokenizer.encode(text + ending)
            # A token that spans the boundary holds some of the continuation, so it is scored.
            shared = len(whole) if whole == as_sent else common_length(stripped, whole)
            yield whole[:shared], whole[shared:]
        else:
            yield as_sent, encode_following(tokenizer, ending or [], True)


def common_length(first: Sequence[object], second: Sequence[object]) -> int:
    """The length of the prefix that two sequences share."""
    if second[: len(first)] == first:
        return len(first)
    differences = (n for n, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))


def _with_start(vocabulary: Vocabulary, continuation: list[int]) -> tuple[list[int], list[int]]:
    """BOS, or else EOS, stands for an empty context. A text that begins with it has its own."""
    start = vocabulary.start
    if start is None:
        raise InputError("the context is empty, and the model has no BOS or EOS", "context")
    has_start = len(continuation) > 1 and continuation[0] == start
    return [start], continuation[has_start:]
