"""Decides who answers a completion request."""

import contextlib

from aiohttp import web

from proxy.http.bodies import Json
from proxy.http.errors import FAILURES
from proxy.http.schemas import CompletionRequest, ModelRequest
from proxy.routes.completions import plain, streamed
from proxy.routes.completions.completion import Completion
from proxy.routes.exchange import Exchange


async def completions(exchange: Exchange) -> web.StreamResponse:
    fields = (await exchange.body()).fields
    if not _is_ours(fields):
        return await exchange.relay(await _missing_bos(exchange, fields))
    request = await exchange.parse(CompletionRequest)
    completion = await Completion.prepare(exchange, request)
    return await (
        streamed.answer(exchange, completion) if request.stream else plain.answer(completion)
    )


def _is_ours(fields: Json) -> bool:
    def given(name: str) -> bool:
        return fields.get(name) is not None and fields[name] is not False

    if any(map(given, ("echo", "prompt_logprobs", "truncate_prompt_tokens", "return_token_ids"))):
        return True
    if fields.get("suffix") is not None or fields.get("add_special_tokens") is False:
        return True
    if fields.get("best_of") not in (None, 1):
        return True
    # Probabilities after sampling are llama-server's own dialect.
    return given("logprobs") and not fields.get("post_sampling_probs")


async def _missing_bos(exchange: Exchange, fields: Json) -> Json:
    """llama-server adds BOS to text only, and lm-eval sends ids."""

    def starts_with_id(prompt: object) -> bool:
        return isinstance(prompt, list) and bool(prompt) and type(prompt[0]) is int

    prompt = fields.get("prompt")
    if not isinstance(prompt, list) or exchange.state.upstream is None:
        return {}
    single = int in map(type, prompt)
    prompts = [prompt] if single else prompt
    bos = None
    if any(map(starts_with_id, prompts)):
        # This request does not need the scorer, so none of its troubles may stop it.
        with contextlib.suppress(*FAILURES):
            bos = (await exchange.bind(await exchange.parse(ModelRequest))).framing.bos
    if bos is None:
        return {}
    with_bos = [[bos, *p] if starts_with_id(p) and p[0] != bos else p for p in prompts]
    return {} if with_bos == prompts else {"prompt": with_bos[0] if single else with_bos}
