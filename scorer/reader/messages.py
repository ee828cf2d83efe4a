"""Puts a message, its tool calls and a chat's tools in the form that chat templates expect."""

import ast
import json
import re
from typing import Any

from scorer.errors import InputError, did_you_mean
from scorer.reader.rows import is_message

_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model"), "assistant"),
    **dict.fromkeys(("function_call", "tool_call"), "assistant"),
    **dict.fromkeys(("observation", "function", "ipython", "tool_response"), "tool"),
    "human": "user",
}
_BODIES = {"content", "value", "tool_calls", "function_call", "refusal"}
_TEXT_PARTS = (None, "text", "input_text", "output_text")
# OpenAI's, ms-swift's and Axolotl's ways to say that a turn is only context.
_WEIGHTS = ("weight", "loss", "train", "training")
_PRINTED_BY_PYTHON = re.compile(r"\s*\[?\s*\{\s*'(role|content|from|value)'\s*:")


class Reader:
    """Reads the parts of one chat."""

    def __init__(self) -> None:
        self.dropped_nulls = False

    def message(self, given: Any) -> dict[str, Any]:
        if not is_message(given := decoded(given)):
            raise InputError('each message needs a "role" and "content", or a "from" and "value"')
        message = {key: value for key, value in given.items() if value is not None}
        speaker = _speaker(message)
        if speaker not in _ROLES:
            hint = did_you_mean(speaker, _ROLES)
            raise InputError(
                f"unknown role {speaker!r}{hint}; expected system, user, assistant or tool"
            )
        if not _BODIES & given.keys():
            raise InputError(f'a message from {speaker!r} has no "content" or "value"')
        content = text(message.pop("value", message.get("content", message.get("refusal", ""))))
        message.pop("from", None)
        message |= {"role": _ROLES[speaker], "content": content}
        calls = decoded(message.pop("tool_calls", None) or message.pop("function_call", None))
        if speaker in ("function_call", "tool_call"):
            message["content"], calls = "", decoded(content)
        if calls:
            calls = calls if isinstance(calls, list) else [calls]
            message["tool_calls"] = [self._call(decoded(call)) for call in calls]
        return message

    def tools(self, given: object) -> object:
        if isinstance(given, list):
            return [decoded(t) if isinstance(t, str) else _without_nulls(t) for t in given] or None
        return structure(given) or None

    def _call(self, call: Any) -> dict[str, Any]:
        """OpenAI stores a call's arguments as a JSON string, but templates expect an object."""
        function = decoded(call.get("function") or call) if isinstance(call, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise InputError("a tool call must be an object with a function's name")
        # Arrow gives each object the keys of all others, as nulls. It cannot pad inside a string.
        arguments = function.get("arguments") or {}
        self.dropped_nulls |= _without_nulls(arguments) != arguments
        function = _without_nulls(function) | {"arguments": decoded(_without_nulls(arguments))}
        outer = _without_nulls(call) if call.get("function") else {}
        return {**outer, "type": "function", "function": function}


def is_answer(message: object) -> bool:
    message = decoded(message)
    return isinstance(message, dict) and _ROLES.get(_speaker(message)) == "assistant"


def take_weight(message: dict[str, Any]) -> bool:
    """Whether a turn is to be scored. The mark is no part of the chat, so it is taken off."""
    weights = [message.pop(name) for name in _WEIGHTS if name in message]
    if any(weight not in (0, 1) for weight in weights):
        raise InputError("a message's weight must be 0 or 1")
    return all(weights)


def _speaker(message: dict[str, Any]) -> str:
    return str(message.get("from") or message.get("role")).strip().lower()


def text(content: object) -> str:
    if isinstance(content, str):
        return content
    if isinstance(content, int) and not isinstance(content, bool):  # as answers to sums are saved
        return str(content)
    parts = content if isinstance(content, list) else [None]
    if not all(map(_is_text_part, parts)):
        raise InputError("a message's content must be text; media cannot be scored")
    return "".join(part["text"] for part in parts if part)


def _is_text_part(part: Any) -> bool:
    is_text = isinstance(part, dict) and isinstance(part.get("text"), str)
    return is_text and part.get("type") in _TEXT_PARTS


def structure(cell: object, is_text_allowed: bool = False) -> Any:
    """The list or object in a table's cell: JSON, or as Python prints it, which pandas saves."""
    if not isinstance(value := decoded(cell), str) or not value.strip():
        return value
    if is_text_allowed and not _PRINTED_BY_PYTHON.match(value):
        return value
    try:
        return ast.literal_eval(value.strip())
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        raise InputError(f"expected a list or an object as JSON, not {value[:40]!r}") from None


def decoded(value: object) -> Any:
    """The object or list that a string holds as JSON, even if it was encoded twice."""
    inner = value
    while isinstance(inner, str):
        try:
            inner = json.loads(inner)
        except (ValueError, RecursionError):
            return value
    return inner if inner is None or isinstance(inner, dict | list) else value


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(inner) for key, inner in value.items() if inner is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
