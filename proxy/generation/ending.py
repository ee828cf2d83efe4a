"""Gets the entry of a chat stream's end token, which llama-server never shows.

The scorer would have to decode the whole chat for it. llama-server still has the reply in its KV
cache, so it is asked for one more token, under a grammar that allows only end tokens.
"""

import asyncio
import contextlib
import math

from proxy.generation.generator import native_fields
from proxy.http.bodies import Json
from proxy.models.binding import Binding
from proxy.upstream.client import Upstream
from proxy.upstream.contents import Content, is_real

_TOP_K = 100  # an end token that is not among these is no likelier than the last of them
_MOST_DOUBT = 1e-4  # the odds that the chat had sampled another end token
_SECONDS = 5  # a busy llama-server may have given the slot away, and the stream must still end
_ONE_END_TOKEN = {"n_predict": 1, "temperature": 0, "grammar": 'root ::= ""', "cache_prompt": True}


async def find_end_token(
    upstream: Upstream, fields: Json, top: int, binding: Binding, prompt: object, length: int
) -> Content | None:
    """`fields` are the chat's. Its penalties and biases helped to decide which token ended it.

    `prompt` is the chat with its reply, which llama-server must read as `length` tokens.
    """
    if binding.vocabulary.is_recurrent:
        # Its state cannot go back a token: build 9222 aborts, and later ones decode it all again.
        return None
    body = native_fields(fields) | _ONE_END_TOKEN
    body |= {"prompt": prompt, "n_probs": max(top, _TOP_K), "stream": False}
    body.pop("json_schema", None)
    content: Content | None = None
    with contextlib.suppress(TimeoutError):
        reply = await asyncio.wait_for(upstream.json("/completion", binding.caller, body), _SECONDS)
        if reply.get("tokens_evaluated", length) == length:
            content = next(iter(reply.get("completion_probabilities", ())), None)
    end_tokens, temperature = binding.vocabulary.end_tokens, fields.get("temperature")
    if not (content and is_real(content) and content["id"] in end_tokens):
        return None
    if temperature is not None and temperature <= 0:
        return content
    is_certain = is_beyond_doubt(content, end_tokens, temperature or 1)
    return content if is_certain and not fields.get("logit_bias") else None


def is_beyond_doubt(content: Content, end_tokens: frozenset[int], temperature: float) -> bool:
    """Given that some end token was sampled, whether it was almost certainly this one."""
    listed = {other["id"]: other["logprob"] for other in content["top_logprobs"]}
    rivals = (listed.get(token, min(listed.values())) for token in end_tokens - {content["id"]})
    odds = (math.exp(min((rival - content["logprob"]) / temperature, 0)) for rival in rivals)
    return sum(odds) < _MOST_DOUBT
