"""Uses llama-server's prompt cache where it cannot be left to itself.

Build 9222 has two faults. It reuses KV that was computed under another LoRA adapter. And it aborts
if a recurrent model gets a prompt that is exactly what a slot holds. Both come from states that we
know nothing of, in its other slots or its cache in RAM.

So a chain of requests starts without the cache, and then stays in that slot, whose tokens it knows.
"""

from dataclasses import dataclass

import numpy as np

from scorer.scores import Ids, shared_length
from scorer.server.api import Api, Json


@dataclass
class Chain:
    is_recurrent: bool
    has_adapters: bool
    _slot: int = -1
    _held: Ids | None = None

    async def complete(self, api: Api, prompt: Ids, body: Json) -> Json:
        held, self._held = self._held, None  # a failed request may leave anything
        shared = 0 if held is None else shared_length(held, prompt)
        would_abort = self.is_recurrent and held is not None and shared == len(held) == len(prompt)
        follows = shared > 0 and not would_abort
        pinned = {"cache_prompt": follows, "id_slot": self._slot if follows else -1}
        reply: Json = await api("/completion", body | pinned)
        reused = reply["timings"].get("cache_n", 0)
        if follows and self.has_adapters and reused not in (0, min(shared, len(prompt) - 1)):
            return await self.complete(api, prompt, body)  # another client has used the slot
        self._slot = reply["id_slot"]
        self._held = np.append(prompt, reply["tokens"])[: reply["tokens_cached"]]
        return reply
