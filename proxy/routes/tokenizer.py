"""vLLM's tokenizer routes, which spare lm-eval a Hugging Face tokenizer."""

from aiohttp import web

from proxy.errors import ApiError, UpstreamError, json_response
from proxy.exchange import Exchange
from proxy.prompts import check_ids
from proxy.schemas import DetokenizeRequest, ModelRequest, TokenizeRequest


async def tokenizer_info(exchange: Exchange) -> web.Response:
    session = await exchange.open(ModelRequest())
    vocabulary = session.vocabulary
    return json_response(
        {
            "tokenizer_class": f"llama.cpp:{vocabulary.kind}",
            "bos_token": vocabulary.spelling(vocabulary.bos),
            "eos_token": vocabulary.spelling(vocabulary.eos),
            "pad_token": vocabulary.spelling(vocabulary.pad),
            "chat_template": session.serving.props.chat_template or vocabulary.chat_template,
        }
    )


async def tokenize(exchange: Exchange) -> web.StreamResponse:
    fields = (await exchange.body()).fields
    if "content" in fields or "prompt" not in fields:
        return await exchange.relay()
    request = await exchange.parse(TokenizeRequest)
    session = await exchange.open(request)
    (ids,) = await session.encode([request.prompt])
    if session.bos is not None and ids[:1] != [session.bos]:
        ids.insert(0, session.bos)
    return json_response({"tokens": ids, "count": len(ids), "max_model_len": session.context})


async def detokenize(exchange: Exchange) -> web.StreamResponse:
    if "tokens" not in (await exchange.body()).fields:
        return await exchange.relay()
    request = await exchange.parse(DetokenizeRequest)
    try:
        vocabulary = (await exchange.open(request)).vocabulary
    except ApiError as error:
        if exchange.service.upstream and error.status != 400 and type(error) is not UpstreamError:
            return await exchange.relay()  # llama-server's own clients do not need our GGUF
        raise
    check_ids(vocabulary, request.tokens, "tokens")
    content = b"".join(vocabulary.pieces[token] for token in request.tokens)
    return json_response(
        {
            "content": content.decode(errors="replace"),
            "prompt": vocabulary.prompt_text(request.tokens),
        }
    )
