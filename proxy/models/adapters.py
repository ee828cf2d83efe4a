"""Mirrors llama-server's LoRA adapters."""

import asyncio
from collections.abc import Mapping
from typing import Any

from proxy.models import files
from proxy.upstream.client import Caller, Upstream
from scorer.errors import InputError, Unsupported
from scorer.identity import Adapter
from scorer.server.props import Props, listed_adapter

# The adapters whose scale is not zero, by llama-server's id.
Active = dict[int, Adapter]


class AdapterMirror:
    def __init__(self, upstream: Upstream | None, props: Props, model_path: str | None) -> None:
        """`model_path` is None for the server engine, which needs no files."""
        self._upstream = upstream
        self._props = props
        self._model_path = model_path
        self._has_adapters = upstream is not None
        self._paths: dict[str, str] = {}  # where each listed file was found

    async def active(self, caller: Caller, requested: Mapping[int, float], asleep: bool) -> Active:
        """A request's own scales replace the server's."""
        known = {entry["id"]: entry for entry in await self._listed(caller, asleep)}
        if unknown := sorted(requested.keys() - known.keys()):
            reason = f"lora names adapter {unknown[0]}, but /lora-adapters lists {sorted(known)}"
            raise InputError(reason, "lora")
        scales = requested or {id: entry["scale"] for id, entry in known.items()}
        return {
            id: await self._adapter(known[id], scale)
            for id, scale in sorted(scales.items())
            if scale
        }

    async def _listed(self, caller: Caller, asleep: bool) -> list[dict[str, Any]]:
        listed: list[dict[str, Any]] = []
        # Asking wakes a sleeping server. One that started with no adapters cannot gain any.
        may_have_restarted = not (self._props.shows_restarts or asleep)
        if self._upstream and (self._has_adapters or may_have_restarted):
            listed = await self._upstream.json("/lora-adapters", caller)
            self._has_adapters = bool(listed)
        return listed

    async def _adapter(self, entry: dict[str, Any], scale: float) -> Adapter:
        listed, name = listed_adapter(entry, scale), entry["path"]
        if self._model_path is None:
            return listed
        if name not in self._paths:
            self._paths[name] = (
                await asyncio.to_thread(beside, self._model_path, listed)
            ).file.path
        return Adapter.of(self._paths[name], scale)


def beside(model_path: str, served: Adapter) -> Adapter:
    """Our own reading of an adapter that llama-server applies."""
    if path := files.find(served.file.path, model_path):
        return Adapter.of(path, served.scale)
    raise Unsupported(
        f"llama-server applies the LoRA adapter {served.file.path}, which scoreproxy cannot find; "
        "put it at that path or beside the GGUF"
    )
