"""Renders a chat with the model's template, and finds the tokens that the assistant wrote.

Each assistant turn is rendered as the chat's last, which is what the model saw when it wrote it.
One rendering of the whole chat would not do: thinking templates drop earlier turns' reasoning.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from typing import Any

from scorer import InputError, Scorer
from scorer.text.pairs import common_length
from scorer.text.prompts import Prompt
from scorer.text.templates import Message

_PLACEHOLDER = "\U0010fffd"  # a private-use character, which no message starts or ends with


def sequences(
    scorer: Scorer, messages: Sequence[Message], variables: Mapping[str, Any]
) -> list[tuple[list[int], list[bool]]]:
    """Each sequence's ids, with a mask of the assistant's. Turns share one where they can."""
    found: list[tuple[list[int], list[bool]]] = []
    for index, message in enumerate(messages):
        if message["role"] != "assistant":
            continue
        tokens, first = _turn(scorer, messages[:index], message, variables)
        if first < len(tokens):
            scored = [False] * first + [True] * (len(tokens) - first)
            if found and tokens[: len(found[-1][0])] == found[-1][0]:  # it extends the last turn
                _, earlier = found.pop()
                scored[: len(earlier)] = earlier
            found.append((tokens, scored))
    return found


def _turn(
    scorer: Scorer, before: Sequence[Message], message: Message, variables: Mapping[str, Any]
) -> tuple[list[int], int]:
    """The chat's tokens up to the end of this turn, and the index of the turn's first token."""

    def render(*last: Message) -> str:
        chat: dict[str, Any] = dict(variables, messages=[*before, *last])
        chat.update(add_generation_prompt=not last, continue_final_message=False)
        chat.pop("self", None)  # Jinja reserves this name, and a method cannot take it
        return scorer.apply_chat_template(**chat)

    text, bos = render(message), scorer.framing.bos
    ids = scorer.tokenize(text)
    lead = [] if bos is None or ids[:1] == [bos] else [bos]
    tokens, offsets = lead + ids, [*Prompt(ids, text=text).offsets(scorer.vocabulary), len(text)]

    def token_at(offset: int) -> int:
        """The first token that holds a byte of the character at this offset."""
        return len(lead) + bisect_left(offsets, offsets[bisect_right(offsets, offset) - 1])

    # The generation prompt is not scored. Nor is text that stays when a placeholder replaces the
    # message, such as the turn's header or an empty thinking block: the template wrote it.
    blank = render({"role": "assistant", "content": _PLACEHOLDER})
    if _PLACEHOLDER not in blank:
        raise InputError("the chat template leaves out the assistant's message")
    start = max(common_length(text, other) for other in (blank, render() if before else ""))
    end = token_at(len(text) - common_length(text[start:][::-1], blank[::-1]))
    end_tokens = scorer.vocabulary.end_tokens  # the model generates the first of these itself
    stop = next((n + 1 for n in range(end, len(tokens)) if tokens[n] in end_tokens), end)
    return tokens[:stop], token_at(start)
