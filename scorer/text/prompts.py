"""From a user's text and ids to the tokens that the model sees."""

import math
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np

from scorer.errors import InputError, TooLong, about_item
from scorer.options import ScorerOptions
from scorer.scores import Ids
from scorer.text import cuts
from scorer.text.offsets import ends_of, locate_all
from scorer.text.vocabulary import Tokenizer, Vocabulary
from scorer.work import Span

Source = str | Sequence[int]
_CHARACTERS_PER_TOKEN = 8  # a high guess


class Quota(NamedTuple):
    """A limit on the size of a request, with the error message for exceeding it."""

    most: float = math.inf
    refusal: str = ""  # with {} for the amount

    def check(self, amount: int) -> None:
        if amount > self.most:
            raise InputError(self.refusal.format(amount))


class Framing(NamedTuple):
    """How a sequence starts, and how long it may be."""

    max_length: int
    bos: int | None  # put in front of a sequence that lacks it
    truncate: int | None = None  # keep this many tokens; -1 keeps what fits; None cuts nothing
    tokens: Quota = Quota()  # of all the sequences that one call makes
    characters: Quota = Quota()  # of a text that is tokenized whole

    @classmethod
    def of(cls, options: ScorerOptions, vocabulary: Vocabulary, served: int | None) -> "Framing":
        """`served` is llama-server's context size, if there is one."""
        limits = (served or vocabulary.trained_context, options.settings.max_context)
        adds_bos = vocabulary.asks_for_bos if options.add_bos is None else options.add_bos
        return cls(
            max_length=min(filter(None, limits), default=options.settings.initial_context),
            bos=vocabulary.bos if adds_bos else None,
        )

    @property
    def most_kept(self) -> int | None:
        """The most tokens that truncation keeps. None if nothing is truncated."""
        if self.truncate is None:
            return None
        return self.max_length if self.truncate < 0 else min(self.truncate, self.max_length)


@dataclass(init=False, slots=True)
class Prompt:
    _ids: "array[int]"  # a list takes nine times the memory, and Python does not give that back
    added: int  # 1 if `ids` starts with a BOS that the user did not send
    text: str | None  # as sent, if it was one string
    truncated: bool

    def __init__(self, ids: list[int], added: int = 0, text: str | None = None) -> None:
        self._ids, self.added, self.text = array("i", ids), added, text
        self.truncated = False

    @property
    def length(self) -> int:
        return len(self._ids)

    @property
    def ids(self) -> list[int]:
        return self._ids.tolist()

    @property
    def sent(self) -> list[int]:
        return self._ids[self.added :].tolist()

    def spelling(self, vocabulary: Vocabulary) -> str:
        return self.text or vocabulary.prompt_text(self.sent)

    def offsets(self, vocabulary: Vocabulary) -> list[int]:
        """Where each token that the user sent starts in the prompt's text."""
        return locate_all(self.spelling(vocabulary), vocabulary.prompt_pieces(self.sent))

    def extents(self, vocabulary: Vocabulary) -> tuple[list[int], list[int]]:
        """Where each token that the user sent starts and ends."""
        offsets, length = self.offsets(vocabulary), len(self.spelling(vocabulary))
        ends = ends_of(vocabulary.prompt_pieces(self.sent), offsets)
        return offsets, [min(end, length) for end in ends]

    def span(self, first: int = 1) -> Span:
        return Span.of(self._ids, first)


def check_ids(vocabulary: Vocabulary, ids: Sequence[int], field: str) -> None:
    for token in (min(ids), max(ids)) if ids else ():
        if not 0 <= token < len(vocabulary):
            reason = f"token id {token} is outside the vocabulary, 0 to {len(vocabulary) - 1}"
            raise InputError(reason, field)


def check_sources(
    vocabulary: Vocabulary, framing: Framing, sources: Sequence[Source], field: str
) -> None:
    """Checks token ids, and refuses what is far too long before it is tokenized or copied."""
    for source in sources:
        fewest = len(source) // (vocabulary.longest_piece if isinstance(source, str) else 1)
        # A text that is only a little too long is left to `fit`, which reports its exact length.
        if framing.truncate is None and fewest > 2 * framing.max_length:
            raise TooLong.of(f"at least {fewest}", framing.max_length, field)
        if not isinstance(source, str):
            check_ids(vocabulary, source, field)
        elif framing.truncate is None:
            framing.characters.check(len(source))


def check_size(framing: Framing, characters: int) -> None:
    """Refuses this much text in one call before it is tokenized, if it has too many tokens."""
    framing.tokens.check(characters // _CHARACTERS_PER_TOKEN)


def kept_text(
    tokenizer: Tokenizer,
    framing: Framing,
    text: str,
    uses: int = 1,
    parse_special: bool = True,
    side: Callable[[Tokenizer, str, int, bool], str] = cuts.tail,
) -> str:
    """As much of a text as truncation may need. The caller will tokenize it `uses` times."""
    keep = framing.most_kept
    if keep is None:
        return text
    is_worth_cutting = len(text) * uses > cuts.cost(tokenizer)
    kept = side(tokenizer, text, keep, parse_special) if is_worth_cutting else text
    framing.characters.check(len(kept))
    check_size(framing, len(kept) * (uses - 1))
    return kept


def encode_parts(
    tokenizer: Tokenizer,
    framing: Framing,
    parts: Sequence[Source],
    field: str,
    parse_special: bool = True,
) -> list[int]:
    """Tokenizes each part separately, and skips the start if truncation would drop it."""
    keep, backwards, count = framing.most_kept, [], 0
    for part in reversed(parts):
        if keep is not None and count > keep:
            break
        if count > framing.max_length:
            raise TooLong.of(f"at least {count}", framing.max_length, field)
        if isinstance(part, str):
            text = kept_text(tokenizer, framing, part, parse_special=parse_special)
            part = tokenizer.encode(text, parse_special)
        backwards.append(part if keep is None else part[-keep - 1 :])
        count += len(part)
    return list(chain.from_iterable(reversed(backwards)))


def fit(framing: Framing, ids: list[int], reserved: int, field: str) -> Prompt:
    """Adds BOS, and leaves room for `reserved` more tokens. Cuts from the left only if asked to."""
    bos = [] if framing.bos is None else [framing.bos]
    room, whole = framing.max_length - reserved, len(ids) + (ids[:1] != bos and len(bos))
    if (truncate := framing.truncate) is not None:
        starts_right = ids[:1] == bos and len(ids) <= room
        keep = room if starts_right else room - len(bos)
        ids = ids[-max(keep if truncate < 0 else min(truncate, keep), 1) :]
    added = [] if ids[:1] == bos else bos
    if len(added) + len(ids) > room:
        raise TooLong.of(len(added) + len(ids) + reserved, framing.max_length, field)
    prompt = Prompt(added + ids, len(added))
    prompt.truncated = prompt.length < whole
    return prompt


def prepare(
    tokenizer: Tokenizer, framing: Framing, prompts: list[list[Source]], reserved: int, field: str
) -> list[Prompt]:
    """Each prompt is a list of parts, which are tokenized separately and joined."""
    prepared, total = [], 0
    for index, parts in enumerate(prompts):
        with about_item(index if len(prompts) > 1 else None):
            check_sources(tokenizer.vocabulary, framing, parts, field)
            ids = encode_parts(tokenizer, framing, parts, field)
            if not ids:
                raise InputError("the prompt is empty; it must hold at least one token", field)
            fitted = fit(framing, ids, reserved, field)
        framing.tokens.check(total := total + fitted.length)
        whole = fitted.length - fitted.added == len(ids)
        if whole and len(parts) == 1 and isinstance(parts[0], str):
            fitted.text = parts[0]
        prepared.append(fitted)
    return prepared


def encode(tokenizer: Tokenizer, text: str, bos: int | None = None) -> list[int]:
    """The ids of a text of any length. BOS is never doubled."""
    ids = tokenizer.encode(text)
    return ids if bos is None or ids[:1] == [bos] else [bos, *ids]


def encode_packed(tokenizer: Tokenizer, text: str, bos: int | None) -> Ids:
    return np.array(encode(tokenizer, text, bos), np.int32)


def decode(tokenizer: Tokenizer, ids: Sequence[int], characters: Quota) -> tuple[str, str]:
    """The tokens' pieces joined, and the same without SentencePiece's added spaces."""
    vocabulary = tokenizer.vocabulary
    check_ids(vocabulary, ids, "tokens")
    pieces = [vocabulary.pieces[token] for token in ids]
    characters.check(sum(map(len, pieces)))
    return b"".join(pieces).decode(errors="replace"), vocabulary.prompt_text(ids)


def encode_following(tokenizer: Tokenizer, source: Source, parse_special: bool) -> list[int]:
    """Tokenizes a text that follows other tokens, so SentencePiece must not add a space."""
    if not isinstance(source, str):
        return list(source)
    if tokenizer.vocabulary.adds_space:
        # We put a line break first. It absorbs the added space, and merges with nothing after it.
        lead, led = (tokenizer.encode("\n" + text, parse_special) for text in ("", source))
        if led[: len(lead)] == lead:
            return led[len(lead) :]
    return tokenizer.encode(source, parse_special)


def encode_alone(tokenizer: Tokenizer, text: str) -> list[int]:
    """As Transformers tokenizes a text: SentencePiece adds no space to one that starts with one."""
    return encode_following(tokenizer, text, True) if text[:1] == " " else tokenizer.encode(text)
