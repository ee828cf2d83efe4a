"""Proves on the live server that our requests give raw scores, and finds out what it can do."""

import logging
import math
import random
import statistics
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from scorer.errors import Unsupported
from scorer.server.forcing import LONGEST_RUN, Forcer, KnownRow, is_whole_text

log = logging.getLogger(__name__)

TOP = 20  # alternatives in every request; a rank beyond them is unknown
_RUN = 12
# Where prompts are nearly free, copies of one would still evict each other from the KV cache.
_DEAREST_STEP = 4
_TRIES = 3  # on a busy server, another client may take the slot between two of our requests
# In nats. A sampler or a bias that leaked into the scores would move them by hundreds, and another
# model by several. Rounding moves them by a few tenths at worst, with a 4-bit KV cache.
_SAME = 1.0


class Abilities(NamedTuple):
    longest_run: int
    reuses_kv: bool  # False if it cannot go back a token, as with a recurrent state
    step_cost: float  # the time of a generation step, in prompt tokens
    has_adapters: bool = False

    @property
    def needs_chain(self) -> bool:
        return self.has_adapters or not self.reuses_kv


async def check(forcer: Forcer, sample: list[int], n_ctx: int) -> Abilities:
    for _ in range(_TRIES):
        if (abilities := await _try(forcer, sample, n_ctx)).reuses_kv:
            break
    if abilities.longest_run == 1:
        log.warning(
            "llama-server does not report the scores of a run of tokens, as with speculative "
            "decoding in older builds, so each token takes a request of its own"
        )
    return abilities


async def _try(forcer: Forcer, sample: list[int], n_ctx: int) -> Abilities:
    forcer = replace(forcer, fields=forcer.fields | {"cache_prompt": True})
    # A new prompt each time: build 9222 aborts if a recurrent model's cached prompt comes again.
    prompt = (random.choices(sample, k=6) + sample)[: n_ctx - _RUN - 2]
    ordinary = (token for token in sample if is_whole_text(forcer.pieces[token]))
    run = list(dict.fromkeys(ordinary))[:_RUN]
    rows = [KnownRow() for _ in run]
    timings = await forcer.force(np.array(prompt), run, rows, TOP)
    follows = all(row.top for row in rows)
    forcer.fields["cache_prompt"] = timings["predicted_n"] == len(run)

    # One position of the run is read again, with another token forced there.
    place = 2 if follows else 0
    earlier, again = np.array(prompt + run[:place]), KnownRow()
    cached = (await forcer.force(earlier, [forcer.anchor], [again], TOP)).get("cache_n", 0)
    if not (again.top and rows[place].top):
        raise _refusal("it gives no log-probabilities")
    if not is_same(rows[place], again):
        raise _refusal("its log-probabilities depend on the sampling settings")
    if cached < len(earlier) - 1:
        forcer.fields["cache_prompt"] = False
    await _check_odds(forcer, earlier.tolist(), again)

    step = timings["predicted_ms"] / timings["predicted_n"]
    token = timings["prompt_ms"] / timings["prompt_n"]
    step_cost = min(step / max(token, 1e-6), _DEAREST_STEP)
    return Abilities(LONGEST_RUN if follows else 1, forcer.fields["cache_prompt"], step_cost)


async def _check_odds(forcer: Forcer, prompt: Sequence[int], row: KnownRow) -> None:
    """Hides the end of the top, and gets those scores again by their odds."""
    listed = [item for item in row.top.items() if row.logprob(item[0]) is not None]
    shown, hidden = (
        KnownRow(dict(listed[:-5] or listed[:1]), dict(row.others)),
        dict(listed[1:][-5:]),
    )
    await forcer.by_odds(np.array(prompt), list(hidden), shown)
    errors = [abs(shown.others[t] - value) for t, value in hidden.items() if t in shown.others]
    if errors and statistics.median(errors) > _SAME:
        raise _refusal("its probabilities after sampling do not follow from the raw ones")


def is_same(first: KnownRow, second: KnownRow) -> bool:
    """Whether two readings of one position agree, up to rounding."""
    compared = list(first.top.items())[: TOP // 2]
    lowest = min(second.top.values(), default=-math.inf)
    errors = [abs(second.top.get(token, lowest) - value) for token, value in compared]
    is_listed = [token in second.top for token, _ in compared]
    return sum(is_listed) > len(compared) / 2 and statistics.median(errors) < _SAME


def _refusal(cause: str) -> Unsupported:
    return Unsupported(f"this llama-server cannot score: {cause}. Try another build of it")
