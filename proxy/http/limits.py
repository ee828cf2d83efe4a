"""Refuses a request that is past a limit, and names the setting."""

from proxy.config.settings import Limits
from proxy.http.errors import ApiError
from proxy.http.schemas import GeneratingRequest
from scorer.text.prompts import Quota, check_ids
from scorer.text.vocabulary import Vocabulary

_ASK_FOR_LESS = "ask for fewer prompts or alternatives at once"


def check(limits: Limits, setting: str, amount: int | None, param: str) -> None:
    limit: int = getattr(limits, setting)
    if amount is not None and amount > limit:
        message = f"{param} asks for {amount}, but limits.{setting} is {limit}"
        raise ApiError(400, message, param)


def check_scores(limits: Limits, request: GeneratingRequest, vocabulary: Vocabulary) -> None:
    """The fields whose size or range depends on the vocabulary."""
    check(limits, "logprobs", request.prompt_top(len(vocabulary)), "prompt_logprobs")
    check(limits, "logprobs", len(request.logprob_token_ids), "logprob_token_ids")
    check_ids(vocabulary, request.logprob_token_ids, "logprob_token_ids")


def tokens(limits: Limits) -> Quota:
    return Quota(
        limits.queued_tokens,
        "the request holds {} tokens or more, but limits.queued_tokens is "
        f"{limits.queued_tokens}; send fewer prompts at once",
    )


def echoed_tokens(limits: Limits, copies: int, top: int) -> Quota:
    """A limit on echoed prompts, so that an oversized reply is refused while tokenizing."""
    in_reply = Quota(
        limits.reply_entries // (copies * (top + 1)),
        "the reply would list {} prompt tokens or more, which with their alternatives is past "
        f"limits.reply_entries, {limits.reply_entries}; {_ASK_FOR_LESS}",
    )
    return min(tokens(limits), in_reply)


def characters(limits: Limits) -> Quota:
    return Quota(
        limits.text_length,
        f"a text has {{}} characters, but limits.text_length is {limits.text_length}; "
        "send it in parts",
    )


def check_reply(limits: Limits, tokens: int, top: int) -> None:
    if (entries := tokens * (top + 1)) > limits.reply_entries:
        raise ApiError(
            400,
            f"the reply would hold {entries} entries, but limits.reply_entries is "
            f"{limits.reply_entries}; {_ASK_FOR_LESS}",
            "logprobs",
        )
