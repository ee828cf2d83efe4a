"""A reply as the continuation: the assistant's tokens with its end-of-turn token.

The header that opens the turn is context, as it is for a DPO trainer. `turns.py` has the rule.
"""

import json
from array import array
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from scorer.errors import InputError
from scorer.text import omissions, templates, turns
from scorer.text.templates import Message
from scorer.text.vocabulary import Tokenizer

_HARMLESS = (omissions.EMPTY, omissions.UNCHECKED)


class ChatReply(NamedTuple):
    messages: Sequence[Message]  # the last one is the reply
    variables: Mapping[str, Any]


class Tokenized(NamedTuple):
    # With no BOS added. Each turn of a long chat repeats it, and a list is nine times as large.
    context: Sequence[int]
    tokens: list[int]
    omissions: list[str]  # each ends a sentence that starts like "2 of 9 replies"


def tokenize(tokenizer: Tokenizer, template: str | None, reply: ChatReply) -> Tokenized:
    chat = list(map(_completed, templates.copy_as_json(reply.messages)))
    if chat[-1]["role"] != "assistant":
        raise InputError('a reply must be a message with the role "assistant"', "messages")
    render = turns.renderer(tokenizer, templates.require(template), reply.variables)
    tokens, scored, *_ = turns.last(tokenizer, None, chat, render)
    plain = [message | {"content": _text(message["content"])} for message in chat]
    # Templates drop earlier reasoning by design, so only messages since the last answer count.
    answers = [n + 1 for n, message in enumerate(chat[:-1]) if message["role"] == "assistant"]
    dropped = omissions.dropped(
        render, plain, max(answers, default=0), reply.variables.get("tools")
    )
    if omissions.WHOLE_ANSWER in dropped or not scored.any():
        # Its end token alone would get a high score, and win any ranking.
        reason = "the chat template renders nothing of this reply, so it cannot be scored"
        raise InputError(reason, "messages")
    if omissions.is_empty(plain[-1]):
        dropped.append(omissions.EMPTY)
    context = array("i", tokens[~scored].tolist())
    return Tokenized(context, tokens[scored].tolist(), [*dict.fromkeys(dropped)])


def tokenize_whole(tokenizer: Tokenizer, template: str | None, reply: ChatReply) -> Tokenized:
    """For callers whose result has no place to say what was left out."""
    found = tokenize(tokenizer, template, reply)
    if lost := [what for what in found.omissions if what not in _HARMLESS]:
        cure = "Leave that out, or use a template that renders it"
        raise InputError(f"this chat has {lost[0].removeprefix('have ')}. {cure}", "messages")
    return found


def _completed(given: object) -> dict[str, Any]:
    """OpenAI's messages may lack content, and hold a call's arguments as a JSON string."""
    message = {"content": ""} | templates.normalised(given)
    calls = message.get("tool_calls")
    if calls and not isinstance(calls, list):
        raise InputError("a message's tool_calls must be a list", "messages")
    for call in calls or ():
        with suppress(TypeError, KeyError, ValueError, RecursionError):
            if isinstance(arguments := json.loads(call["function"]["arguments"]), dict):
                call["function"]["arguments"] = arguments
    return message


def _text(content: str | list[dict[str, str]]) -> str:
    return content if isinstance(content, str) else "".join(part["text"] for part in content)
