"""Finds the values of a JSON answer among a reply's tokens, and asks about their other options.

A value's tokens run from its first character, or for a string the one after its quote, to the
character that ends it: its closing quote, or whatever follows a number or a word. So "bill" is no
case of "billing". Options are labels that follow the reply's own tokens up to that value. Each is
tokenized as ordinary text is, since a grammar may have led the reply through unusual tokens.
"""

import json
import re
from bisect import bisect_right
from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate
from typing import Any, NamedTuple

from scorer.errors import InputError
from scorer.text import json_schemas, labels
from scorer.text.json_schemas import Node, Schema
from scorer.text.labels import Plan, Question
from scorer.text.offsets import whole_characters
from scorer.text.prompts import Framing, encode_following
from scorer.text.vocabulary import Tokenizer

# Reasoning that llama-server was told to leave in the content, and a code fence.
_BEFORE_JSON = re.compile(r"\s*(?:<.*?</[^<>]*think[^<>]*>)?\s*(?:```\w*)?\s*", re.DOTALL)
_SPACE = re.compile(r"\s*")
_LOOKAHEAD = 32  # bytes after a value, which decide how its end is tokenized


class Scalar(NamedTuple):
    """A scalar of the answer."""

    path: str  # a JSON Pointer
    value: Any
    options: list[Any] | None
    start: int  # in the answer's text
    end: int


class JsonAnswer(NamedTuple):
    prompt: Sequence[int] | None  # None if it holds media
    tokens: Sequence[int]
    content: str


class Field(NamedTuple):
    value: Scalar
    tokens: range | None = None  # the value's, among the reply's; None if they are not known
    plan: Plan | None = None  # of its options, if they can be scored


def plan(
    tokenizer: Tokenizer, framing: Framing, schema: Node, reply: JsonAnswer, most_options: int
) -> list[Field]:
    found = _Scanner(Schema(schema), reply.content).values()
    pieces = [tokenizer.vocabulary.generated_piece(token) for token in reply.tokens]
    spelling = _Spelling(b"".join(pieces), [*accumulate(map(len, pieces), initial=0)])
    first = found[0].start if found else 0
    # The reasoning may hold the same text, but the answer comes last.
    at = spelling.data.rfind(reply.content[first:].rstrip().encode())
    if at < 0:
        return [Field(value) for value in found]
    fields, total = [], 0
    for value in found:
        start = at + len(reply.content[first : value.start].encode())
        at, first = start + len(reply.content[value.start : value.end].encode()), value.end
        is_quoted = isinstance(value.value, str)
        tokens = range(spelling.token_at(start + is_quoted), spelling.token_at(at - is_quoted) + 1)
        field = Field(value, tokens if tokens.stop <= len(reply.tokens) else None)
        if field.tokens and reply.prompt and 0 < len(value.options or ()) <= most_options:
            with suppress(InputError):  # past the context or a limit
                framing.tokens.check(total)
                question = _question(tokenizer, reply, spelling, value, start, at)
                (made,) = labels.plan(tokenizer, framing._replace(bos=None), [question])
                total += sum(len(span.tokens) for span in made.spans)
                field = field._replace(plan=made)
        fields.append(field)
    return fields


class _Spelling(NamedTuple):
    data: bytes
    starts: list[int]  # of each token, and then the length of `data`

    def token_at(self, offset: int) -> int:
        """The token that holds this byte. Past the text, the first that has none: the end token."""
        if offset >= len(self.data):
            return self.starts.index(len(self.data))
        return bisect_right(self.starts, offset) - 1


def _question(
    tokenizer: Tokenizer,
    reply: JsonAnswer,
    spelling: _Spelling,
    value: Scalar,
    start: int,
    end: int,
) -> Question:
    data, pieces, options = spelling.data, tokenizer.vocabulary.pieces, value.options or []
    first = spelling.token_at(start)
    while first and data[spelling.starts[first]] & 0xC0 == 0x80:  # inside a character
        first -= 1
    lead = data[spelling.starts[first] : start]
    after = whole_characters(data[end : end + _LOOKAHEAD])

    def label(option: Any) -> tuple[int, ...]:
        text = lead.decode(errors="replace") + json_schemas.spelled(option)
        ids = encode_following(tokenizer, text + after, False)
        if not (after or isinstance(option, str)):  # the end token ends it
            return (*ids, *reply.tokens[spelling.token_at(end) :][:1])
        ends = [*accumulate(len(pieces[token]) for token in ids)]
        return tuple(ids[: bisect_right(ends, len(text.encode()) - isinstance(option, str)) + 1])

    given = len(lead) + all(isinstance(option, str) for option in options)
    common, rests = labels.without_common(pieces, [*map(label, options)], given)
    return Question([[*(reply.prompt or ()), *reply.tokens[:first], *common]], rests)


class _Scanner:
    """Reads an answer as far as it is JSON, since `max_tokens` may have cut it."""

    def __init__(self, schema: Schema, text: str) -> None:
        self._schema, self._text, self._found = schema, text, list[Scalar]()
        self._at = skipped.end() if (skipped := _BEFORE_JSON.match(text)) else 0
        self._decoder = json.JSONDecoder(strict=False)

    def values(self) -> list[Scalar]:
        with suppress(ValueError, RecursionError):
            self._read("", self._schema.alternatives(self._schema.root))
        if self._found and (last := self._found[-1]).end == len(self._text) and last.path:
            return self._found[: None if isinstance(last.value, str) else -1]  # 1 may have been 12
        return self._found

    def _takes(self, sign: str) -> bool:
        self._at = space.end() if (space := _SPACE.match(self._text, self._at)) else self._at
        is_next = self._text.startswith(sign, self._at)
        self._at += is_next
        return is_next

    def _scalar(self) -> Any:
        value, self._at = self._decoder.raw_decode(self._text, self._at)
        return value

    def _read(self, path: str, nodes: list[Node]) -> Scalar | None:
        """Returns the value if it is a scalar."""
        if (is_object := self._takes("{")) or self._takes("["):
            index = 0
            while not self._takes("}" if is_object else "]"):
                key = self._scalar() if is_object else index
                self._takes(":")
                name = str(key).replace("~", "~0").replace("/", "~1")
                scalar = self._read(f"{path}/{name}", self._schema.members(nodes, key))
                # Of a union's objects, only those remain that could have written this member.
                own = ((node, self._schema.member(node, key)) for node in nodes)
                nodes = [
                    node
                    for node, member in own
                    if (json_schemas.admits(member, scalar.value) if scalar else member)
                ]
                index += self._takes(",")
            return None
        start, value = self._at, self._scalar()
        options = json_schemas.options(nodes) or []
        is_listed = json_schemas.spelled(value) in map(json_schemas.spelled, options)
        self._found.append(Scalar(path, value, options if is_listed else None, start, self._at))
        return self._found[-1]
