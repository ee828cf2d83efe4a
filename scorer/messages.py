"""What the proxy and its child processes say to each other."""

import os
import pickle
import struct
from dataclasses import dataclass
from typing import NamedTuple

from scorer.scores import Ids, Scores

HEADER = struct.Struct("!Q")


def frame(message: object) -> bytes:
    # Pickle is safe here: both ends are ours, on a socket pair that nobody else holds.
    payload = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return HEADER.pack(len(payload)) + payload


class Call(NamedTuple):
    id: int
    command: object


class Cancel(NamedTuple):
    id: int


class Reply(NamedTuple):
    """The result of a call, or the `ScorerError` that it ended in. Id 0 answers the options."""

    id: int
    value: object


class Progress(NamedTuple):
    """Sent after every step, so it is also the scorer's sign of life."""

    decoded: int
    decode_seconds: float
    cache_bytes: int


class FileVersion(NamedTuple):
    """Tells a file from another one that later stands at the same path."""

    path: str
    inode: int
    size: int
    modified: int

    @classmethod
    def of(cls, path: str) -> "FileVersion":
        stat = os.stat(path)
        return cls(path, stat.st_ino, stat.st_size, stat.st_mtime_ns)

    def is_current(self) -> bool:
        try:
            return self == FileVersion.of(self.path)
        except OSError:
            return False


class Adapter(NamedTuple):
    file: FileVersion
    scale: float


@dataclass(frozen=True)
class Rope:
    """Overrides of the GGUF's RoPE values; None keeps the file's."""

    scaling: str | None = None
    freq_base: float | None = None
    freq_scale: float | None = None
    yarn_orig_ctx: int | None = None


@dataclass(frozen=True)
class ScorerOptions:
    file: FileVersion
    threads: int
    gpu_layers: int | None = None
    repack: bool = True
    fast: bool = False
    batch_size: int = 512
    initial_context: int = 4096
    served_context: int | None = None  # llama-server's; None stands for the trained one
    cache_size: int = 2**31
    rope: Rope = Rope()


@dataclass(frozen=True)
class ScorerInfo:
    """What a scorer reports once it has loaded."""

    parameters: int
    tensor_bytes: int
    rope_freq_base: float | None
    repeatable: bool
    warnings: tuple[str, ...]


class Draws(NamedTuple):
    """Samples of the token after a span: one for each uniform number in [0, 1)."""

    temperature: float
    uniforms: tuple[float, ...]


class Span(NamedTuple):
    """Tokens, of which those from index `first` (at least 1) on are to be scored."""

    tokens: Ids
    first: int
    draws: Draws | None = None


@dataclass(frozen=True)
class Work:
    """A scoring command. Its result is one `Scored` for each span."""

    spans: list[Span]
    top: int = 0
    use_cache: bool = True
    adapters: tuple[Adapter, ...] = ()
    counted: bool = True  # the proxy's own checks stay out of `tokens_decoded`


class Trial(NamedTuple):
    """Short work to be done under other RoPE values, in a context of its own."""

    work: Work
    rope: Rope


class Scored(NamedTuple):
    scores: Scores
    drawn: Scores
    cached_tokens: int


class Encode(NamedTuple):
    """A tokenizer command. Its result is a list of ids for each text."""

    texts: list[str]
    parse_special: bool = True
