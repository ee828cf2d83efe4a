"""What the label routes share: limits, errors that name an item, and the scoring itself."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from proxy.http import limits
from proxy.http.bodies import Json
from proxy.http.errors import ApiError, as_api_error
from proxy.http.pacing import paced
from proxy.models.binding import Binding
from proxy.routes.exchange import Exchange
from scorer.errors import InputError, TooLong
from scorer.text import labels
from scorer.text.labels import Answer, Plan

_OWN_FIELDS = ("query", "state", "labels", "chat_template_kwargs")


def check_size(exchange: Exchange, field: str, items: int, labels_each: int) -> None:
    bounds = exchange.state.settings.limits
    limits.check(bounds, "prompts", items, field)
    limits.check_reply(bounds, items, labels_each - 1)


@contextmanager
def naming(
    exchange: Exchange, field: str, keys: Sequence[str] = (), cure: str = ""
) -> Iterator[None]:
    """Words an error about an item as one about `field.INDEX`, or `field.KEY`.

    `cure` is added for an item that is too long.
    """
    try:
        yield
    except InputError as error:
        if isinstance(error, TooLong):
            error.truncation_helps, error.reason = False, error.reason + cure
        index, error.item = error.item, None
        place = error.field if error.field in _OWN_FIELDS else field
        if index is not None and error.field != "labels":
            place = f"{field}.{keys[index][:100] if keys else index}"
        message = as_api_error(error, exchange.state.upstream is not None)
        raise ApiError(400, f"{place}: {message}", place) from None


async def answer(binding: Binding, plans: Sequence[Plan]) -> list[Answer]:
    results = await binding.score(labels.spans_of(plans), top=1, bulk=True)
    return [one async for one in paced(labels.answers(plans, results))]


def usage(plans: Sequence[Plan], answers: Sequence[Answer] = ()) -> Json:
    tokens = sum(plan.prompt_tokens for plan in plans) + sum(a.added_positions for a in answers)
    return {"prompt_tokens": tokens, "completion_tokens": 0, "total_tokens": tokens}
