"""Turns `messages` into the text that is scored or tokenized."""

from proxy.http.errors import UpstreamError
from proxy.http.schemas import WithMessages
from proxy.models.binding import Binding
from proxy.routes.exchange import Exchange
from scorer.errors import InputError
from scorer.text import templates


async def render(exchange: Exchange, binding: Binding, request: WithMessages) -> str:
    """llama-server renders if there is one, so that a score is of the prompt that it would see."""
    upstream, vocabulary = exchange.state.upstream, binding.vocabulary
    template = binding.served.chat_template(vocabulary)
    if upstream is None:
        return await binding.model.apply(templates.render_one, template, request.chat)
    if binding.served.props.has_fallback_template:
        templates.require(template)
    try:
        reply = await upstream.json("/apply-template", binding.caller, request.chat_fields)
    except UpstreamError as error:
        if error.status not in (400, 500):  # a template's own refusal is a 500 there
            raise
        reason = f"llama-server cannot render these messages: {error.payload()['error']['message']}"
        raise InputError(reason, "messages") from None
    text: str = reply["prompt"]
    # llama-server cuts the template's own BOS, since its tokenizer adds one.
    bos = vocabulary.spelling(vocabulary.bos) or ""
    is_cut = vocabulary.asks_for_bos and "bos_token" in (template or "")
    return bos + text if is_cut and not text.startswith(bos) else text
