"""Finds the messages that a chat template loses.

Some templates read a message's content only as a string, and some only as a list of parts. Given
the other form, or a role that they do not know, they leave the message out and give no sign of it.
A *probe* is the same chat with a marker in place of each text. It is rendered to see which markers
come through. All chats of one shape have the same probe, so the answer can be kept.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from scorer.errors import InputError

Message = Mapping[str, Any]

_MARKER = "9071{:06}3317"  # digits survive `trim`, `upper` and `tojson`
# A template that expects a string may print the list of parts itself.
_RENDERED = re.compile(r"""(?<!text['"]: ['"])9071\d{6}3317""")


class MarkedChat(NamedTuple):
    messages: list[dict[str, Any]]
    tools: Any
    markers: dict[str, str]  # what each one stands for

    @classmethod
    def of(
        cls, messages: Sequence[Message], tools: Any = None, calls: bool = False
    ) -> "MarkedChat":
        """With `calls`, the names of the tools and of their calls are marked too."""
        markers: dict[str, str] = {}

        def marker(what: str) -> str:
            markers[made := _MARKER.format(len(markers))] = what
            return made

        def renamed(items: Any, what: str) -> Any:
            if not (calls and isinstance(items, list)):
                return items
            return [with_name(item, lambda name: name + marker(what)) for item in items]

        def marked(index: int, message: Message) -> dict[str, Any]:
            what = f"message {index}, whose role is {str(message.get('role'))[:40]!a}"
            content = message.get("content")
            if message.get(
                "tool_calls"
            ):  # some templates take the text beside a call for reasoning
                made = renamed(message["tool_calls"], f"the tool calls of message {index}")
                return {**message, "tool_calls": made}
            if isinstance(content, list):
                content = [{"type": "text", "text": marker(what)} for _ in content]
            elif isinstance(content, str) and content.strip():
                content = marker(what)
            return {**message, "content": content} if content else dict(message)

        return cls([*map(marked, range(len(messages)), messages)], renamed(tools, "tools"), markers)

    def lost(self, rendered: str) -> list[str]:
        found = set(_RENDERED.findall(rendered))
        return [what for marker, what in self.markers.items() if marker not in found]


def refusal(lost: Sequence[str]) -> InputError:
    return InputError(
        f"the chat template leaves out {lost[0]}, so the model would not see that. Move its text "
        "into another message, leave it out, or use another template",
        "messages",
    )


def with_name(item: Any, rename: Callable[[str], str]) -> Any:
    """A tool, or a call of one, with its name changed."""
    if isinstance(item, dict) and isinstance(item.get("function"), dict):
        return item | {"function": with_name(item["function"], rename)}
    has_name = isinstance(item, dict) and isinstance(item.get("name"), str)
    return item | {"name": rename(item["name"])} if has_name else item


def as_strings(messages: Sequence[Message]) -> list[dict[str, Any]]:
    """llama-server joins the parts of a message in the same way."""
    return [
        {**message, "content": "\n".join(part["text"] for part in message["content"])}
        if isinstance(message.get("content"), list)
        else dict(message)
        for message in messages
    ]


def as_given(messages: Sequence[Message]) -> list[dict[str, Any]]:
    return [
        {**message, "content": [{"type": "text"} | part for part in message["content"]]}
        if isinstance(message.get("content"), list)
        else dict(message)
        for message in messages
    ]


def as_parts(messages: Sequence[Message]) -> list[dict[str, Any]]:
    return [
        message | {"content": [{"type": "text", "text": message["content"]}]}
        if "content" in message
        else message
        for message in as_strings(messages)
    ]
