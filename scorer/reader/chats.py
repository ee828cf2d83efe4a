"""Puts a row's prompt, answers, history and tools together as lists of OpenAI's messages."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from scorer.errors import InputError
from scorer.reader import messages
from scorer.reader.fields import Fields
from scorer.reader.rows import is_message
from scorer.text import templates
from scorer.text.pairs import common_length

Turns = list[dict[str, Any]]


class Conversation(NamedTuple):
    messages: Turns
    scored: list[int]  # the indices of the assistant's turns that are scored
    variables: dict[str, Any]  # for the template, such as `tools`
    notes: list[str]  # each ends a sentence that starts like "2 of 9 rows"


def whole(fields: Fields, column: str, value: Any) -> Conversation:
    """A chat of which every answer is scored."""
    reader = messages.Reader()
    if column.lower() == "chosen" and not is_listed(messages.structure(value, True)):
        raise _no_prompt()
    if not isinstance(listed := messages.structure(value), list):
        raise InputError(f'"{column}" must be a list of messages')
    if listed and not messages.is_answer(listed[-1]):  # its answer may stand in a column
        listed = listed + _turns(fields.take("chosen"), "assistant")[-1:]
    history = list(map(reader.message, _history(fields)))
    chat = _after(history, list(map(reader.message, listed)))
    (found,) = _finished(fields, reader, [chat], 0)
    return found


def answering(fields: Fields, prompt: Any, answers: list[Any]) -> Iterator[Conversation]:
    """A chat for each answer, of which only the turns after the prompt are scored."""
    reader = messages.Reader()
    history = list(map(reader.message, _history(fields)))
    asked = _after(history, list(map(reader.message, _turns(prompt, "user"))))
    answered = [list(map(reader.message, _turns(answer, "assistant"))) for answer in answers]
    if len(asked) == len(history) and any(messages.is_answer(turns[0]) for turns in answered):
        raise _no_prompt()
    wholes = [_with_prompt(asked, turns) for turns in answered]
    first = len(asked)
    if len(asked) == len(history) or any(chat[:first] != asked for chat in wholes):
        # The answers hold whole chats, so the prompt is what they have in common.
        first = min(common_length(wholes[0], wholes[-1]), *(len(chat) - 1 for chat in wholes))
    return _finished(fields, reader, wholes, first)


def _no_prompt() -> InputError:
    return InputError(
        "there is no prompt; if a column holds it, name that with --prompt-field, and if the "
        "answers do, score them as plain text with --no-template"
    )


def is_listed(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and is_message(messages.decoded(value[0]))


def _turns(value: Any, role: str) -> list[Any]:
    if value in (None, "", []):
        return []
    found = messages.structure(value, is_text_allowed=True)
    if is_listed(found):
        return list(found)
    is_one = is_message(found) and {"content", "value", "tool_calls"} & {*found}
    return [found] if is_one else [{"role": role, "content": value}]


def _history(fields: Fields) -> list[Any]:
    """Earlier turns: messages, or LLaMA-Factory's pairs of a question and its answer."""
    pairs = messages.structure(fields.take("history")) or []
    if is_listed(pairs):
        return list(pairs)
    is_sound = isinstance(pairs, list) and all(isinstance(p, list | tuple) for p in pairs)
    if not is_sound or any(len(pair) != 2 for pair in pairs):
        raise InputError('"history" must be a list of pairs: a question and its answer')
    return [
        {"role": role, "content": text}
        for pair in pairs
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def _after(history: Turns, chat: Turns) -> Turns:
    """A system message stays first."""
    system = chat[:1] if chat and chat[0]["role"] == "system" else []
    return system + history + chat[len(system) :]


def _with_prompt(asked: Turns, answer: Turns) -> Turns:
    """Some sets hold the whole chat in the answer, so the prompt is there a second time."""
    if not asked or len(answer) == 1:
        return asked + answer
    if all(turn in answer for turn in asked):
        return answer
    for start in range(1, len(asked)):  # it repeats the prompt without its system message
        if answer[: len(asked) - start] == asked[start:]:
            return asked[:start] + answer
    # A question cannot follow a question, so this one is the same in other words.
    repeats = asked[-1]["role"] == "user" and answer[0]["role"] in ("system", "user")
    return answer if repeats else asked + answer


def variables(fields: Fields, reader: messages.Reader) -> dict[str, Any]:
    """The row's own for the chat template."""
    given = messages.structure(fields.take("chat_template_kwargs")) or {}
    if not isinstance(given, dict):
        raise InputError('"chat_template_kwargs" must be an object')
    found = {name: value for name, value in given.items() if value is not None}
    tools = reader.tools(fields.take("tools", "functions"))
    return found | {"tools": tools} if tools else found


def _finished(
    fields: Fields, reader: messages.Reader, chats: list[Turns], first: int
) -> Iterator[Conversation]:
    lead: Turns = []
    if not any(turn["role"] == "system" for turn in chats[0]):
        system = fields.take("system", "system_prompt")
        lead = [reader.message({"role": "system", "content": system})] if system else []
    own = variables(fields, reader)
    notes = ["have null tool arguments, which are taken as padding and left out"]
    for chat in chats:
        turns, copied = templates.copy_as_json([lead + chat, own])
        counted = [messages.take_weight(turn) and messages.is_answer(turn) for turn in turns]
        scored = [n for n in range(len(lead) + first, len(turns)) if counted[n]]
        yield Conversation(turns, scored, copied, notes * reader.dropped_nulls)
