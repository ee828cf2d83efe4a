"""Prompts that ask a causal model whether each document answers a query."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from scorer.errors import InputError, about_item
from scorer.text import cuts, forms, labels, prompts, templates
from scorer.text.forms import Form
from scorer.text.labels import Plan, Question
from scorer.text.markup import EscapedTokenizer
from scorer.text.prompts import Framing, Prompt
from scorer.text.vocabulary import Tokenizer


class Cuts(NamedTuple):
    """The most tokens of each part, where 0 is no limit. A prompt is cut in its document."""

    query: int = 0
    document: int = 0
    prompt: int = 0  # -1 is what fits
    keeps_end: bool = False


class RerankQuery(NamedTuple):
    query: str
    documents: Sequence[str]
    variables: Mapping[str, Any] = {}
    cuts: Cuts = Cuts()


def plan(
    tokenizer: Tokenizer,
    framing: Framing,
    template: str,
    answers: Sequence[str],
    request: RerankQuery,
) -> tuple[list[Plan], list[bool]]:
    """Also returns whether each document was cut."""
    framing, limits, truncated = framing._replace(truncate=None), request.cuts, list[bool]()
    form = Form(template, "rerank.template", tokenizer.vocabulary.chat_template)
    for name in request.variables and request.variables.keys() - templates.variables_of(template):
        reason = f"rerank.template never reads {name[:40]!a}, so it would have no effect"
        raise InputError(reason, "chat_template_kwargs")

    def shortened(text: str, most: int) -> tuple[str, int]:
        return _shortened(tokenizer, framing, text, most, limits.keeps_end)

    query = shortened(request.query, limits.query)[0] if limits.query else request.query
    prompts.check_sources(tokenizer.vocabulary, framing, [query], "query")
    # Each prompt repeats these, so a short request can expand to very much text.
    repeated = len(template) + len(query) + len(str(request.variables))
    prompts.check_size(framing, repeated * len(request.documents))
    room, escaped = 0, EscapedTokenizer(tokenizer)
    if limits.prompt:
        label = max(len(prompts.encode_following(tokenizer, text, True)) for text in answers)
        room = framing.max_length - label
        room = room if limits.prompt < 0 else min(room, limits.prompt)

    def fill(document: str) -> str:
        framing.characters.check(len(document))
        return forms.fill(
            tokenizer, form, {**request.variables, "query": query, "document": document}
        )

    def fitted(document: str) -> str:
        document, count = shortened(document, min(limits.document or room, room))
        while (excess := len(prompts.encode(escaped, fill(document), framing.bos)) - room) > 0:
            if excess >= count:
                reason = f"the template and the query leave no room for it within {room} tokens"
                raise InputError(reason)
            document, count = shortened(document, count - excess)
        return document

    def questions() -> Iterator[Question]:
        for index, document in enumerate(request.documents):
            with about_item(index):
                kept = fitted(document) if room else document
                prompt = fill(kept)
            truncated.append(kept != document)
            yield Question([prompt], answers, is_escaped=True)

    return labels.plan(tokenizer, framing, questions()), truncated


def _shortened(
    tokenizer: Tokenizer, framing: Framing, text: str, most: int, keeps_end: bool
) -> tuple[str, int]:
    """The whole characters of the first or last `most` tokens, and the number of those tokens."""
    side = cuts.tail if keeps_end else cuts.head
    text = prompts.kept_text(tokenizer, framing._replace(truncate=most), text, 1, False, side)
    ids = tokenizer.encode(text, False)
    if len(ids) <= most:
        return text, len(ids)
    offsets, ends = Prompt(ids, text=text).extents(tokenizer.vocabulary)
    return text[ends[-most - 1] :] if keeps_end else text[: offsets[most]], most
