"""Decides who answers a chat request, and merges the prompt's scores into the reply."""

from aiohttp import web

from proxy.generation.generator import Generator
from proxy.generation.sample import Sample
from proxy.http import limits
from proxy.http.bodies import Json, any_given, is_given
from proxy.http.errors import ApiError, json_response
from proxy.http.schemas import ChatRequest, WithMessages
from proxy.replies import envelope, named
from proxy.replies.logprobs import ScoredPrompt
from proxy.routes import structured, unanswered
from proxy.routes.chat import fields as json_fields
from proxy.routes.chat import generated, images, replayed, streamed
from proxy.routes.chat.conversation import Conversation
from proxy.routes.exchange import Exchange
from proxy.routes.rendering import Renderer
from scorer.tasks import both, together
from scorer.text import probes, prompts, thinking
from scorer.text.prompts import Prompt, Source

_ABOUT_PROMPT = (*unanswered.PROMPT_FIELDS, "truncate_prompt_tokens")
_ABOUT_REPLY = ("logprob_token_ids", "return_token_ids", json_fields.NAME)
_MAY_BE_OURS = any_given("logprobs", *_ABOUT_REPLY, *_ABOUT_PROMPT, *structured.FIELDS)


async def chat(exchange: Exchange) -> web.StreamResponse:
    fields = await exchange.routing_fields(_MAY_BE_OURS)
    fields = await structured.translate(exchange, fields, is_chat=True)
    # post_sampling_probs asks for llama-server's own kind of probabilities, so it passes through.
    wants_scores = fields.get("logprobs") and not fields.get("post_sampling_probs")
    is_ours = wants_scores or any(map(fields.get, _ABOUT_REPLY))
    is_ours = is_ours or any(is_given(fields, name) for name in _ABOUT_PROMPT)
    if exchange.state.upstream is None or not is_ours:
        return await exchange.relay()

    if not unanswered.about_prompt(fields):
        await exchange.drop_cut_characters()
    request = await exchange.parse(ChatRequest)
    about_prompt = any(getattr(request, name) is not None for name in _ABOUT_PROMPT)
    if about_prompt and request.stream:
        raise ApiError(400, "truncate_prompt_tokens cannot be streamed on chat", "stream")
    conversation, prompt = Conversation(exchange, request, (await exchange.body()).fields), None
    await conversation.check()
    if request.field_logprobs:
        await json_fields.check(conversation)

    if request.stream and request.field_logprobs and await _may_think(conversation):
        return await replayed.answer(conversation)
    if request.stream:
        return await streamed.answer(conversation)
    if about_prompt:
        prompt = await _wanted_prompt(conversation)
        reply, scores = await both(_generate(conversation, prompt), _score(conversation, prompt))
        if request.has_media and request.max_tokens == 0:
            added = (await conversation.binding()).added_positions or 0
            reply["usage"] = envelope.usage(prompt.length + added, 0, 0)
        reply |= scores | await (await conversation.binding()).identity()
    else:
        reply, untouched = await generated.ask(conversation)
        if untouched is not None:
            return untouched
    if request.return_token_ids and not request.has_media:
        reply["prompt_token_ids"] = (prompt or await conversation.checked_prompt()).sent
    return json_response(reply)


async def _may_think(chat: Conversation) -> bool:
    """A stream hides the tokens that end the reasoning, and no value can be scored without them."""
    variables = chat.fields.get("chat_template_kwargs")
    is_off = isinstance(variables, dict) and variables.get("enable_thinking") is False
    return not is_off and thinking.is_known_to((await chat.binding()).served.props.chat_template)


async def _wanted_prompt(chat: Conversation) -> Prompt:
    binding, request, served = await chat.binding(), chat.request, await chat.served_prompt()
    framing = binding.framing
    if "bos_token" in (binding.served.props.chat_template or ""):
        # The template writes this BOS, so add_special_tokens: false must not remove it.
        framing = framing._replace(bos=binding.model.framing(binding.vocabulary).bos)
    source: Source = served.sent
    asked, renderer = (
        (await chat.exchange.parse(WithMessages)).chat,
        Renderer(chat.exchange, binding),
    )
    asked = asked._replace(messages=await chat.marked_messages())
    if asked.stays_open != asked.ends_with_assistant:  # llama-server would ignore that
        source = await renderer.as_served(asked)
    elif request.asks_about_prompt and (lost := await renderer.lost_by_server(asked)):
        raise probes.refusal(lost)
    reserved = int(request.max_tokens != 0)
    (prompt,) = await binding.model.apply(
        prompts.prepare, framing, [[source]], reserved, "messages"
    )
    return prompt


async def _score(chat: Conversation, prompt: Prompt) -> Json:
    request, binding = chat.request, await chat.binding()
    if not request.asks_about_prompt:
        return {}
    top, bounds = request.prompt_top(len(binding.vocabulary)), chat.exchange.state.settings.limits
    limits.check_reply(bounds, prompt.length, (top or 0) + named.width(request))
    if request.has_media:
        return {"prompt_logprobs": await images.prompt_logprobs(binding, prompt, top or 0)}
    (result,) = await binding.score([named.span(request, prompt, top is not None)], top or 0)
    scores: Json = {}
    if top is not None:
        scored = ScoredPrompt(binding.vocabulary, prompt, result)
        scores["prompt_logprobs"] = await scored.prompt_logprobs(top)
    if named.width(request):
        scores[named.REPLY_FIELD] = named.encoded(request, prompt, result.named)
    return scores


async def _generate(chat: Conversation, prompt: Prompt) -> Json:
    request, binding = chat.request, await chat.binding()
    if request.max_tokens == 0:
        samples = [Sample(finish_reason="length")] * request.n
    elif prompt.ids == (await chat.served_prompt()).ids:
        reply = (await generated.ask(chat)).reply
        await chat.checked_prompt()
        return reply
    elif request.has_media:
        reason = "llama-server would generate from another prompt than the scored one"
        raise ApiError(400, f"with images, {reason}; set max_tokens to 0", "max_tokens")
    else:  # the chat route takes no ids, so a prompt that we changed goes to the native one
        for name in ("tools", "response_format", json_fields.NAME):
            if chat.fields.get(name) or getattr(request, name, None):
                raise ApiError(
                    400, f"{name} cannot be used when the prompt is cut or changed", name
                )
        top = chat.top if request.logprobs else 0
        generator = Generator(chat.exchange.upstream, binding, request, chat.fields, top, fim=False)
        samples = await together(generator.generate(prompt, n) for n in range(request.n))
    choices = []
    for index, sample in enumerate(samples):
        message = {"role": "assistant", "content": sample.text}
        choice = {"index": index, "message": message, "finish_reason": sample.finish_reason}
        chat.describe(choice, sample.contents)
        if request.logprobs:
            chat.exchange.mark_gaps(sample.contents)
        choices.append(choice)
    usage = envelope.usage(prompt.length, sum(s.tokens_generated for s in samples), 0)
    head = await envelope.head(binding, "chatcmpl", "chat.completion")
    return head | {"choices": choices, "usage": usage}
