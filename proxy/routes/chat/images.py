"""`prompt_logprobs` for a chat with images. The list has an entry for each position."""

from collections.abc import Iterator
from itertools import groupby

import orjson

from proxy.models.binding import Binding
from proxy.replies import logprobs
from proxy.replies.logprobs import Columns, ScoredPrompt
from scorer.errors import InputError
from scorer.text.prompts import Prompt
from scorer.work import Span


async def prompt_logprobs(binding: Binding, prompt: Prompt, top: int) -> orjson.Fragment:
    """Null at an image's positions, and at the token after it, whose logits no engine gives."""
    ids, first_image = prompt.ids, len(binding.vocabulary)
    runs = groupby(range(len(ids)), lambda place: ids[place] < first_image)
    texts = [run for is_text, places in runs if is_text and len(run := [*places]) > 1]
    if not texts or texts[-1][-1] != len(ids) - 1:
        raise InputError("to be scored, a prompt must go on after its last image", "messages")
    spans = [Span.of(ids[: text[-1] + 1], text[0] + 1) for text in texts]
    results = await binding.score(spans, top)

    def parts() -> Iterator[Columns]:
        position = prompt.added
        for text, result in zip(texts, results, strict=True):
            start, added = text[0] + result.added_positions, 0 if text[0] else prompt.added
            own = Prompt(ids[text[0] : text[-1] + 1], added)
            yield {"rows": [None] * (start - position)}
            for rows in ScoredPrompt(binding.vocabulary, own, result).rows(top):
                yield {"rows": rows}
            position = start + len(text)

    return (await logprobs.joined(parts()))["rows"]
