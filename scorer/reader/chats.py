"""Reads chats in the row shapes of the common training tools, as lists of OpenAI's messages."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from scorer.errors import InputError
from scorer.reader import containers, messages
from scorer.reader.fields import Fields
from scorer.reader.remarks import Remarks

_LISTS = ("messages", "conversations", "conversation")
_QUESTIONS = ("prompt", "instruction", "question", "query", "input")
_DETAILS = ("input", "context")  # Alpaca's and Dolly's, which follow an instruction
_ANSWERS = ("completion", "chosen", "output", "response", "answer")


class Transcript(NamedTuple):
    place: str  # such as "line 3"
    messages: list[dict[str, Any]]
    tools: object


def read(remarks: Remarks) -> Iterator[Transcript]:
    with containers.opened(remarks.file) as container:
        for place, row in remarks.readable(container.rows()):
            with remarks.checking(place):
                yield _transcript(place, row, remarks)


def is_chat(fields: Fields) -> bool:
    has_pair = all(any(name in fields for name in names) for names in (_QUESTIONS, _ANSWERS))
    return has_pair or any(name in fields for name in (*_LISTS, "chosen"))


def _transcript(place: str, row: object, remarks: Remarks) -> Transcript:
    fields, reader = Fields(row if isinstance(row, dict) else {"messages": row}), messages.Reader()
    if not is_chat(fields):
        cure = "; name the file with --text" if "text" in fields else ""
        raise InputError(
            'expected a chat: "messages", "conversations", "prompt" and "completion", or '
            f'"instruction" and "output"; {fields.listed()}{cure}'
        )
    turns = list(map(reader.message, _turns(fields)))
    if not any(turn["role"] == "system" for turn in turns):
        system = fields.take("system", "system_prompt")
        turns[:0] = [reader.message({"role": "system", "content": system})] if system else []
    tools = reader.tools(fields.take("tools", "functions"))
    try:
        json.dumps([turns, tools], ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise InputError("the chat holds half of a surrogate pair") from None
    except TypeError as error:
        raise InputError(f"a chat may hold only JSON values ({error})") from None
    if reader.dropped_nulls:
        remarks.count("have null tool arguments, which are taken as padding and left out", place)
    remarks.note_unread(fields.unread())
    return Transcript(place, turns, tools)


def _turns(fields: Fields) -> list[Any]:
    if (listed := fields.take(*_LISTS)) is not None:
        if not isinstance(listed := messages.decoded(listed), list):
            raise InputError("expected a chat, with its messages in a list")
        # A set of preferences keeps the last answer apart, beside the one that was rejected.
        is_open = bool(listed) and not messages.is_answer(listed[-1])
        return joined(listed, as_turns(fields.take("chosen") if is_open else None, "assistant"))
    question = fields.take(*_QUESTIONS)
    if "instruction" in fields and "prompt" not in fields and (detail := fields.take(*_DETAILS)):
        question = "\n\n".join(filter(None, map(messages.text, (question, detail))))
    asked = _history(fields.take("history")) + as_turns(question, "user")
    answered = as_turns(fields.take(*_ANSWERS), "assistant")
    if len(answered) == 1 and not asked:
        raise InputError(
            'this row has "chosen" and no prompt, so its turns cannot be told apart; score it with '
            "--text and --text-field chosen"
        )
    return joined(asked, answered)


def joined(asked: list[Any], answered: list[Any]) -> list[Any]:
    """Some sets hold the whole chat in the answer, so the prompt is there a second time."""
    if len(answered) > 1:
        prompt, whole = (list(map(messages.Reader().message, some)) for some in (asked, answered))
        if all(turn in whole for turn in prompt):
            return answered
    return asked + answered


def as_turns(value: Any, role: str) -> list[Any]:
    """A cell of a CSV file holds its list of messages as JSON."""
    listed = messages.decoded(value)
    if isinstance(listed, list) and listed and containers.is_message(listed[0]):
        return listed
    if value is None or containers.is_message(value):
        return [value] if value else []
    return [{"role": role, "content": value}]


def _history(pairs: object) -> list[Any]:
    """LLaMA-Factory's earlier turns, as pairs of a question and its answer."""
    pairs = messages.decoded(pairs) or []
    if not isinstance(pairs, list) or not all(isinstance(p, list) and len(p) == 2 for p in pairs):
        raise InputError('"history" must be a list of pairs: a question and its answer')
    return [
        {"role": role, "content": text}
        for pair in pairs
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]
