"""Scores the generated tokens for which llama-server gave no real entry."""

from collections.abc import Awaitable, Callable

from proxy.http import limits
from proxy.models.binding import Binding
from scorer.scores import Entry
from scorer.text.prompts import Prompt


async def fill_gaps(
    binding: Binding, entries: list[Entry], top: int, preceding: Callable[[], Awaitable[list[int]]]
) -> list[Entry]:
    """Asks the scorer for the scores that are missing. `preceding` gives the earlier ids."""
    if all(entry.logprob is not None for entry in entries):
        return entries
    before = await preceding()
    # After a context shift the model saw tokens that we cannot know, so those stay unscored.
    reach = entries[: max(binding.framing.max_length - len(before), 0)]
    gaps = [index for index, entry in enumerate(reach) if entry.logprob is None]
    if not gaps:
        return entries
    ids = before + [entry.token for entry in entries[: gaps[-1] + 1]]
    limits.check(binding.queue.limits, "logprobs", top, "top_logprobs")
    limits.check_reply(binding.queue.limits, gaps[-1] + 1 - gaps[0], top)
    (result,) = await binding.score([Prompt(ids).span(len(before) + gaps[0])], top)
    scored, filled = result.scores.entries(), list(entries)
    for index in gaps:
        filled[index] = scored[index - gaps[0]]
    return filled
