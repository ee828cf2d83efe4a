"""Mirrors llama-server's LoRA adapters."""

import asyncio
import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from proxy.errors import ApiError
from proxy.models import files
from scorer.messages import Adapter, FileVersion

# By llama-server's id. Those with a scale of zero are left out.
Active = dict[int, Adapter]


async def resolve(
    listed: list[dict[str, Any]], requested: Mapping[int, float], paths: dict[str, str], model: str
) -> Active:
    """A request's own scales replace the server's. `paths` remembers where each file was found."""
    known = {entry["id"]: entry for entry in listed}
    if unknown := sorted(requested.keys() - known.keys()):
        message = f"lora names adapter {unknown[0]}, but /lora-adapters lists {sorted(known)}"
        raise ApiError(400, message, "lora")
    scales = requested or {id: entry["scale"] for id, entry in known.items()}
    active = {}
    for id, scale in sorted(scales.items()):
        if not scale:
            continue
        name = known[id]["path"]
        if known[id].get("alora_invocation_tokens"):
            message = f"{name} is an activated LoRA, which the scorer cannot mirror; scale it to 0"
            raise ApiError(501, message, "lora")
        path = paths.get(name) or await asyncio.to_thread(files.find, name, model)
        if path is None:
            raise ApiError(
                501,
                f"llama-server applies the LoRA adapter {name}, which scoreproxy cannot find; "
                "put it at that path or beside the GGUF",
            )
        paths[name] = path
        # llama-server holds a float32, so the listed and the requested 0.1 are one scale.
        active[id] = Adapter(files.versions(path)[0], float(np.float32(scale)))
    return active


async def fingerprint(weights: tuple[FileVersion, ...], active: Active, settings: str) -> str:
    """Starts with the GGUF's SHA-256, so that it can be checked against a download page."""
    changes = [f"{await files.digest([a.file])}*{a.scale}" for a in active.values()]
    changes += [settings] if settings else []
    tail = "-" + hashlib.sha256(" ".join(changes).encode()).hexdigest()[:8] if changes else ""
    return f"sp-{(await files.digest(weights))[:16]}{tail}"
