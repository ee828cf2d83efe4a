"""Lays out a fill-in-the-middle prompt, in the order of llama-server's /infill."""

from collections.abc import Sequence
from typing import NamedTuple

from scorer.errors import TooLong, about_item
from scorer.text import cuts
from scorer.text.prompts import Framing, Prompt, Source, check_sources, encode_parts, kept_text
from scorer.text.vocabulary import FimTokens, Tokenizer


class FimLayout(NamedTuple):
    tokens: FimTokens
    suffix_first: bool


class ExtraFile(NamedTuple):
    name: str
    text: str


class Infill(NamedTuple):
    """What a fill-in-the-middle prompt needs besides the prefix."""

    layout: FimLayout
    suffix: str
    files: Sequence[ExtraFile] = ()


def prepare(
    tokenizer: Tokenizer,
    framing: Framing,
    prefixes: list[list[Source]],
    infill: Infill,
    reserved: int,
    field: str,
) -> list[Prompt]:
    """For each prefix, the prompt up to and including MID."""
    texts = [infill.suffix, *(file.text for file in infill.files)]
    check_sources(tokenizer.vocabulary, framing, texts, field)

    def encode(parts: Sequence[Source]) -> list[int]:
        """Special tokens are not parsed, so that marker text in code stays text."""
        return encode_parts(tokenizer, framing, parts, field, parse_special=False)

    repository = encode(_repository(infill.layout.tokens, infill.files))
    near = kept_text(tokenizer, framing, infill.suffix, parse_special=False, side=cuts.head)
    suffix = tokenizer.encode(near, False)
    room, truncate = framing.max_length - reserved, framing.truncate
    limit = None if truncate is None else room if truncate < 0 else min(truncate, room)
    prompts, total = [], 0
    for index, prefix in enumerate(prefixes):
        with about_item(index if len(prefixes) > 1 else None):
            check_sources(tokenizer.vocabulary, framing, prefix, field)
            sections = _Sections(repository, encode(prefix), suffix)
            ids = _lay_out(sections, infill.layout, framing.bos, limit)
            if len(ids) > room:
                raise TooLong.of(len(ids) + reserved, framing.max_length, field)
        framing.tokens.check(total := total + len(ids))
        prompts.append(Prompt(ids))
        if limit is not None:
            whole = _lay_out(sections, infill.layout, framing.bos, None)
            prompts[-1].truncated = len(ids) < len(whole)
    return prompts


class _Sections(NamedTuple):
    repository: list[int]
    prefix: list[int]
    suffix: list[int]


def _repository(tokens: FimTokens, files: Sequence[ExtraFile]) -> list[Source]:
    # The two placeholder names are /infill's own.
    parts: list[Source] = [] if tokens.rep is None else [[tokens.rep], "myproject\n"]
    if tokens.sep is None:
        return parts + [part for file in files for part in ("\n\n--- snippet ---\n\n", file.text)]
    for file in files:
        parts += [[tokens.sep], file.name + "\n", file.text]
    return [*parts, [tokens.sep], "filename\n"]


def _last(tokens: list[int], count: int) -> list[int]:
    return tokens[max(len(tokens) - count, 0) :]


def _lay_out(
    sections: _Sections, layout: FimLayout, bos: int | None, limit: int | None
) -> list[int]:
    """With a limit, the text nearest the cursor is kept."""
    tokens = layout.tokens
    assert tokens.pre is not None and tokens.suf is not None and tokens.mid is not None
    repository, prefix, suffix = sections
    start = [] if bos is None else [bos]
    if limit is not None:
        room = max(limit - len(start) - 3, 0)
        # Three parts of prefix to one of suffix; each may use what the other leaves.
        suffix = suffix[: max(room // 4, room - len(prefix))]
        prefix = _last(prefix, room - len(suffix))
        repository = _last(repository, room - len(suffix) - len(prefix))
    sides = [tokens.pre, *prefix], [tokens.suf, *suffix]
    first, second = reversed(sides) if layout.suffix_first else sides
    return [*repository, *start, *first, *second, tokens.mid]
