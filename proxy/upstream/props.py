"""What llama-server's /props and /v1/models say."""

import hashlib
import re
from dataclasses import dataclass, field
from typing import Any

from proxy.http.errors import ApiError
from proxy.upstream.client import Caller, Upstream

# llama-server draws its media marker at random when it starts.
_RANDOM_MARKER = re.compile(r"<__media_\w{16,}__>")
# The SHA-256, without whitespace, of the ChatML that llama-server gives a model with no template.
_FALLBACK_TEMPLATE = "d805df67b616e59d"
_NO_SEED = 2**32 - 1


@dataclass(frozen=True)
class Props:
    """Equal for as long as the same llama-server process runs."""

    model_path: str
    name: str
    n_ctx: int = 0  # of one slot
    slots: int = 1
    is_router: bool = False
    build: str = ""
    marker: str = ""
    chat_template: str | None = None
    seed: int | None = None  # of --seed
    sleeping: bool = field(default=False, compare=False)

    @classmethod
    def parse(cls, data: Any) -> "Props":
        try:
            defaults = data["default_generation_settings"]
            seed = (defaults.get("params") or {}).get("seed", _NO_SEED)
            return cls(
                model_path=data["model_path"],
                name=data.get("model_alias") or data["model_path"],
                n_ctx=defaults["n_ctx"],
                slots=data.get("total_slots", 1),
                is_router=data.get("role") == "router",
                build=data.get("build_info", ""),
                marker=data.get("media_marker", ""),
                chat_template=data.get("chat_template") or None,
                seed=None if seed == _NO_SEED else seed,
                sleeping=data.get("is_sleeping", False),
            )
        except (AttributeError, KeyError, TypeError):
            raise ApiError(502, "the upstream's /props is not that of a llama-server") from None

    @property
    def has_fallback_template(self) -> bool:
        words = "".join((self.chat_template or "").split())
        return hashlib.sha256(words.encode()).hexdigest().startswith(_FALLBACK_TEMPLATE)

    @property
    def shows_restarts(self) -> bool:
        return bool(_RANDOM_MARKER.fullmatch(self.marker))


async def listing(upstream: Upstream, caller: Caller) -> dict[str, Any]:
    """The entry of the caller's model, which on a router may be named by an alias."""
    for entry in (await upstream.json("/v1/models", caller))["data"]:
        if caller.model in (None, entry["id"], *entry.get("aliases", ())):
            return dict(entry)
    return {}
