"""Decides who answers a completion request."""

import contextlib
from array import array

from aiohttp import web

from proxy.http.bodies import Json, any_given, is_given
from proxy.http.errors import FAILURES
from proxy.http.schemas import CompletionRequest, ModelRequest
from proxy.routes import structured, unanswered
from proxy.routes.completions import plain, streamed
from proxy.routes.completions.completion import Completion
from proxy.routes.exchange import Exchange

_MAY_BE_OURS = any_given(
    *unanswered.SCORE_FIELDS,
    *structured.FIELDS,
    unanswered.ONLY_ON_CHAT,
    *("return_token_ids", "truncate_prompt_tokens", "suffix", "best_of"),
    also=r'"add_special_tokens"|"prompt"(?!\s*:\s*["{])',  # a prompt of ids may need a BOS
)


async def completions(exchange: Exchange) -> web.StreamResponse:
    fields = await exchange.routing_fields(_MAY_BE_OURS)
    await unanswered.refuse_chat_fields(exchange, fields)
    fields = await structured.translate(exchange, fields, is_chat=False)
    if not _is_ours(fields):
        return await exchange.relay(await _missing_bos(exchange, fields))
    if not (fields.get("echo") or unanswered.about_prompt(fields)):
        await exchange.drop_cut_characters()
    request = await exchange.parse(CompletionRequest)
    completion = await Completion.prepare(exchange, request)
    answer = streamed.answer if request.stream else plain.answer
    return await answer(exchange, completion)


async def completions_without_v1(exchange: Exchange) -> web.StreamResponse:
    """llama-server's native route, where an OpenAI client lands if its base URL lacks /v1."""
    fields = await exchange.routing_fields(_MAY_BE_OURS)
    await unanswered.refuse_chat_fields(exchange, fields)
    is_sdk = "OpenAI/" in exchange.request.headers.get("User-Agent", "")
    is_constrained = any(map(fields.get, structured.FIELDS))
    if not (unanswered.by_native_route(fields) or (is_sdk and _is_ours(fields)) or is_constrained):
        return await exchange.relay()
    exchange.redirect("/v1/completions")
    return await completions(exchange)


def _is_ours(fields: Json) -> bool:
    if any(fields.get(name) for name in ("echo", "return_token_ids", "logprob_token_ids")):
        return True
    if unanswered.about_prompt(fields) or is_given(fields, "truncate_prompt_tokens"):
        return True
    if fields.get("suffix") not in (None, False) or fields.get("add_special_tokens") == 0:
        return True
    if is_given(fields, "best_of") and fields["best_of"] != 1:
        return True
    # post_sampling_probs asks for llama-server's own kind of probabilities, so it passes through.
    wants_scores = is_given(fields, "logprobs") or fields.get("top_logprobs")
    return bool(wants_scores) and not fields.get("post_sampling_probs")


async def _missing_bos(exchange: Exchange, fields: Json) -> Json:
    """llama-server adds BOS to text only, and lm-eval sends ids."""

    def starts_with_id(prompt: object) -> bool:
        return isinstance(prompt, list | array) and bool(prompt) and type(prompt[0]) is int

    prompt = fields.get("prompt")
    if not isinstance(prompt, list | array) or exchange.state.upstream is None:
        return {}
    single = int in map(type, prompt)
    prompts = [prompt] if single else prompt
    bos = None
    if any(map(starts_with_id, prompts)):
        # The request only generates, so it must not fail if our copy of the model does.
        with contextlib.suppress(*FAILURES):
            bos = (await exchange.bind(await exchange.parse(ModelRequest))).framing.bos
    if bos is None:
        return {}
    lacking = [ids for ids in prompts if starts_with_id(ids) and ids[0] != bos]
    for ids in lacking:
        ids.insert(0, bos)
    return {"prompt": prompt} if lacking else {}
