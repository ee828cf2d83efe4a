"""Lays out a fill-in-the-middle prompt, in the order of llama-server's /infill."""

from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple

# Tokenizes texts without parsing special tokens, so that marker text in code stays text.
Encoder = Callable[[list[str]], Awaitable[list[list[int]]]]
Source = str | list[int]


class FimTokens(NamedTuple):
    pre: int | None = None
    suf: int | None = None
    mid: int | None = None
    pad: int | None = None
    rep: int | None = None
    sep: int | None = None

    def missing(self) -> list[str]:
        return [role for role in ("pre", "suf", "mid") if getattr(self, role) is None]

    def enders(self) -> list[int]:
        return [token for token in (self.pad, self.rep, self.sep) if token is not None]


class ExtraFile(NamedTuple):
    name: str
    text: str


class Infill(NamedTuple):
    prefix: Sequence[Source]
    suffix: str
    files: Sequence[ExtraFile] = ()


class Layout(NamedTuple):
    tokens: FimTokens
    suffix_first: bool
    bos: int | None


def _repository(tokens: FimTokens, files: Sequence[ExtraFile]) -> list[Source]:
    # The two placeholder names are /infill's own.
    parts: list[Source] = [] if tokens.rep is None else [[tokens.rep], "myproject\n"]
    if tokens.sep is None:
        return parts + [part for file in files for part in ("\n\n--- snippet ---\n\n", file.text)]
    for file in files:
        parts += [[tokens.sep], file.name + "\n", file.text]
    return [*parts, [tokens.sep], "filename\n"]


async def _joined(parts: Sequence[Source], encode: Encoder) -> list[int]:
    encoded = iter(await encode([part for part in parts if isinstance(part, str)]))
    return [token for part in parts for token in (next(encoded) if isinstance(part, str) else part)]


def _last(tokens: list[int], count: int) -> list[int]:
    return tokens[max(len(tokens) - count, 0) :]


async def lay_out(infill: Infill, layout: Layout, encode: Encoder, limit: int | None) -> list[int]:
    """The prompt up to and including MID. With a limit, the text nearest the cursor is kept."""
    tokens = layout.tokens
    assert tokens.pre is not None and tokens.suf is not None and tokens.mid is not None
    repository = await _joined(_repository(tokens, infill.files), encode)
    prefix = await _joined(infill.prefix, encode)
    suffix = await _joined([infill.suffix], encode)
    bos = [] if layout.bos is None else [layout.bos]
    if limit is not None:
        room = max(limit - len(bos) - 3, 0)
        # Three parts of prefix to one of suffix; each may use what the other leaves.
        suffix = suffix[: max(room // 4, room - len(prefix))]
        prefix = _last(prefix, room - len(suffix))
        repository = _last(repository, room - len(suffix) - len(prefix))
    halves = [tokens.pre, *prefix], [tokens.suf, *suffix]
    first, second = reversed(halves) if layout.suffix_first else halves
    return [*repository, *bos, *first, *second, tokens.mid]
