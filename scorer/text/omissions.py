"""Finds the parts of an answer that the chat template leaves out.

Templates drop what they do not know, such as reasoning or tool calls, and give no sign of it. So
each part gets a marker, and the chat is rendered again to see which markers come through.
"""

import re
from collections.abc import Callable, Sequence
from typing import Any

from scorer.errors import InputError
from scorer.text.probes import with_name
from scorer.text.templates import Message

Render = Callable[..., str]

WHOLE_ANSWER = "have answers that the template does not render at all, so those are not scored"
UNCHECKED = "could not be checked for parts that the template drops"
EMPTY = "have empty answers, of which only the end is scored"

_REASONING = ("reasoning_content", "thinking", "reasoning")
_KNOWN = {"role", "content", "tool_calls", *_REASONING}
_ABOUT_A_MESSAGE = {"name", "id", "tool_call_id", "refusal", "weight"}
# Templates split an answer at these tags, and may keep only one side.
_START_OF_PART = re.compile(r"(?:\A|(?<=<think>)|(?<=</think>))\s*+(?!</?think>)(?=\S)")


def is_empty(answer: Message) -> bool:
    return not any(str(answer.get(name) or "").strip() for name in _KNOWN - {"role"})


def dropped(render: Render, chat: Sequence[Message], seen: int, tools: Any) -> list[str]:
    """Looks at the answer that ends the chat, and at the tools if no answer was `seen` before."""
    markers: dict[str, str] = {}

    def marked(what: str) -> str:
        marker = f"qzx{len(markers)}xzq"
        markers[marker] = what
        return marker

    def renamed(item: Any, what: str) -> Any:
        return with_name(item, lambda name: name + marked(what))

    changes = {}
    if not seen and isinstance(tools, list):
        changes["tools"] = [renamed(tool, "tool definitions") for tool in tools]
    unscored, answer = set(markers), dict(chat[-1])

    def mark_part(found: re.Match[str]) -> str:
        is_thought = "</think>" in found.string[found.end() :]
        return found[0] + marked("reasoning" if is_thought else "text in an answer")

    answer["content"] = _START_OF_PART.sub(mark_part, answer["content"])
    if names := [name for name in _REASONING if str(answer.get(name, "")).strip()]:
        marker = marked("reasoning")
        answer |= {name: marker + str(answer[name]) for name in names}
    if calls := answer.get("tool_calls"):
        answer["tool_calls"] = [renamed(call, "tool calls") for call in calls]
    for name in sorted(answer.keys() - _KNOWN - _ABOUT_A_MESSAGE):
        if isinstance(answer[name], str) and answer[name].strip():
            answer[name] += marked(f"a field {name[:40]!a} in an answer")
    try:
        text = render([*chat[:-1], answer], **changes)
    except InputError:  # it demands exact values, such as the names of its built-in tools
        return [UNCHECKED]
    missing = [marker for marker in markers if marker not in text]
    sentences = [
        f"have {markers[marker]} that the template drops, so "
        + ("the model does not see that" if marker in unscored else "that is not scored")
        for marker in missing
    ]
    said = {m for m, what in markers.items() if m not in unscored and "a field" not in what}
    return sentences + [WHOLE_ANSWER] * (bool(said) and said <= set(missing))
