"""A pair of answers as TRL's DPO trainer tokenizes it, which subtracts our scores from its own.

It differs from our own reading in ways that move a score. Text gets no template. A reply runs from
the generation prompt to the end of the rendering, with any line break after its end token. Both
answers start where the earlier of them leaves the prompt's tokens. `system` and `history` play
no part.
"""

from itertools import chain, pairwise
from typing import Any, NamedTuple

from scorer.errors import InputError
from scorer.options import ScorerInfo
from scorer.reader import chats, messages, shapes
from scorer.reader.fields import Fields
from scorer.reader.shapes import PREFERENCE, RowShape
from scorer.text import templates
from scorer.text.pairs import common_length
from scorer.text.templates import Chat
from scorer.text.vocabulary import Tokenizer


class Preference(NamedTuple):
    prompt: Any  # these three are all text, or all lists of messages
    chosen: Any
    rejected: Any
    variables: dict[str, Any]


def check_columns(shape: RowShape) -> None:
    for name, own in zip(PREFERENCE, (shape.lead, *shape.scored), strict=True):
        # Many sets repeat the chosen chat in "messages", which is then no prompt.
        if own not in (name, None, "messages"):
            raise InputError(f'TRL would not read the column "{own}"; rename it "{name}"')


def require_unquantised(model: ScorerInfo) -> None:
    if (bits := 8 * model.tensor_bytes / max(model.parameters, 1)) < 15:
        raise InputError(
            f"this model is quantised, to {bits:.1f} bits a weight, and a trainer would take its "
            "rounding for a reward; use an F32, BF16 or F16 model, or pass --allow-quantised"
        )


def preference(fields: Fields) -> Preference:
    shapes.refuse_media(fields)
    reader, values = messages.Reader(), []
    for name in PREFERENCE[fields.find("prompt") is None :]:
        if (value := fields.take(name)) in (None, "", []):
            raise shapes.Empty(f'"{name}" is empty or missing')
        found = messages.structure(value, is_text_allowed=True)
        values.append(
            [*map(reader.message, found)] if chats.is_listed(found) else shapes.as_text(name, value)
        )
    if len(set(map(type, values))) > 1:
        raise InputError(
            "TRL needs the prompt and both answers as text, or all as messages; if the answers "
            "hold whole chats, drop the prompt's column"
        )
    if len(values) == 2:
        cut = shapes.implicit_prompt(*values)
        values = [values[0][:cut], *(answer[cut:] for answer in values)]
    variables = chats.variables(fields, reader) if isinstance(values[0], list) else {}
    return Preference(*templates.copy_as_json([*values, variables]))


class Setup(NamedTuple):
    template: str | None
    bos: int | None  # only plain text gets it
    has_trainers_tokenizer: bool


def tokenize(
    tokenizer: Tokenizer, setup: Setup, pair: Preference
) -> list[tuple[list[int], list[int]]]:
    """The context and the scored tokens of each answer."""
    answers, vocabulary = (pair.chosen, pair.rejected), tokenizer.vocabulary
    if isinstance(pair.prompt, str):
        end, bos = shapes.eos_text(vocabulary), setup.bos
        texts = [pair.prompt, *(pair.prompt + answer.removesuffix(end) + end for answer in answers)]
    else:
        bos, asked = None, [Chat(pair.prompt, True, False, pair.variables)]
        asked += [Chat(pair.prompt + answer, False, False, pair.variables) for answer in answers]
        texts = [templates.render_one(tokenizer, setup.template, chat) for chat in asked]
    encoded, special = list(map(tokenizer.encode, texts)), vocabulary.special
    if vocabulary.adds_space and not setup.has_trainers_tokenizer:
        neighbours = chain.from_iterable(map(pairwise, encoded))
        if any(first in special and second not in special for first, second in neighbours):
            raise InputError(
                "llama.cpp puts a space after this model's special tokens, and the trainer's "
                "tokenizer may not; name the model's Transformers folder in place of the GGUF"
            )
    prompt, *wholes = (ids if bos is None or ids[:1] == [bos] else [bos, *ids] for ids in encoded)
    # The first token has no prediction, so the trainer leaves it out of its sum.
    first = max(min(common_length(prompt, whole) for whole in wholes), 1)
    return [(whole[:first], whole[first:]) for whole in wholes]
