"""Fill-in-the-middle prompts, for generating and for scoring."""

from multidict import CIMultiDict

from proxy import prompts
from proxy.errors import ApiError, too_long
from proxy.prompts import Prompt
from proxy.session import Session
from scorer import fim

FALLBACK_HEADER = "X-Scoreproxy-Fim"


def applies(session: Session, suffix: str | None, reply_headers: CIMultiDict[str]) -> bool:
    """False where the prefix is to be completed alone."""
    if suffix is None:
        return False
    settings = session.settings.fim
    missing = session.serving.fim_tokens(session.vocabulary).missing()
    if not (missing and suffix):
        return not missing
    if settings.fallback == "drop_suffix":
        reply_headers[FALLBACK_HEADER] = "suffix-dropped"
        return False
    cause = (
        f"the model lacks the fill-in-the-middle tokens {', '.join(missing).upper()} "
        "(fim.tokens can name them)"
        if settings.enabled
        else "fill-in-the-middle is turned off (fim.enabled)"
    )
    message = f"{cause}; with fim.fallback: drop_suffix, the prefix is completed alone"
    raise ApiError(501, message, "suffix")


async def prepare(
    session: Session, infill: fim.Infill, reserved: int, cut: int | None, param: str
) -> Prompt:
    serving, vocabulary = session.serving, session.vocabulary
    texts = [infill.suffix, *(file.text for file in infill.files)]
    prompts.check_sources(session, [*infill.prefix, *texts], cut, param)
    suffix_first = await serving.suffix_first(session.caller, vocabulary)
    layout = fim.Layout(serving.fim_tokens(vocabulary), suffix_first, session.bos)
    room = session.context - reserved
    limit = None if cut is None else room if cut < 0 else min(cut, room)
    ids = await fim.lay_out(infill, layout, lambda texts: session.encode(texts, False), limit)
    if len(ids) > room:
        raise too_long(len(ids) + reserved, session.context, param)
    return Prompt(ids)
