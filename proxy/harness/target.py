"""What the two targets share: `LocalTarget` is a file, and `RemoteTarget` a proxy."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

from scorer import InputError
from scorer.server.discovery import require_no_grammar
from scorer.server.forcing import NEUTRAL

T = TypeVar("T")
R = TypeVar("R")

Likelihood = tuple[float, bool]  # a continuation's log-probability, and whether it is greedy


class Generation(NamedTuple):
    prompt: str
    truncate: int  # the most tokens of the prompt that are kept
    fields: dict[str, Any]  # for llama-server
    stop_ids: frozenset[int] = frozenset()  # llama-server has no such field, so we cut its reply
    think_end: str | None = None

    def answer(self, text: str, hit_limit: bool) -> str:
        """A reply that is cut off while it thinks has no answer."""
        return "" if hit_limit and self.think_end and self.think_end not in text else text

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


def require_free_generation(ask: Callable[[str, dict[str, Any]], Any]) -> None:
    """A grammar on llama-server's command line would shape every answer."""
    require_no_grammar(ask("/completion", NEUTRAL | {"prompt": "a", "n_predict": 0}))


def too_short(context: int, trained: int) -> InputError:
    return InputError(
        f"a prompt does not fit in the server's context of {context} tokens, though the model "
        f"takes {trained}. Give llama-server a larger -c, or set a maximum length (lm-eval's "
        "max_length) to cut prompts from the left"
    )
