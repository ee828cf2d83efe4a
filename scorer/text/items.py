"""Tokenizes the items of one /scoreproxy/score request: continuations, replies and whole texts."""

import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from scorer.errors import InputError
from scorer.text import pairs, replies, windows
from scorer.text.pairs import Item, Prepared
from scorer.text.prompts import Framing, Source, check_ids
from scorer.text.replies import ChatReply
from scorer.text.templates import Chat
from scorer.text.vocabulary import Tokenizer


class Dialogue(NamedTuple):
    """Messages, followed by replies and perhaps by continuations of their text."""

    chat: Chat
    template: str | None
    text: Source
    continuations: Sequence[Source | dict[str, Any]]


class Whole(NamedTuple):
    text: Source
    size: windows.Size


class ItemsPlan(NamedTuple):
    prepared: list[Prepared]  # one for each continuation or window, in order
    documents: dict[int, windows.Document]  # by the index of each whole text


def plan(
    tokenizer: Tokenizer, framing: Framing, items: Sequence[Item | Dialogue | Whole]
) -> ItemsPlan:
    documents, index = dict[int, windows.Document](), 0

    def of_dialogue(item: Dialogue) -> Iterator[Item]:
        for ending in item.continuations:
            if not isinstance(ending, dict):
                yield Item(item.text, [ending])
                continue
            reply = ChatReply([*item.chat.messages, ending], item.chat.variables)
            framing.characters.check(len(json.dumps(reply, ensure_ascii=False)))
            found = replies.tokenize_whole(tokenizer, item.template, reply)
            yield Item(found.context, [found.tokens])

    def of_whole(item: Whole) -> Iterator[Item]:
        if isinstance(item.text, str):
            framing.characters.check(len(item.text))
        else:
            check_ids(tokenizer.vocabulary, item.text, "items")
        documents[index] = document = windows.document(tokenizer, item.size, item.text)
        return (Item(context, [scored]) for context, scored in document.windows())

    def as_pairs() -> Iterator[Item]:
        """Lazy, so that a request which is past its quota of tokens is refused early."""
        nonlocal index
        for item in items:
            if isinstance(item, Item):
                yield item
            else:
                yield from of_whole(item) if isinstance(item, Whole) else of_dialogue(item)
            index += 1

    try:
        prepared = pairs.prepare(tokenizer, framing, as_pairs())
    except InputError as error:
        error.item = index
        raise
    return ItemsPlan(prepared, documents)
