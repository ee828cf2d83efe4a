"""Checks the library's arguments, and converts them to the core's types."""

from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from numbers import Integral
from typing import Any

from scorer.errors import InputError, ScorerError
from scorer.text import templates, windows
from scorer.text.prompts import Framing, Source, check_ids
from scorer.text.replies import ChatReply
from scorer.text.templates import Chat, Message
from scorer.text.vocabulary import Vocabulary

Text = str | Sequence[int]
Context = Text | Sequence[Message]
Continuation = Text | Message | Sequence[Message]
Mark = Callable[[Sequence[Any]], Sequence[Any]]  # puts markers in place of a chat's images
Given = tuple[Source | Chat, Source] | ChatReply  # a pair that has been checked


def whole_number(value: Any, name: str, lowest: int, highest: int) -> int:
    if _is_whole(type(value)) and lowest <= int(value) <= highest:
        return int(value)
    raise InputError(f"{name} must be a whole number from {lowest} to {highest}", name)


def truncation(truncate: bool | int) -> int | None:
    if isinstance(truncate, bool):
        return -1 if truncate else None
    return whole_number(truncate, "truncate", 1, 2**31)


def window_size(framing: Framing, window: int | None, stride: int | None) -> windows.Size:
    longest = windows.longest_window(framing)
    window = whole_number(longest if window is None else window, "window", 1, longest)
    stride = whole_number(window if stride is None else stride, "stride", 1, window)
    return windows.Size(window, stride)


def string(vocabulary: Vocabulary, value: Any) -> str:
    if not isinstance(text := source(vocabulary, value, "text"), str):
        raise InputError("the text must be a string", "text")
    return text


def source(vocabulary: Vocabulary, value: Any, field: str) -> Source:
    if isinstance(value, str):
        try:
            value.encode()
        except UnicodeEncodeError as error:
            reason = f"the {field} holds half of a surrogate pair, at character {error.start}"
            raise InputError(reason, field) from None
        return str(value)
    ids = value.tolist() if hasattr(value, "tolist") else value  # an array or a tensor
    if not isinstance(ids, list | tuple) or not all(map(_is_whole, set(map(type, ids)))):
        found = type(value).__name__
        raise InputError(f"the {field} must be text or token ids, and this {found} is not", field)
    ids = list(map(int, ids))
    check_ids(vocabulary, ids, field)
    return ids


def _is_whole(kind: type) -> bool:
    return kind is not bool and issubclass(kind, Integral)


def context(
    vocabulary: Vocabulary, value: Any, variables: Mapping[str, Any], mark: Mark = list
) -> Source | Chat:
    if _is_chat(value):
        return Chat(templates.copy_as_json(mark(value)), variables=variables)
    return source(vocabulary, value, "context")


def _is_chat(value: Any) -> bool:
    return isinstance(value, list | tuple) and bool(value) and isinstance(value[0], Mapping)


def labels(vocabulary: Vocabulary, given: Any) -> list[Source]:
    """A label is text, one id, or a list of ids."""
    if isinstance(given, str | bytes | Set | Mapping) or not isinstance(given, Iterable):
        raise InputError("labels must be a list, such as ['yes', 'no']", "labels")
    read = []
    for index, label in enumerate(given.tolist() if hasattr(given, "tolist") else given):
        try:
            read.append(source(vocabulary, [label] if _is_whole(type(label)) else label, "label"))
        except InputError as error:
            raise InputError(f"label {index}: {error.reason}", "labels") from None
    if not read:
        raise InputError("labels must hold at least one label", "labels")
    return read


def pairs(
    vocabulary: Vocabulary,
    given: Iterable[Any],
    variables: Mapping[str, Any],
    on_error: Callable[[int, InputError], ScorerError],
    mark: Mark = list,
) -> list[Given | ScorerError]:
    """Copies each pair as it is yielded, since a generator may change a list and yield it again."""
    copies: dict[int, Source | Chat] = {}

    def checked(pair: Any) -> Given:
        if not isinstance(pair, list | tuple) or len(pair) != 2:
            raise InputError("expected a pair: (context, continuation)")
        # Pairs that share a context share one copy, for as long as it stays the same.
        copy = context(vocabulary, pair[0], variables, mark)
        if copies.get(id(pair[0])) != copy:
            copies[id(pair[0])] = copy
        if isinstance(pair[1], Mapping) or _is_chat(pair[1]):
            return _reply(copies[id(pair[0])], pair[1], variables)
        return copies[id(pair[0])], source(vocabulary, pair[1], "continuation")

    read: list[Given | ScorerError] = []
    for index, pair in enumerate(given):
        try:
            read.append(checked(pair))
        except InputError as error:
            read.append(on_error(index, error))
    return read


def _reply(before: Source | Chat, reply: Any, variables: Mapping[str, Any]) -> ChatReply:
    """Data sets of preferences keep a reply in a list of its own."""
    message, *more = [reply] if isinstance(reply, Mapping) else reply
    if more:
        raise InputError("a reply is one message; put earlier ones in the context", "continuation")
    if before != [] and not isinstance(before, Chat):
        raise InputError("the context of a reply must be a list of messages", "context")
    earlier = before.messages if isinstance(before, Chat) else []
    return ChatReply([*earlier, templates.copy_as_json(message)], variables)
