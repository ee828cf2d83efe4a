"""What the routes, the library, lm-eval and compare know about the engine that scores for them.

`scorer.worker.local.LocalModel` runs libllama on this machine. `scorer.server.model.ServerModel`
scores on a llama-server, through its HTTP API.
"""

import contextlib
from collections.abc import Callable, Iterable
from typing import Concatenate, NamedTuple, ParamSpec, Protocol, TypeVar

import psutil

from scorer.errors import Unsupported
from scorer.identity import Adapter
from scorer.options import ScorerInfo
from scorer.text.prompts import Framing
from scorer.text.vocabulary import Tokenizer, Vocabulary
from scorer.work import OnPart, Scored, Trial, Work

P = ParamSpec("P")
T = TypeVar("T")


class Capabilities(NamedTuple):
    """Callers ask what an engine can do, and never which engine it is."""

    whole_rows: bool  # `Span.reader` is given the logits of the whole vocabulary
    repeatable: bool | None  # the same input gives the same bits; None until the weights load
    replicas: int = 1  # how many requests it can decode at the same time

    def require_whole_rows(self, option: str) -> None:
        if not self.whole_rows:
            raise Unsupported(
                f"{option} needs the logits of the whole vocabulary, which llama-server does not "
                "give; score the GGUF with the local engine",
                option,
            )


class Progress(NamedTuple):
    """The work of one step. The scoring process sends it after each, so it is also a heartbeat."""

    decoded: int
    decode_seconds: float
    cache_bytes: int


class Usage(NamedTuple):
    """What an engine holds at the moment."""

    is_running: bool = False  # it holds something that `close` must free
    is_unloaded: bool = False  # on purpose, so a health check must not load it again
    is_outdated: bool = False  # its llama-server runs another model now
    pids: tuple[int, ...] = ()  # of the processes that hold the weights
    cache_bytes: int = 0
    load_seconds: float | None = None  # of the latest load

    @property
    def memory(self) -> int:
        """Resident bytes, without GPU memory. Each process counts the mapped weights."""
        with contextlib.suppress(psutil.Error):
            return sum(psutil.Process(pid).memory_info().rss for pid in self.pids)
        return 0


class Model(Protocol):
    """One model with fixed settings. Whatever it needs is loaded on first use."""

    engine: str  # "local" or "server", to show to users
    path: str

    @property
    def info(self) -> ScorerInfo | None:
        """None until the weights have loaded once."""

    @property
    def capabilities(self) -> Capabilities: ...

    @property
    def usage(self) -> Usage: ...

    async def vocabulary(self) -> Vocabulary: ...

    def framing(self, vocabulary: Vocabulary) -> Framing: ...

    async def apply(
        self, rule: Callable[Concatenate[Tokenizer, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Tokenizes: calls a module-level function, such as `pairs.spans`, with the tokenizer."""

    async def score(self, work: Work | Trial, on_part: OnPart | None = None) -> list[Scored]:
        """`on_part` may get a span's result early, and may get it twice after a retry."""

    async def fingerprint(self, vocabulary: Vocabulary, adapters: Iterable[Adapter]) -> str:
        """Differs between any two models or settings that give different scores."""

    def effective_settings(self, vocabulary: Vocabulary) -> dict[str, object]:
        """The settings that the scores depend on."""

    async def load(self) -> ScorerInfo: ...

    async def unload(self) -> None:
        """Frees the weights and the KV cache until they are next needed."""

    async def close(self) -> None: ...

    def retire(self) -> None:
        """Closes as soon as the requests that still use this model are done."""

    def note_spare(self, is_spare: bool) -> None:
        """A model that a router has not used lately frees its tokenizer when that is idle."""
        return

    def note_server_sleep(self, is_asleep: bool) -> None:
        """A sleeping llama-server will need its GPU memory back, so a load must leave it free."""
        return
