"""What the backend needs of a model, be it a file or a proxy."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, Protocol, TypeVar

from scorer.text.batches import Pair

T = TypeVar("T")
R = TypeVar("R")

Likelihood = tuple[float, bool]


class Generation(NamedTuple):
    prompt: str
    truncate: int  # the most tokens of the prompt that are kept
    fields: dict[str, Any]  # for llama-server


class Target(Protocol):
    longest_window: int
    chat_template: str | None
    special_tokens: dict[str, str | None]

    @property
    def fingerprint(self) -> str: ...

    def describe(self) -> dict[str, object]:
        """What the results record of the model."""

    def encode(self, text: str) -> list[int]: ...

    def decode(self, ids: list[int]) -> str: ...

    def score(self, pairs: Sequence[Pair], truncate: int) -> Iterator[tuple[int, Likelihood]]:
        """Each pair's index and answer, in any order."""

    def generate(self, generations: Sequence[Generation]) -> Iterator[str]: ...

    def close(self) -> None: ...


def concurrently(function: Callable[[T], R], items: Sequence[T], threads: int) -> Iterator[R]:
    """A few requests at a time, so that the server never waits for the next."""
    pool = ThreadPoolExecutor(threads)
    try:
        yield from pool.map(function, items)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
