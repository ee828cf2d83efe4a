"""What llama-server's /props, /v1/models and /lora-adapters say."""

import hashlib
import re
from dataclasses import dataclass, field
from pathlib import PureWindowsPath
from typing import Any

from scorer.errors import InputError, LoadError, Unsupported
from scorer.identity import Adapter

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
    bos_text: str = ""
    eos_text: str = ""
    has_vision: bool = False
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
                bos_text=data.get("bos_token", ""),
                eos_text=data.get("eos_token", ""),
                has_vision=bool((data.get("modalities") or {}).get("vision")),
                sleeping=data.get("is_sleeping", False),
            )
        except (AttributeError, KeyError, TypeError):
            raise LoadError("the upstream's /props is not that of a llama-server") from None

    @property
    def has_fallback_template(self) -> bool:
        words = "".join((self.chat_template or "").split())
        return hashlib.sha256(words.encode()).hexdigest().startswith(_FALLBACK_TEMPLATE)

    @property
    def shows_restarts(self) -> bool:
        return bool(_RANDOM_MARKER.fullmatch(self.marker))


def listed_model(models: Any, name: str | None) -> dict[str, Any]:
    """One entry of /v1/models. On a router, the name may be an alias."""
    for entry in models["data"]:
        if len(models["data"]) == 1 or name in (None, entry["id"], *entry.get("aliases", ())):
            return dict(entry)
    return {}


def require_served(name: str | None, path: str, entry: dict[str, Any]) -> None:
    """Only a router reads a model's name. Any other server would score its own under that name."""
    file = PureWindowsPath(path)
    if name not in (None, path, file.name, file.stem, entry.get("id"), *entry.get("aliases", ())):
        reason = f"this server has no model {name}: it serves {file.name}"
        raise InputError(f"{reason}. Leave the name out to score that", "model")


def listed_adapter(entry: dict[str, Any], scale: float) -> Adapter:
    """One entry of /lora-adapters."""
    if entry.get("alora_invocation_tokens"):
        reason = f"{entry['path']} is an activated LoRA, which the scorer cannot mirror"
        raise Unsupported(f"{reason}; scale it to 0", "lora")
    return Adapter.on_server(entry["id"], entry["path"], scale)
