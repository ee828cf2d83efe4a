"""What the two targets share: `LocalTarget` is a file, and `RemoteTarget` a proxy."""

import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")
R = TypeVar("R")

Likelihood = tuple[float, bool]  # a continuation's log-probability, and whether it is greedy


class Generation(NamedTuple):
    prompt: str
    truncate: int  # the most tokens of the prompt that are kept
    fields: dict[str, Any]  # for llama-server
    stop_ids: frozenset[int] = frozenset()  # llama-server has no such field, so we cut its reply

    def cut(self, text: str, tokens: Sequence[int], offsets: Sequence[int]) -> str:
        """The text before the first stop token. `offsets` says where each token starts in it."""
        stops = (at for token, at in zip(tokens, offsets, strict=True) if token in self.stop_ids)
        return text[: next(stops, None)]


def concurrently(function: Callable[[T], R], items: Sequence[T], threads: int) -> Iterator[R]:
    """Keeps a few requests in flight, so that the server is never idle. Results keep the order."""
    pool = ThreadPoolExecutor(threads)
    try:
        yield from pool.map(function, items)
    finally:  # on Ctrl-C or an error, do not wait for the requests in flight
        pool.shutdown(wait=False, cancel_futures=True)


@functools.cache
def warning_once(log: logging.Logger, message: str) -> None:
    log.warning(message)
