"""The entry of the end token, which a chat stream never shows.

llama-server still has the reply in its slot, so it draws that one token again. The scorer would
have to decode the whole chat for it.
"""

import asyncio
import math

from proxy.generation.generator import native_fields
from proxy.http.bodies import Json
from proxy.models.binding import Binding
from proxy.upstream.client import Upstream
from proxy.upstream.contents import Content, is_real

# The last of these bounds every end token that is not among them.
_ALTERNATIVES = 100
# A sampled end token is named only if the odds that it was another one are below this.
_DOUBT = 1e-4
# A busy llama-server may have given the slot away, and the stream's end must not wait in its queue.
_SECONDS = 5


async def find_end_token(
    upstream: Upstream, binding: Binding, fields: Json, top: int, ids: list[int]
) -> Content | None:
    """`fields` are the chat's, whose penalties and biases had a say in which one was drawn."""
    if binding.vocabulary.is_recurrent:
        # The slot cannot step back: build 9222 aborts, and later ones decode the reply again.
        return None
    body = native_fields(fields) | {
        "prompt": ids,
        "n_predict": 1,
        "n_probs": max(top, _ALTERNATIVES),
        "temperature": 0,
        "grammar": 'root ::= ""',
        "cache_prompt": True,
        "stream": False,
    }
    body.pop("json_schema", None)
    try:
        async with asyncio.timeout(_SECONDS):
            reply = await upstream.json("/completion", binding.caller, body)
    except TimeoutError:
        return None
    content: Content | None = next(iter(reply.get("completion_probabilities", ())), None)
    end_tokens = binding.vocabulary.end_tokens
    if not (content and is_real(content) and content["id"] in end_tokens):
        return None
    temperature = fields.get("temperature")
    if temperature is not None and temperature <= 0:
        return content
    if fields.get("logit_bias"):
        return None
    return content if is_beyond_doubt(content, end_tokens, temperature or 1) else None


def is_beyond_doubt(content: Content, end_tokens: frozenset[int], temperature: float) -> bool:
    """Whether, given that an end token was sampled, it was this one."""
    listed = {other["id"]: other["logprob"] for other in content["top_logprobs"]}
    rivals = (listed.get(token, min(listed.values())) for token in end_tokens - {content["id"]})
    odds = (math.exp(min((rival - content["logprob"]) / temperature, 0)) for rival in rivals)
    return sum(odds) < _DOUBT
