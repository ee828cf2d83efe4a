"""A model's tokens as plain data, so that any process can spell them without libllama."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, Protocol

from scorer.options import KvOverride


class FimTokens(NamedTuple):
    pre: int | None = None
    suf: int | None = None
    mid: int | None = None
    pad: int | None = None
    rep: int | None = None
    sep: int | None = None

    def missing(self) -> list[str]:
        return [role for role in ("pre", "suf", "mid") if getattr(self, role) is None]

    def end_tokens(self) -> list[int]:
        return [token for token in (self.pad, self.rep, self.sep) if token is not None]


class LongRope(NamedTuple):
    """Phi-3.5 and Phi-4-mini have two sets of RoPE factors, for contexts up to and past a size."""

    key: str  # of that size, in the GGUF
    switch: int

    def forced(self, side: str) -> KvOverride:
        """An override that makes libllama use these factors, short or long, at any size."""
        return KvOverride(self.key, 2**31 - 1 if side == "short" else 1)


@dataclass
class Vocabulary:
    kind: str
    pieces: list[bytes]  # with special tokens spelled out
    control: frozenset[int]  # generated text leaves these out
    special: frozenset[int]
    fallback_bytes: frozenset[int]
    end_tokens: frozenset[int]  # generation stops at these
    bos: int | None
    eos: int | None
    pad: int | None
    asks_for_bos: bool
    adds_space: bool  # SentencePiece's, at the start and after each special token
    fim: FimTokens
    chat_template: str | None
    trained_context: int
    longrope: LongRope | None
    suppressed: tuple[int, ...]  # llama-server never draws these
    is_recurrent: bool = False  # has a recurrent layer, whose state cannot be rolled back
    asks_for_eos: bool = False  # llama-server then ends each prompt with EOS, which we never do
    lacks_pre_tokenizer: bool = False  # so llama-server, which we follow, guesses how to split text
    repairs: tuple[str, ...] = ()  # the `override_kv` entries that mended the GGUF's tokenizer
    keys: list[str] = field(init=False)  # a distinct string for each id
    longest_piece: int = field(init=False)

    def __post_init__(self) -> None:
        self.longest_piece = max(map(len, self.pieces))
        self.keys = [""] * len(self.pieces)
        taken = {""}
        # Where a word piece and a fallback byte spell the same, the word piece keeps the text.
        for token in sorted(range(len(self.pieces)), key=self.fallback_bytes.__contains__):
            key = self._text(token)
            if key in taken:
                spelled = "".join(f"\\x{byte:02x}" for byte in self.pieces[token])
                key = f"bytes:{spelled}" if spelled else ""
            if key in taken:
                key = f"token_id:{token}"
            self.keys[token] = key
            taken.add(key)

    def __len__(self) -> int:
        return len(self.pieces)

    @property
    def start(self) -> int | None:
        """What stands before a text that has no context."""
        return self.eos if self.bos is None else self.bos

    @cached_property
    def tokens_by_piece(self) -> dict[bytes, tuple[int, ...]]:
        found: dict[bytes, tuple[int, ...]] = {}
        for token, piece in enumerate(self.pieces):
            found[piece] = (*found.get(piece, ()), token)
        return found

    def _text(self, token: int) -> str:
        """The piece as text. Empty if it is not valid UTF-8, or looks like another kind of key."""
        text = self.pieces[token].decode(errors="ignore")
        is_whole = text.encode() == self.pieces[token]
        return text if is_whole and not text.startswith(("bytes:", "token_id:")) else ""

    def spelling(self, token: int | None) -> str | None:
        return None if token is None else self.pieces[token].decode(errors="replace")

    def prompt_pieces(self, tokens: Iterable[int]) -> list[bytes]:
        """The bytes that each token stands for in the text it was made from."""
        if not self.adds_space:
            return [self.pieces[token] for token in tokens]
        pieces, at_start = [], True
        for token in tokens:
            piece, special = self.pieces[token], token in self.special
            pieces.append(piece.removeprefix(b" ") if at_start and not special else piece)
            at_start = special
        return pieces

    def prompt_text(self, tokens: Iterable[int]) -> str:
        """The inverse of tokenizing."""
        return b"".join(self.prompt_pieces(tokens)).decode(errors="replace")

    def generated_piece(self, token: int) -> bytes:
        return b"" if token in self.control else self.pieces[token]


class Tokenizer(Protocol):
    vocabulary: Vocabulary

    def encode(self, text: str, parse_special: bool = True) -> list[int]:
        """Ids with no BOS or EOS added."""
