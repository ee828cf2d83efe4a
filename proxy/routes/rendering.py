"""Turns `messages` into the text that is scored or tokenized."""

from proxy.http.errors import UpstreamError
from proxy.http.schemas import WithMessages
from proxy.models.binding import Binding
from proxy.routes.exchange import Exchange
from scorer.errors import InputError
from scorer.text import templates


async def render(exchange: Exchange, binding: Binding, request: WithMessages) -> str:
    """llama-server renders where it can, so that the score is of the prompt that a chat gets."""
    upstream, vocabulary, chat = exchange.state.upstream, binding.vocabulary, request.chat
    props, template = binding.served.props, binding.served.chat_template(vocabulary)
    # Whatever a request says, llama-server leaves the last message open if and only if it is the
    # assistant's. For the other two cases we run llama-server's template ourselves.
    if upstream is None or chat.stays_open != chat.ends_with_assistant:
        templates.require(props.chat_template or template)
        return await binding.model.apply(templates.render_one, template, chat)
    if props.has_fallback_template:
        templates.require(template)
    fields = request.chat_fields
    if chat.stays_open:  # said outright, since the server may run with --no-prefill-assistant
        fields |= {"continue_final_message": True, "add_generation_prompt": False}
    try:
        reply = await upstream.json("/apply-template", binding.caller, fields)
    except UpstreamError as error:
        if error.status not in (400, 500):  # it reports a template's own refusal as a 500
            raise
        reason = f"llama-server cannot render these messages: {error.payload()['error']['message']}"
        raise InputError(reason, "messages") from None
    text: str = reply["prompt"]
    # llama-server removes the template's own BOS from the text, since its tokenizer adds one.
    bos = vocabulary.spelling(vocabulary.bos) or ""
    is_cut = vocabulary.asks_for_bos and "bos_token" in (template or "")
    return bos + text if is_cut and not text.startswith(bos) else text
