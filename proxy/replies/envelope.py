"""The fields around a reply's choices."""

import time
import uuid

from proxy.http.bodies import Json
from proxy.models.binding import Binding


async def head(binding: Binding, prefix: str = "cmpl", kind: str = "text_completion") -> Json:
    own = {"id": f"{prefix}-{uuid.uuid4().hex}", "object": kind, "created": int(time.time())}
    return own | await binding.identity()


def usage(prompt_tokens: int, completion_tokens: int, cached_tokens: int) -> Json:
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": cached_tokens},
    }
