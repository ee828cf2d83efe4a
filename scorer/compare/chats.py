"""Reads chats in OpenAI's or ShareGPT's form, from JSON or JSON Lines."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from scorer.compare import files
from scorer.errors import InputError

_LISTS = ("messages", "conversations", "conversation")
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function", "ipython"), "tool"),
    "human": "user",
}
_NOT_SPACE = re.compile(r"\S")


class Transcript(NamedTuple):
    place: str  # such as "chats.jsonl, line 3", for error messages
    messages: list[dict[str, Any]]
    tools: object


def read(path: Path) -> Iterator[Transcript]:
    for line, value in _values(path):
        is_many = isinstance(value, list) and value and not _is_message(value[0])
        for number, record in enumerate(value if is_many else [value], 1):
            place = f"{path}, line {line}" + (f", chat {number}" if is_many else "")
            with files.errors_at(place):
                yield _transcript(place, record)


def _values(path: Path) -> Iterator[tuple[int, Any]]:
    """Yields each top-level JSON value, with the line on which it starts."""
    text, decoder = files.read(path), json.JSONDecoder()
    line, start, end = 1, 0, 0
    while found := _NOT_SPACE.search(text, end):
        line += text.count("\n", start, found.start())
        start = found.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            # The parser notices a cut-off record only on a later line, so both lines are named.
            noticed = f" on line {error.lineno}" if error.lineno != line else ""
            reason = f"{error.msg.removesuffix(' at')}{noticed}, at column {error.colno}"
            raise InputError(f"{path}, line {line}: this is not JSON ({reason})") from None
        except RecursionError:
            raise InputError(f"{path}, line {line}: this JSON is nested too deeply") from None
        yield line, value


def _is_message(value: object) -> bool:
    return isinstance(value, dict) and ("role" in value or "from" in value)


def _transcript(place: str, record: object) -> Transcript:
    fields = record if isinstance(record, dict) else {"messages": record}
    listed = next((fields[key] for key in _LISTS if fields.get(key) is not None), None)
    if not isinstance(listed, list):
        raise InputError('expected a chat: an object with a list "messages" or "conversations"')
    try:
        json.dumps(record, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise InputError("the chat holds half of a surrogate pair") from None
    messages = [_message(message) for message in listed]
    if fields.get("system") and not any(message["role"] == "system" for message in messages):
        messages.insert(0, {"role": "system", "content": _text(fields["system"])})
    return Transcript(place, messages, _decoded(fields.get("tools")) or None)


def _message(given: Any) -> dict[str, Any]:
    if not _is_message(given):
        raise InputError('each message needs a "role" and "content", or a "from" and "value"')
    message = {key: value for key, value in given.items() if value is not None}
    speaker = str(message.pop("from", message.get("role"))).strip().lower()
    if speaker not in _ROLES:
        raise InputError(f"unknown role {speaker!r}; expected system, user, assistant or tool")
    if not {"content", "value", "tool_calls", "refusal"} & given.keys():
        raise InputError(f'a message from {speaker!r} has no "content" or "value"')
    content = _text(message.pop("value", message.get("content", message.get("refusal", ""))))
    message |= {"role": _ROLES[speaker], "content": content}
    calls = message.pop("tool_calls", None)
    if speaker == "function_call":
        message["content"], calls = "", _decoded(content)
    if calls:
        message["tool_calls"] = [_call(c) for c in (calls if isinstance(calls, list) else [calls])]
    return message


def _text(content: object) -> str:
    if isinstance(content, str):
        return content
    parts = content if isinstance(content, list) else [None]
    if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in parts):
        raise InputError("a message's content must be text; media cannot be scored")
    return "".join(part["text"] for part in parts if part)


def _call(call: Any) -> dict[str, Any]:
    """OpenAI stores a call's arguments as a JSON string, but templates expect an object."""
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or "name" not in function:
        raise InputError("a tool call must be an object with a function's name")
    function = function | {"arguments": _decoded(function.get("arguments") or {})}
    return (call if "function" in call else {}) | {"type": "function", "function": function}


def _decoded(value: object) -> object:
    if isinstance(value, str):
        with suppress(ValueError):
            return json.loads(value)
    return value
