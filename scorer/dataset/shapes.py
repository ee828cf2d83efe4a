"""Tells from a data set's columns what its rows hold, and turns a row into things to score.

All rows of a run have one shape. If each row chose its own, a pair that lacks its `rejected` would
quietly be scored as whatever else it holds.
"""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from scorer.dataset.options import Options
from scorer.errors import InputError, did_you_mean
from scorer.library import inputs
from scorer.library.inputs import Given
from scorer.reader import chats, messages
from scorer.reader.fields import Fields
from scorer.text import templates
from scorer.text.pairs import common_length
from scorer.text.replies import ChatReply
from scorer.text.vocabulary import Vocabulary

# The roles of each shape's columns. Where a data set fits several shapes, the first one wins.
_SHAPES = (
    _PREFERENCE := ("prompt", "chosen", "rejected"),
    _CONTINUATION := ("context", "continuation"),
    ("prompt", "completion"),
    _MESSAGES := ("messages",),
    _TEXT := ("text",),
)
ROLES = tuple(dict.fromkeys(role for roles in reversed(_SHAPES) for role in roles))
_OTHER_NAMES = {"messages": ("conversations", "conversation"), "text": ("content",)}
_PYTHON_LIST = re.compile(r"\s*\[\s*\{\s*'(role|content|from|value)'\s*:")

# What one set of scores covers: a whole text, or the pairs whose scores add up to it.
Part = str | list[Given]


@dataclass(frozen=True)
class Shape:
    roles: tuple[str, ...]
    columns: dict[str, str]  # for each role; a preference's prompt may have none
    options: Options

    def __str__(self) -> str:
        *others, last = (f'"{name}"' for name in self.columns.values())
        return f"{', '.join(others)} and {last}" if others else last

    @property
    def is_text(self) -> bool:
        return self.roles == _TEXT

    @property
    def is_chat(self) -> bool:
        return self.roles not in (_TEXT, _CONTINUATION) and not self.options.no_template

    @property
    def sides(self) -> tuple[str, ...]:
        """What stands before `logprob` in the columns of each of a row's parts."""
        return ("chosen_", "rejected_") if self.roles == _PREFERENCE else ("",)

    @property
    def measures(self) -> list[str]:
        options = self.options
        extras = {"truncated": options.truncate, "tokens": options.tokens}
        extras["words"] = options.has_words
        return ["logprob", "n_tokens", "perplexity", *filter(extras.get, extras)]

    @property
    def error_column(self) -> str:
        return f"{self.options.prefix}error"

    @property
    def added(self) -> dict[str, str]:
        """The name of each new column, with what it measures."""
        prefix = self.options.prefix
        scores = {prefix + side + name: name for side in self.sides for name in self.measures}
        return scores | {self.error_column: "error"}

    def parts(self, vocabulary: Vocabulary, row: dict[str, Any]) -> list[Part]:
        """One for each of `sides`."""
        fields = Fields(row)
        values = {role: self._value(fields, role) for role in self.columns}
        if self.is_chat:
            return self._chats(fields, values)
        texts = {role: self._text(vocabulary, role, value) for role, value in values.items()}
        if self.is_text:
            return [texts["text"]]
        if self.roles == _CONTINUATION:
            return [[(texts["context"], texts["continuation"])]]
        # Trainers end a plain answer with EOS. Without it, one that was cut short would win.
        if not (end := vocabulary.spelling(vocabulary.eos)):
            raise InputError("this model has no EOS to end an answer with")
        prompt, answers = texts.get("prompt", ""), (texts[role] for role in self.roles[1:])
        return [[(prompt, answer.removesuffix(end) + end)] for answer in answers]

    def _value(self, fields: Fields, role: str) -> Any:
        value = fields.take(self.columns[role])
        # An empty answer would get the best score of all, and in a CSV it may be a missing one.
        is_optional = role == "prompt" and self.roles == _PREFERENCE
        if value not in (None, "", []) or (value == "" and (role == "context" or is_optional)):
            return value
        if is_optional and self.is_chat:  # the answers may hold whole chats
            return ""
        raise InputError(f'"{self.columns[role]}" is empty or missing')

    def _text(self, vocabulary: Vocabulary, role: str, value: Any) -> str:
        value = str(value) if type(value) is int else value  # as answers to sums are saved
        if not isinstance(value, str):
            raise InputError(f'"{self.columns[role]}" must be text, not a {type(value).__name__}')
        return inputs.string(vocabulary, value)

    def _chats(self, fields: Fields, values: dict[str, Any]) -> list[Part]:
        reader = messages.Reader()

        def turns(role: str) -> list[dict[str, Any]]:
            return list(map(reader.message, self._turns(role, values.get(role, ""))))

        if self.roles == _MESSAGES:
            wholes, first = [turns("messages")], 0
        else:
            wholes, first = _with_prompt(turns("prompt"), list(map(turns, self.roles[1:])))
        lead, system = [], fields.take("system", "system_prompt")
        if system and not any(message["role"] == "system" for message in wholes[0]):
            lead = [reader.message({"role": "system", "content": system})]
        variables = self._variables(fields, reader)
        return [_replies(lead + whole, len(lead) + first, variables) for whole in wholes]

    def _turns(self, role: str, value: Any) -> list[Any]:
        if isinstance(value, str) and _PYTHON_LIST.match(value):
            raise InputError(
                f'"{self.columns[role]}" holds messages as Python prints them; save them as JSON'
            )
        if role != "messages":
            speaker = "user" if role == "prompt" else "assistant"
            return [] if value == "" else chats.as_turns(value, speaker)
        if not isinstance(listed := messages.decoded(value), list):
            raise InputError(f'"{self.columns[role]}" must be a list of messages')
        return listed

    def _variables(self, fields: Fields, reader: messages.Reader) -> dict[str, Any]:
        own = messages.decoded(fields.take("chat_template_kwargs")) or {}
        if not isinstance(own, dict):
            raise InputError('"chat_template_kwargs" must be an object')
        given = {name: value for name, value in own.items() if value is not None}
        tools = reader.tools(fields.take("tools", "functions"))
        return {**self.options.chat_template_args, **given} | ({"tools": tools} if tools else {})


def _with_prompt(asked: list[Any], answers: list[list[Any]]) -> tuple[list[list[Any]], int]:
    """The whole chat of each answer, and the number of messages that are the prompt's."""

    def whole(answer: list[Any]) -> list[Any]:
        # A prompt that asks something cannot be followed by another question, so that repeats it.
        is_asked = bool(asked) and asked[-1]["role"] == "user"
        repeats = is_asked and len(answer) > 1 and answer[0]["role"] in ("system", "user")
        return answer if repeats else chats.joined(asked, answer)

    wholes = list(map(whole, answers))
    if not asked and any(messages.is_answer(chat[0]) for chat in wholes):
        raise InputError(
            "the prompt is empty or missing; if another column holds it, name that with "
            "--prompt-field, or else score plain text with --no-template"
        )
    if asked and wholes == [asked + answer for answer in answers]:
        return wholes, len(asked)
    # Where the answers hold whole chats, the prompt is what they have in common.
    return wholes, min(common_length(wholes[0], wholes[-1]), *(len(chat) - 1 for chat in wholes))


def _replies(chat: list[dict[str, Any]], first: int, variables: Mapping[str, Any]) -> list[Given]:
    """Each of the assistant's turns from index `first` on."""
    chat, variables = templates.copy_as_json([chat, variables])
    ends = [n + 1 for n in range(first, len(chat)) if messages.is_answer(chat[n])]
    if not ends:
        raise InputError("there is no message from the assistant to score")
    return [ChatReply(chat[:end], variables) for end in ends]


def find(names: Collection[str], options: Options) -> Shape:
    """`names` are the data set's columns. Options that its shape cannot use are refused."""
    by_case = {name.lower(): name for name in reversed(list(names))}

    def column(role: str) -> str | None:
        wanted = (
            [options.fields[role]]
            if role in options.fields
            else [role, *_OTHER_NAMES.get(role, ())]
        )
        found = (name if name in names else by_case.get(name.lower()) for name in wanted)
        return next((name for name in found if name is not None), None)

    for role, name in options.fields.items():
        if role not in ROLES:
            raise InputError(f"unknown field {role}{did_you_mean(role, ROLES)}", "fields")
        if column(role) is None:
            raise InputError(
                f'there is no column "{name}"{did_you_mean(name, names)}; {_listed(names)}'
            )
    for roles in _SHAPES:
        columns = {role: own for role in roles if (own := column(role)) is not None}
        needed = roles[1:] if roles == _PREFERENCE else roles
        if {*needed, *options.fields} <= columns.keys():
            shape = Shape(roles, columns, options)
            _check_options(shape)
            for added in shape.added:
                if taken := by_case.get(added.lower()):
                    reason = f'the input already has a column "{taken}"'
                    raise InputError(f"{reason}; give the new columns a --prefix")
            return shape
    raise InputError(
        "expected the columns text; context and continuation; prompt and completion; messages; or "
        f"prompt, chosen and rejected, but {_listed(names)}. Flags such as --text-field name others"
        ". In a CSV, the first row must hold the names"
    )


def _check_options(shape: Shape) -> None:
    options = shape.options
    for flag, is_given, applies in (
        ("--words", options.has_words, shape.is_text),
        ("--window", options.window is not None, shape.is_text),
        ("--stride", options.stride is not None, shape.is_text),
        ("--truncate", options.truncate, not shape.is_text),
        ("--no-template", options.no_template, "prompt" in shape.roles),
        ("--chat-template-args", options.chat_template_args, shape.is_chat),
    ):
        if is_given and not applies:
            raise InputError(f"{flag} does not apply to rows of {shape}")


def _listed(names: Collection[str]) -> str:
    shown = ", ".join(f'"{name[:40]}"' for name in list(names)[:12])
    return f"the input has {shown or 'no columns'}{' and more' if len(names) > 12 else ''}"
