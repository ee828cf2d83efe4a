"""Refuses a request that is past a limit, and names the setting."""

from proxy.config.settings import Limits
from proxy.http.errors import ApiError
from proxy.http.schemas import GeneratingRequest
from scorer.text.prompts import check_ids
from scorer.text.vocabulary import Vocabulary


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


def check_tokens(limits: Limits, tokens: int) -> None:
    if tokens > limits.queued_tokens:
        raise ApiError(
            400,
            f"the request holds {tokens} tokens or more, but limits.queued_tokens is "
            f"{limits.queued_tokens}; send fewer prompts at once",
        )


def check_reply(limits: Limits, tokens: int, top: int) -> None:
    if (entries := tokens * (top + 1)) > limits.reply_entries:
        raise ApiError(
            400,
            f"the reply would hold {entries} entries, but limits.reply_entries is "
            f"{limits.reply_entries}; ask for fewer prompts or alternatives at once",
            "logprobs",
        )
