"""Tells from a data set's columns what its rows hold, and turns a row into examples."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from scorer.errors import InputError, did_you_mean
from scorer.reader import chats, messages
from scorer.reader.chats import Conversation
from scorer.reader.fields import NAMES, Fields
from scorer.text import words
from scorer.text.pairs import common_length
from scorer.text.vocabulary import Vocabulary

# Each kind of row is the roles of its columns.
Kind = tuple[str, ...]
KINDS = (
    PREFERENCE := ("prompt", "chosen", "rejected"),
    CONTINUATION := ("context", "continuation"),
    COMPLETION := ("prompt", "completion"),
    MESSAGES := ("messages",),
    TEXT := ("text",),
)
_MEDIA = ("images", "image", "videos", "video", "audios", "audio")


class Empty(InputError):
    """An empty answer would get the best score of all, and in a CSV it may be a missing one."""


class Passage(NamedTuple):
    """A text to score. With no context it is a document, which may have any length."""

    context: str | None
    text: str
    segments: list[tuple[int, int]] | None = None  # where the user's own words start and end
    ends_in_eos: bool = False  # trainers add it; without it, an answer that was cut short would win


Example = Passage | Conversation


@dataclass(frozen=True)
class Meaning:
    """What the user has said about the rows."""

    # The column for a role, such as {"text": "body"}. A text or a continuation may have several.
    fields: Mapping[str, str | Sequence[str]] = field(default_factory=dict)
    no_template: bool = False  # a prompt and its answers are plain text
    separator: str | None = None  # between a context and what follows it, and between segments
    word_delimiter: str | None = None  # marks the segments of a text, and is no part of it

    def named(self, role: str) -> tuple[str, ...]:
        names = self.fields.get(role, ())
        return (names,) if isinstance(names, str) else tuple(dict.fromkeys(names))

    @property
    def all_named(self) -> tuple[str, ...]:
        return tuple(name for role in self.fields for name in self.named(role))


@dataclass(frozen=True)
class RowShape:
    kind: Kind
    lead: str | None  # the column of the prompt or the context
    scored: tuple[str, ...]  # the columns that each give an example
    meaning: Meaning

    def __str__(self) -> str:
        *others, last = (f'"{name}"' for name in (self.lead, *self.scored) if name is not None)
        return f"{', '.join(others)} and {last}" if others else last

    @property
    def is_chat(self) -> bool:
        return self.kind not in (TEXT, CONTINUATION) and not self.meaning.no_template

    def examples(self, fields: Fields) -> list[Example]:
        """One for each of `scored`. Afterwards `fields` knows what was not read."""
        values = [fields.take(name) for name in self.scored]
        for name, value in zip(self.scored, values, strict=True):
            if value in (None, "", []):
                raise Empty(f'"{name}" is empty or missing')
        if self.kind not in (TEXT, CONTINUATION):
            refuse_media(fields)
        if self.kind == MESSAGES:
            return [chats.whole(fields, self.scored[0], values[0])]
        lead = None if self.kind == TEXT else self._lead(fields)
        if self.is_chat:
            return [*chats.answering(fields, lead, values)]
        return [*self._passages(lead, values)]

    def _lead(self, fields: Fields) -> Any:
        """None where the answers hold the prompt themselves."""
        name = self.lead
        if self.kind == PREFERENCE and not self.meaning.named("prompt"):
            name = fields.find(*_names_of("prompt", self.kind))
        value = None if name is None else fields.take(name)
        if name is None or value is None:
            if self.kind == PREFERENCE and (self.is_chat or self.lead is None):
                return None
            raise Empty(f'"{self.lead}" is empty or missing')
        if name.lower() == "instruction" and (detail := fields.take("input", "context")):
            value = "\n\n".join(filter(None, map(messages.text, (value, detail))))  # Alpaca, Dolly
        if value in ("", []) and self.kind == COMPLETION:
            raise Empty(f'"{name}" is empty or missing')
        if name.lower() in NAMES["messages"] and self.kind == PREFERENCE:
            listed = messages.structure(value, is_text_allowed=True)
            if isinstance(listed, list) and listed and messages.is_answer(listed[-1]):
                return None  # a copy of the chosen chat
        return value

    def _passages(self, lead: Any, values: list[Any]) -> Iterator[Passage]:
        found = [self._segmented(*pair) for pair in zip(self.scored, values, strict=True)]
        if self.kind == PREFERENCE and lead is None:
            cut = implicit_prompt(*(passage.text for passage in found))
            yield from (Passage(one.text[:cut], one.text[cut:], None, True) for one in found)
            return
        for passage in found:
            if lead is not None:
                context = as_text(self.lead or "prompt", lead)
                context += words.between(context, passage.text, self.meaning.separator)
                passage = passage._replace(context=context, ends_in_eos=self.kind != CONTINUATION)
            yield passage

    def _segmented(self, name: str, value: Any) -> Passage:
        if self.meaning.word_delimiter and isinstance(value, str):
            value = value.split(self.meaning.word_delimiter)
        if not (isinstance(value, list) and all(isinstance(part, str) for part in value)):
            return Passage(None, as_text(name, value))
        text, segments = words.joined(value, self.meaning.separator)
        if not segments:
            raise Empty(f'"{name}" is empty or missing')
        return Passage(None, as_text(name, text), segments)


def refuse_media(fields: Fields) -> None:
    """An answer about an image means nothing without it."""
    for name in filter(None, map(fields.find, _MEDIA)):
        if fields.take(name) not in ("", "[]", []):
            raise InputError(f'"{name}" holds media, which cannot be scored in this way')


def eos_text(vocabulary: Vocabulary) -> str:
    if not (end := vocabulary.spelling(vocabulary.eos)):
        raise InputError("this model has no EOS to end an answer with")
    return end


def as_text(name: str, value: Any) -> str:
    value = str(value) if type(value) is int else value  # as answers to sums are saved
    if not isinstance(value, str):
        raise InputError(f'"{name}" must be text, not a {type(value).__name__}')
    try:
        value.encode()
    except UnicodeEncodeError:
        raise InputError(f'"{name}" holds half of a surrogate pair') from None
    return value


def implicit_prompt(chosen: Sequence[object], rejected: Sequence[object]) -> int:
    """The length of the start that two answers share. As in TRL, its last space is theirs."""
    shared = common_length(chosen, rejected)
    if shared == min(len(chosen), len(rejected)) or chosen[shared - 1 : shared] == " ":
        shared -= 1
    if shared < 1:
        raise InputError(
            "there is no prompt, and the answers do not start alike; if a column holds it, name "
            "that with --prompt-field"
        )
    return shared


def _names_of(role: str, kind: Kind) -> tuple[str, ...]:
    """ShareGPT keeps a preference's prompt in its chat. An answer alone may hold a whole chat."""
    others = {("prompt", PREFERENCE): NAMES["messages"], ("messages", MESSAGES): ("chosen",)}
    return NAMES[role] + others.get((role, kind), ())


def find(
    names: Collection[str],
    meaning: Meaning,
    kinds: Sequence[Kind] = KINDS,
    takes_other_names: bool = True,
) -> RowShape | None:
    """The first of `kinds` that these columns fit. One that has them under their own names wins."""
    columns = Fields(dict.fromkeys(names, True))
    for role in meaning.fields:
        if role not in NAMES:
            raise InputError(f"unknown field {role}{did_you_mean(role, NAMES)}", "fields")
        if len(meaning.named(role)) > 1 and role not in ("text", "continuation"):
            raise InputError(f"only one column can be the {role}", "fields")
    for name in meaning.all_named:
        if columns.find(name) is None:
            hint = did_you_mean(name, names)
            raise InputError(f'there is no column "{name}"{hint}; the input has {listed(names)}')

    def fitted(kind: Kind, loosely: bool) -> RowShape | None:
        found: dict[str, list[str]] = {}
        taken = {name.lower() for name in meaning.all_named}
        for role in kind:
            usual = _names_of(role, kind)
            if not loosely and kind != PREFERENCE:
                usual = usual[:1] if kind == COMPLETION else NAMES[role]
            free = [name for name in usual if name not in taken]
            own = list(map(columns.find, meaning.named(role))) or [columns.find(*free)]
            found[role] = [name for name in own if name is not None]
        if not all(found[role] for role in kind[kind == PREFERENCE :]):
            return None
        lead = found.pop(kind[0]) if len(kind) > 1 else []
        scored = tuple(name for own in found.values() for name in own)
        return RowShape(kind, lead[0] if lead else None, scored, meaning)

    possible = [kind for kind in kinds if {*meaning.fields} <= {*kind}]
    shapes = (fitted(kind, loosely) for loosely in (False, takes_other_names) for kind in possible)
    return next(filter(None, shapes), None)


def listed(names: Collection[str]) -> str:
    shown = ", ".join(f'"{name[:40]}"' for name in list(names)[:12])
    return f"{shown or 'no columns'}{' and more' if len(names) > 12 else ''}"
