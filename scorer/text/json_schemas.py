"""Reads from a JSON schema which values each place of a document may have."""

import json
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any
from urllib.parse import unquote

from scorer.errors import InputError

Node = dict[str, Any]

_MOST_PARTS = 5000
_DEEPEST = 32
_FINITE: dict[str, list[Any]] = {"boolean": [True, False], "null": [None]}


class Schema:
    """A place has a list of *alternatives*: nodes without `$ref`, `anyOf`, `oneOf` or `allOf`."""

    def __init__(self, root: Node) -> None:
        self.root = root
        self._expanded: dict[int, tuple[Node, list[Node]]] = {}

    def check(self, most_options: int) -> None:
        """Refuses a schema that is too large, in a time that its size does not change."""
        waiting, seen, parts = deque([(self.root, 0)]), {id(self.root)}, 0
        while waiting:
            node, depth = waiting.popleft()
            if depth > _DEEPEST:
                raise InputError(f"the JSON schema is nested deeper than {_DEEPEST} levels")
            for name in ("enum", "anyOf", "oneOf"):
                if len(_list(node, name)) > most_options:
                    raise InputError(
                        f"the JSON schema has an {name} of {len(node[name])} options, but "
                        f"limits.logprobs is {most_options}"
                    )
            for child in chain(self._children(node), (None for _ in _list(node, "enum"))):
                if (parts := parts + 1) > _MOST_PARTS:
                    raise InputError(
                        f"the JSON schema has more than {_MOST_PARTS} parts and options"
                    )
                if isinstance(child, dict) and id(child) not in seen:
                    seen.add(id(child))
                    waiting.append((child, depth + 1))

    def _children(self, node: Node) -> Iterator[Any]:
        yield from _properties(node).values()
        for name in ("anyOf", "oneOf", "allOf", "prefixItems", "items"):
            yield from _list(node, name)
        yield from filter(None, [node.get("items"), node.get("additionalProperties")])
        if "$ref" in node:
            yield self._target(node["$ref"])

    def _target(self, reference: object) -> Any:
        if not isinstance(reference, str) or not reference.startswith("#"):
            raise InputError("a $ref must point into the JSON schema itself")
        found: Any = self.root
        try:
            for part in unquote(reference[:1000]).split("/")[1:]:
                name = part.replace("~1", "/").replace("~0", "~")
                found = found[int(name) if isinstance(found, list) else name]
        except (LookupError, TypeError, ValueError):
            raise InputError(f"the JSON schema has nothing at {reference[:100]!a}") from None
        return found

    def alternatives(self, node: Any) -> list[Node]:
        if not isinstance(node, dict):
            return [] if node is False else [{}]
        if id(node) not in self._expanded:
            self._expanded[id(node)] = node, []  # what a cycle finds
            self._expanded[id(node)] = node, _distinct(self._expand(node))
        return self._expanded[id(node)][1]

    def _expand(self, node: Node) -> Iterator[Node]:
        if "$ref" in node:
            yield from self.alternatives(self._target(node["$ref"]))
        elif members := _list(node, "anyOf") or _list(node, "oneOf"):
            yield from (one for member in members for one in self.alternatives(member))
        elif len(parts := _list(node, "allOf")) == 1:
            yield from self.alternatives(parts[0])
        elif parts:  # as in llama.cpp, which joins the parts' properties
            found = (_properties(one) for part in parts for one in self.alternatives(part))
            yield {"properties": {name: own for some in found for name, own in some.items()}}
        else:
            yield node

    def member(self, node: Node, key: str | int) -> list[Node]:
        """The alternatives of an object's property or an array's item."""
        if not _has_type(node, "object" if isinstance(key, str) else "array"):
            return []
        if isinstance(key, str):  # llama.cpp allows no other properties than those that are listed
            others = node.get("additionalProperties", "properties" not in node)
            return self.alternatives(_properties(node).get(key, others))
        listed = _list(node, "prefixItems") or _list(node, "items")
        return self.alternatives(listed[key] if key < len(listed) else node.get("items"))

    def members(self, nodes: Sequence[Node], key: str | int) -> list[Node]:
        return _distinct(one for node in nodes for one in self.member(node, key))


def spelled(value: object) -> str:
    """As llama.cpp's grammar spells a constant. It also tells 1 from true."""
    return json.dumps(value, ensure_ascii=False)


def options(nodes: Sequence[Node]) -> list[Any] | None:
    """Every value that a place may have, if those are a few scalars."""
    lists = list(map(_values, nodes))
    values = {spelled(value): value for found in lists for value in found or ()}
    is_open = None in lists or any(isinstance(one, list | dict) for one in values.values())
    return None if is_open else list(values.values())


def admits(nodes: Sequence[Node], value: object) -> bool:
    """Whether a scalar fits one of these alternatives, as far as their constants and types say."""
    kinds = {str: ["string"], int: ["integer", "number"], float: ["number"], bool: ["boolean"]}

    def fits(node: Node) -> bool:
        if (values := _values(node)) is not None:
            return spelled(value) in map(spelled, values)
        return any(_has_type(node, kind) for kind in kinds.get(type(value), ["null"]))

    return any(map(fits, nodes))


def _values(node: Node) -> list[Any] | None:
    if "const" in node:
        return [node["const"]]
    if "enum" in node:
        return _list(node, "enum")
    if (types := _types(node)) and types <= _FINITE.keys():
        return [value for kind in sorted(types) for value in _FINITE[kind]]
    return None


def _types(node: Node) -> set[str]:
    return {kind for kind in _list(node, "type") or [node.get("type")] if isinstance(kind, str)}


def _has_type(node: Node, kind: str) -> bool:
    return kind in (_types(node) or {kind})


def _list(node: Node, name: str) -> list[Any]:
    return value if isinstance(value := node.get(name), list) else []


def _properties(node: Node) -> Node:
    return value if isinstance(value := node.get("properties"), dict) else {}


def _distinct(nodes: Iterator[Node]) -> list[Node]:
    return list({id(node): node for node in nodes}.values())
