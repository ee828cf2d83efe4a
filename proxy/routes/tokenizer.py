"""vLLM's tokenizer routes, which spare lm-eval a Hugging Face tokenizer."""

from aiohttp import web

from proxy.http.bodies import any_given
from proxy.http.errors import FAILURES, UpstreamError, as_api_error, json_response
from proxy.http.schemas import DetokenizeRequest, ModelRequest, TokenizeRequest
from proxy.routes.exchange import Exchange
from proxy.routes.rendering import Renderer
from scorer.text import prompts, templates

_VLLM_FIELDS = any_given("prompt", "messages")  # llama-server's own clients send `content`


async def tokenizer_info(exchange: Exchange) -> web.Response:
    binding = await exchange.bind(ModelRequest())
    vocabulary = binding.vocabulary
    return json_response(
        {
            "tokenizer_class": f"llama.cpp:{vocabulary.kind}",
            **templates.special_tokens_of(vocabulary),
            "chat_template": binding.served.props.chat_template or vocabulary.chat_template,
            "model_chat_template": binding.served.chat_template(vocabulary),
        }
    )


async def tokenize(exchange: Exchange) -> web.StreamResponse:
    fields = await exchange.routing_fields(_VLLM_FIELDS)
    if "content" in fields or not {"prompt", "messages"} & fields.keys():
        return await exchange.relay()
    exchange.reuse_admission()
    request = await exchange.parse(TokenizeRequest)
    binding = await exchange.bind(request)
    text = request.prompt
    if text is None:
        text = await Renderer(exchange, binding).as_served(request.chat)
    binding.framing.characters.check(len(text))
    ids = await binding.model.apply(prompts.encode_packed, text, binding.framing.bos)
    return json_response(
        {"tokens": ids, "count": len(ids), "max_model_len": binding.framing.max_length}
    )


async def detokenize(exchange: Exchange) -> web.StreamResponse:
    if "tokens" not in (await exchange.body()).fields:
        return await exchange.relay()
    exchange.reuse_admission()
    request = await exchange.parse(DetokenizeRequest)
    try:
        binding = await exchange.bind(request)
    except FAILURES as failure:
        error = as_api_error(failure, exchange.state.upstream is not None)
        if exchange.state.upstream and error.status != 400 and type(error) is not UpstreamError:
            return await exchange.relay()  # llama-server's own clients do not need our GGUF
        raise
    content, prompt = await binding.model.apply(
        prompts.decode, request.tokens, binding.framing.characters
    )
    return json_response({"content": content, "prompt": prompt})
