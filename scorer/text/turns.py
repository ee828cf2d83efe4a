"""Renders a chat with the model's template, and finds the tokens that the assistant wrote.

Each assistant turn is rendered as the chat's last, which is what the model saw when it wrote it.
One rendering of the whole chat would not do: thinking templates drop earlier turns' reasoning.

This runs in the process that holds the tokenizer.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from scorer.errors import InputError
from scorer.scores import Ids
from scorer.text import omissions, templates
from scorer.text.pairs import common_length
from scorer.text.prompts import Prompt
from scorer.text.templates import Chat, Message, TemplateRefusal
from scorer.text.vocabulary import Tokenizer

_PLACEHOLDER = "\U0010fffd"  # a private-use character, which no message starts or ends with


class Rendered(NamedTuple):
    tokens: Ids  # from BOS, if there is one, to the end of the turn
    scored: NDArray[np.bool_]  # true for the assistant's
    text: str  # as the template wrote it
    text_tokens: Ids


class Turns(NamedTuple):
    sequences: list[Rendered]  # turns share one where they can
    omissions: list[str]  # each ends a sentence that starts like "2 of 9 chats"


def find(
    tokenizer: Tokenizer,
    template: str,
    bos: int | None,
    messages: Sequence[Message],
    variables: Mapping[str, Any],
    indices: Sequence[int] | None = None,
) -> Turns:
    """`indices` are those of the assistant's turns to score, by default all of them."""
    render = renderer(tokenizer, template, variables)
    found, left_out, seen = list[Rendered](), list[str](), 0
    answers = [n for n, message in enumerate(messages) if message["role"] == "assistant"]
    for index in answers if indices is None else indices:
        chat = messages[: index + 1]
        turn = last(tokenizer, bos, chat, render)
        dropped = omissions.dropped(render, chat, seen, variables.get("tools"))
        left_out, seen = left_out + dropped, index + 1
        if omissions.WHOLE_ANSWER in dropped or not turn.scored.any():
            continue
        if found and np.array_equal(turn.tokens[: len(found[-1].tokens)], found[-1].tokens):
            earlier = found.pop().scored  # this turn extends the last
            turn.scored[: len(earlier)] = earlier
        found.append(turn)
    if 0 < seen < len(messages):
        roles = " and ".join(sorted({message["role"] for message in messages[seen:]}))
        left_out.append(f"end with {roles} messages that have no answer, and those are left out")
    return Turns(found, list(dict.fromkeys(left_out)))


def renderer(tokenizer: Tokenizer, template: str, variables: Mapping[str, Any]) -> omissions.Render:
    def render(some: Sequence[Message], prompts: bool = False, **changes: Any) -> str:
        chat = Chat(some, prompts, False, {**variables, **changes})
        return templates.render_one(tokenizer, template, chat)

    return render


def last(
    tokenizer: Tokenizer, bos: int | None, chat: Sequence[Message], render: omissions.Render
) -> Rendered:
    """The chat up to the end of its last message, which is the assistant's."""
    before, text, vocabulary = chat[:-1], render(chat), tokenizer.vocabulary
    ids = tokenizer.encode(text)
    lead = [] if bos is None or ids[:1] == [bos] else [bos]
    tokens, offsets = lead + ids, [*Prompt(ids, text=text).offsets(vocabulary), len(text)]

    def token_at(offset: int) -> int:
        """The first token that holds a byte of the character at this offset."""
        return len(lead) + bisect_left(offsets, offsets[bisect_right(offsets, offset) - 1])

    # The generation prompt is not scored. Nor is text that stays when a placeholder replaces the
    # message, such as the turn's header or an empty thinking block: the template wrote it.
    placeholder = {"role": "assistant", "content": _PLACEHOLDER}
    try:
        blank = render([*before, placeholder])
    except TemplateRefusal:  # some demand a field of reasoning, even if it is empty
        emptied = {name: "" for name, value in chat[-1].items() if isinstance(value, str)}
        blank = render([*before, emptied | placeholder])
    if _PLACEHOLDER not in blank:
        raise InputError("the chat template leaves out the assistant's message")
    prompt = render(before, True) if before else ""
    start = max(common_length(text, other) for other in (blank, prompt))
    end = token_at(len(text) - common_length(text[start:][::-1], blank[::-1]))
    end_tokens = vocabulary.end_tokens  # the model generates the first of these itself
    stop = next((n + 1 for n in range(end, len(tokens)) if tokens[n] in end_tokens), end)
    scored = np.arange(stop) >= token_at(start)
    return Rendered(np.array(tokens[:stop], np.int32), scored, text, np.array(ids, np.int32))
