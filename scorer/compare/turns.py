"""Finds the assistant's tokens in a rendered chat. This runs in the tokenizing process.

Each turn is rendered as the chat's last, as the model saw it when it wrote that turn. Thinking
templates drop the reasoning of earlier turns, so a single rendering would not do.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from scorer.compare.chats import Transcript
from scorer.errors import InputError
from scorer.text import templates
from scorer.text.pairs import common_length
from scorer.text.prompts import Prompt
from scorer.text.templates import Chat, Message
from scorer.text.vocabulary import Tokenizer

_MARK = "\U0010fffd"  # for private use, so no message starts or ends with it


class Passage(NamedTuple):
    tokens: list[int]
    scored: list[bool]


class Format(NamedTuple):
    template: str
    variables: Mapping[str, Any]
    bos: int | None


def passages(
    tokenizer: Tokenizer, format: Format, conversations: Sequence[Transcript]
) -> list[list[Passage]]:
    """For each chat, as few sequences as hold all its turns."""
    found = []
    for place, messages, tools in conversations:
        variables = {"tools": tools, **format.variables}
        try:
            found.append(_of_chat(tokenizer, format._replace(variables=variables), messages))
        except InputError as error:
            raise InputError(f"{place}: {error}") from None
    return found


def _of_chat(tokenizer: Tokenizer, format: Format, messages: Sequence[Message]) -> list[Passage]:
    found: list[Passage] = []
    for index, message in enumerate(messages):
        if message["role"] != "assistant":
            continue
        tokens, first = _turn(tokenizer, format, messages[:index], message)
        if first >= len(tokens):
            continue
        scored = [False] * first + [True] * (len(tokens) - first)
        if found and tokens[: len(found[-1].tokens)] == found[-1].tokens:
            earlier = found.pop().scored
            scored[: len(earlier)] = earlier
        found.append(Passage(tokens, scored))
    return found


def _turn(
    tokenizer: Tokenizer, format: Format, before: Sequence[Message], message: Message
) -> tuple[list[int], int]:
    """The tokens up to the one that ends the turn, and the index of the assistant's first."""

    def render(*last: Message) -> str:
        chat = Chat([*before, *last], not last, False, format.variables)
        return templates.render_one(tokenizer, format.template, chat)

    text = render(message)
    sent = tokenizer.encode(text)
    lead = [] if format.bos is None or sent[:1] == [format.bos] else [format.bos]
    tokens = lead + sent
    offsets = [*Prompt(sent, text=text).offsets(tokenizer.vocabulary), len(text)]

    def token_at(offset: int) -> int:
        """The first that holds some of this character."""
        return len(lead) + bisect_left(offsets, offsets[bisect_right(offsets, offset) - 1])

    # What stays when the message is replaced is the template's, such as an empty thinking block.
    marked = render({"role": "assistant", "content": _MARK})
    if _MARK not in marked:
        raise InputError("the chat template leaves out the assistant's message")
    start = max(common_length(text, other) for other in (marked, render() if before else ""))
    closing = common_length(text[start:][::-1], marked[::-1])
    first, end = token_at(start), token_at(len(text) - closing)
    end_tokens = tokenizer.vocabulary.end_tokens
    stop = next((n + 1 for n in range(end, len(tokens)) if tokens[n] in end_tokens), end)
    return tokens[:stop], first
