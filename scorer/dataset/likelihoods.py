"""The assignment to score each row's texts, continuations or answers.

All rows of a run have one shape. If each row chose its own, a pair that lacks its `rejected` would
quietly be scored as whatever else it holds.
"""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, cast

from scorer.dataset import trl
from scorer.dataset.assignment import Assignment, Columns, Content
from scorer.dataset.options import Options
from scorer.errors import InputError
from scorer.images import parts
from scorer.reader import images, shapes
from scorer.reader.chats import Conversation
from scorer.reader.fields import Fields
from scorer.reader.shapes import CONTINUATION, PREFERENCE, TEXT, RowShape


@dataclass(frozen=True)
class Likelihoods(Assignment):
    shape: RowShape

    def __str__(self) -> str:
        return str(self.shape)

    @property
    def is_text(self) -> bool:
        return self.shape.kind == TEXT

    @property
    def is_chat(self) -> bool:
        return self.shape.is_chat and not self.options.trl

    @cached_property
    def sides(self) -> list[str]:
        """What stands before `logprob` in the columns of each of a row's examples."""
        if self.shape.kind == PREFERENCE:
            return ["ref_" * self.options.trl + f"{side}_" for side in PREFERENCE[1:]]
        return [f"{name}_" for name in self.shape.scored] if self.shape.scored[1:] else [""]

    @cached_property
    def measures(self) -> list[str]:
        options = self.options
        if options.trl:
            return ["logps"]
        extras = {"bits_per_byte": self.is_text, "truncated": options.truncate}
        extras |= {"tokens": options.has_tokens, "words": options.has_words}
        return ["logprob", "n_tokens", "perplexity", *filter(extras.get, extras)]

    @property
    def needs_leading_spaces(self) -> bool:
        return not (self.is_text or self.is_chat) and self.options.separator is None

    @cached_property
    def added(self) -> dict[str, str]:
        options, unit = self.options, self.options.per
        names = {side + name: name for side in self.sides for name in self.measures}
        if unit:
            names = {"field": "text"} if self.sides[1:] else {}
            names |= {unit: "text", f"{unit}_index": "index"}
            names |= {"token_id": "id"} if unit == "token" else {}
            measures = ["offset", "end", "logprob", "surprisal"]
            measures += ["rank", "entropy", "variance"] * options.tokens
            names |= {name: name for name in measures + ["truncated"] * bool(options.truncate)}
        names |= dict.fromkeys(["caveat"] * self.is_chat + ["error"], "text")
        return {options.prefix + name: measure for name, measure in names.items()}

    def _examples(self, fields: Fields) -> list[Any]:
        if self.options.trl:
            return [trl.preference(fields)]
        columns = [name for name in (self.shape.lead, *self.shape.scored) if name]
        shown = images.take(fields, columns) if self.is_chat else []
        found: list[Any] = self.shape.examples(fields)
        if any(isinstance(one, Conversation) and not one.scored for one in found):
            raise InputError("there is no message from the assistant to score")
        return [images.placed(chat, shown) for chat in found] if shown else found

    def has_images(self, content: Content) -> bool:
        is_chat = self.is_chat and isinstance(content, list)
        return is_chat and parts.has_images(cast(list[Conversation], content)[0].messages)

    def _expanded(self, columns: Columns) -> list[Columns]:
        if not (unit := self.options.per):
            return [columns]
        error = columns[self.error_column] or f"the text has no {unit}s"  # a row is never lost
        return [columns | one for one in self._units(columns)] or [{self.error_column: error}]

    def _units(self, columns: Columns) -> Iterator[Columns]:
        unit, prefix = self.options.per, self.options.prefix
        for side, name in zip(self.sides, self.shape.scored, strict=True):
            truncated = columns.get(f"{prefix}{side}truncated")
            for index, one in enumerate(columns.get(f"{prefix}{side}{unit}s") or ()):
                logprob = one["logprob"]
                values = one | {"field": name, unit: one["text"], "token_id": one.get("id")}
                values |= {f"{unit}_index": one.get("index", index), "truncated": truncated}
                values["surprisal"] = None if logprob is None else -logprob / math.log(2)
                yield {prefix + key: value for key, value in values.items()}


def find(names: Collection[str], options: Options) -> Likelihoods:
    """`names` are the data set's columns. Options that its shape cannot use are refused."""
    shape = shapes.find(names, options, [PREFERENCE] if options.trl else shapes.KINDS)
    if shape is None:
        wanted = "text; context and continuation; prompt and completion; messages; or "
        raise InputError(
            f"expected the columns {wanted * (not options.trl)}prompt, chosen and rejected, but "
            f"the input has {shapes.listed(names)}. Flags such as --text-field name others, "
            "--no-header reads a table that has no names, and --plain reads a file as one text"
        )
    found = Likelihoods(options, shape)
    _check_options(found)
    if options.trl:
        trl.check_columns(shape)
    return found


def _check_options(found: Likelihoods) -> None:
    options, kind = found.options, found.shape.kind
    if options.per not in (None, "word", "token"):
        raise InputError('per must be "word" or "token"', "per")
    if options.per and (options.has_words, options.has_tokens) == (True, True):
        raise InputError("--per gives either words or tokens, so the other cannot be added")
    if options.bow_correction and options.truncate:
        raise InputError("--bow-correction needs whole contexts, so it excludes --truncate")
    is_plain = not found.shape.is_chat
    for flag, is_given, applies in (
        (
            "--words" if not options.per else "--per word",
            options.has_words,
            kind in (TEXT, CONTINUATION),
        ),
        ("--word-delimiter", options.word_delimiter, kind in (TEXT, CONTINUATION)),
        ("--separator", options.separator is not None, is_plain),
        ("--tokens" if not options.per else "--per token", options.has_tokens, True),
        ("--window", options.window is not None, found.is_text),
        ("--stride", options.stride is not None, found.is_text),
        ("--truncate", options.truncate, not found.is_text),
        ("--no-template", options.no_template, "prompt" in kind),
        ("--chat-template-args", options.chat_template_args, not is_plain),
    ):
        if is_given and options.trl:
            raise InputError(f"--trl scores as TRL's trainer does, so it excludes {flag}")
        if is_given and not applies:
            raise InputError(f"{flag} does not apply to rows of {found}")
