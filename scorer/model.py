"""What the routes, the library, lm-eval and the commands know about the engine that scores.

There are three: `LocalModel` runs libllama on this machine, `ServerModel` scores on a llama-server
through its HTTP API, and `OriginalModel` runs Transformers.
"""

from collections.abc import Callable, Iterable
from typing import Concatenate, NamedTuple, ParamSpec, Protocol, TypeVar

from scorer.errors import Unsupported
from scorer.identity import Adapter
from scorer.options import ScorerInfo
from scorer.text.prompts import Framing
from scorer.text.vocabulary import Tokenizer, Vocabulary
from scorer.work import OnPart, Sampling, Scored, Trial, Work

P = ParamSpec("P")
T = TypeVar("T")


class Description(NamedTuple):
    """Callers ask what an engine can do, and never which engine it is."""

    engine: str  # only to show to users
    path: str
    info: ScorerInfo | None  # None until the weights have loaded once
    whole_rows: bool  # `Span.reader` is given the logits of the whole vocabulary
    replicas: int = 1  # how many requests it can decode at the same time
    package: str | None = None  # the Python package that computes the scores, if one does

    @property
    def repeatable(self) -> bool | None:
        return self.info.repeatable if self.info else None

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


class Model(Protocol):
    """One model with fixed settings. Whatever it needs is loaded on first use."""

    def describe(self) -> Description: ...

    async def vocabulary(self) -> Vocabulary: ...

    def framing(self, vocabulary: Vocabulary) -> Framing: ...

    def effective_settings(self, vocabulary: Vocabulary) -> dict[str, object]:
        """The settings that the scores depend on."""

    async def fingerprint(self, vocabulary: Vocabulary, adapters: Iterable[Adapter]) -> str:
        """Differs between any two models or settings that give different scores."""

    async def apply(
        self, rule: Callable[Concatenate[Tokenizer, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Tokenizes: calls a module-level function, such as `pairs.spans`, with the tokenizer."""

    async def score(self, work: Work | Trial, on_part: OnPart | None = None) -> list[Scored]:
        """`on_part` may get a span's result early, and may get it twice after a retry."""

    async def sample(self, sample: Sampling, on_tokens: Callable[[int], object]) -> list[list[int]]:
        """The seed is fixed."""
        raise Unsupported("a llama-server cannot sample a text to measure on")

    async def projector(self) -> str:
        """Names what scores after an image also depend on. Raises if the model cannot see."""
        raise Unsupported("this engine cannot score a prompt with an image", "messages")

    async def load(self) -> ScorerInfo: ...

    async def close(self) -> None:
        """Frees the weights and the caches. A later call loads them again."""
