"""Decides who answers a chat request, and merges the prompt's scores into the reply."""

from aiohttp import web

from proxy import limits, prompts
from proxy.bodies import Json
from proxy.errors import ApiError, json_response
from proxy.exchange import Exchange
from proxy.generation.generator import Generator
from proxy.generation.sample import Sample
from proxy.prompts import Prompt
from proxy.replies import envelope
from proxy.replies.logprobs import ScoredPrompt
from proxy.routes.chat import completing
from proxy.routes.chat.conversation import Conversation
from proxy.schemas import ChatRequest
from proxy.tasks import both, together


async def chat(exchange: Exchange) -> web.StreamResponse:
    fields = (await exchange.body()).fields
    about_prompt = any(
        fields.get(name) is not None for name in ("prompt_logprobs", "truncate_prompt_tokens")
    )
    wants_scores = fields.get("logprobs") is True and not fields.get("post_sampling_probs")
    about_tokens = (wants_scores or fields.get("return_token_ids")) and not fields.get("stream")
    if exchange.service.upstream is None or not (about_prompt or about_tokens):
        return await exchange.relay()

    request = await exchange.parse(ChatRequest)
    bounds = exchange.service.settings.limits
    limits.check(bounds, "samples", request.n, "n")
    limits.check(bounds, "logprobs", request.prompt_logprobs, "prompt_logprobs")
    if about_prompt and request.has_media:
        raise ApiError(400, "a prompt with images or audio cannot be scored or cut", "messages")
    if request.stream:
        raise ApiError(400, "truncate_prompt_tokens cannot be streamed on chat", "stream")

    conversation, prompt = Conversation(exchange, request, fields), None
    if about_prompt:
        prompt = await _wanted_prompt(conversation)
        reply, scores = await both(_generate(conversation, prompt), _score(conversation, prompt))
        reply |= scores | await (await conversation.session()).identity()
    else:
        reply, untouched = await completing.ask(conversation)
        if untouched is not None:
            return untouched
    if request.return_token_ids and not request.has_media:
        reply["prompt_token_ids"] = (prompt or await conversation.prompt_behind(reply)).sent
    return json_response(reply)


async def _wanted_prompt(chat: Conversation) -> Prompt:
    session, request, served = await chat.session(), chat.request, await chat.served_prompt()
    if "bos_token" in (session.serving.props.chat_template or ""):
        # llama-server has cut the template's own BOS, which no request field turns off.
        session.bos = session.serving.bos(session.vocabulary)
    reserved, cut = int(request.max_tokens != 0), request.truncate_prompt_tokens
    return (await prompts.prepare(session, [[served.sent]], reserved, cut, "messages"))[0]


async def _score(chat: Conversation, prompt: Prompt) -> Json:
    session, top = await chat.session(), chat.request.prompt_logprobs
    if top is None:
        return {}
    limits.check_reply(session.settings.limits, len(prompt.ids), top)
    (result,) = await session.score([prompt.span()], top)
    scored = ScoredPrompt(session.vocabulary, prompt, result.scores)
    return {"prompt_logprobs": await scored.prompt_logprobs(top)}


async def _generate(chat: Conversation, prompt: Prompt) -> Json:
    request, session = chat.request, await chat.session()
    if request.max_tokens == 0:
        samples = [Sample(finish_reason="length")] * request.n
    elif prompt.ids == (await chat.served_prompt()).ids:
        reply = (await completing.ask(chat)).reply
        await chat.prompt_behind(reply)
        return reply
    else:  # the chat route takes no ids, so a prompt that we changed goes to the native one
        for name in ("tools", "response_format"):
            if chat.fields.get(name):
                raise ApiError(
                    400, f"{name} cannot be used when the prompt is cut or changed", name
                )
        top = chat.top if request.logprobs else 0
        generator = Generator(session, request, chat.fields, top, fim=False)
        samples = await together(generator.generate(prompt, n) for n in range(request.n))
    choices = []
    for index, sample in enumerate(samples):
        message = {"role": "assistant", "content": sample.text}
        choice = {"index": index, "message": message, "finish_reason": sample.finish_reason}
        chat.describe(choice, [entry.token for entry in sample.entries], sample.contents)
        choices.append(choice)
    usage = envelope.usage(len(prompt.ids), sum(s.tokens_generated for s in samples), 0)
    head = await envelope.head(session, "chatcmpl", "chat.completion")
    return head | {"choices": choices, "usage": usage}
