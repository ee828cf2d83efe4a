"""Checks the library's arguments, and converts them to the core's types."""

import os
from collections.abc import Iterable, Mapping, Sequence, Set
from numbers import Integral
from typing import Any

from pydantic import ValidationError

from scorer import identity
from scorer.errors import InputError, LoadError, about_item, did_you_mean
from scorer.identity import Adapter
from scorer.options import ScorerSettings
from scorer.text import templates
from scorer.text.prompts import Source, check_ids
from scorer.text.templates import Chat, Message
from scorer.text.vocabulary import Vocabulary

Path = str | os.PathLike[str]
Text = str | Sequence[int]
Context = Text | Sequence[Message]
Lora = Path | Mapping[Path, float]


def model_path(model: Path) -> str:
    path = identity.absolute(model)
    if os.path.isdir(path):
        raise LoadError(f"{path} is a folder; name a GGUF file")
    return path


def adapters(lora: Lora | None) -> tuple[Adapter, ...]:
    scales = lora if isinstance(lora, Mapping) else {} if lora is None else {lora: 1.0}
    return tuple(Adapter.of(os.fspath(path), scale) for path, scale in scales.items() if scale)


def settings(given: Mapping[str, Any]) -> ScorerSettings:
    try:
        return ScorerSettings.model_validate(given)
    except ValidationError as error:
        problem = error.errors()[0]
    name = str(problem["loc"][0])
    if problem["type"] != "extra_forbidden":
        raise InputError(f"{name}: {problem['msg'].removeprefix('Value error, ')}", name)
    hint = did_you_mean(name, ScorerSettings.model_fields)
    raise InputError(f"unknown setting {name}{hint}", name)


def whole_number(value: Any, name: str, lowest: int, highest: int) -> int:
    if _is_whole(type(value)) and lowest <= int(value) <= highest:
        return int(value)
    raise InputError(f"{name} must be a whole number from {lowest} to {highest}", name)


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


def context(vocabulary: Vocabulary, value: Any, variables: Mapping[str, Any]) -> Source | Chat:
    if isinstance(value, list | tuple) and value and isinstance(value[0], Mapping):
        return Chat(templates.copy_as_json(value), variables=variables)
    return source(vocabulary, value, "context")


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
    vocabulary: Vocabulary, given: Iterable[Any], variables: Mapping[str, Any]
) -> list[tuple[Source | Chat, Source]]:
    """Copies each pair as it is yielded, since a generator may change a list and yield it again."""
    read = []
    copies: dict[int, Source | Chat] = {}
    for index, pair in enumerate(given):
        with about_item(index):
            if not isinstance(pair, list | tuple) or len(pair) != 2:
                raise InputError("expected a pair: (context, continuation)")
            # Pairs that share a context share one copy, for as long as it stays the same.
            copy = context(vocabulary, pair[0], variables)
            if copies.get(id(pair[0])) != copy:
                copies[id(pair[0])] = copy
            read.append((copies[id(pair[0])], source(vocabulary, pair[1], "continuation")))
    return read
