"""Reads the settings that llama-server runs with, and makes them the scorer's."""

import asyncio
import contextlib
import logging
import os
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from proxy.config.settings import Settings
from proxy.models import files, projector
from proxy.upstream.client import Caller, Upstream
from proxy.upstream.flags import DEVICE_VARIABLES, Flags
from proxy.upstream.process import ServerProcess
from scorer.addresses import Address, parse_address
from scorer.errors import Unsupported
from scorer.identity import FileVersion
from scorer.options import (
    Overrides,
    Placement,
    ScorerSettings,
    UpstreamServer,
    comma_separated,
    scaled_path,
)
from scorer.server.props import Props

log = logging.getLogger(__name__)

_NOT_MIRRORED = {
    "shard": "--shard, whose files the scorer cannot load",
    "grp-attn-n": "--grp-attn-n, which the scorer cannot do",
    "LLAMA_MOE_RANDOM_ROUTING": "LLAMA_MOE_RANDOM_ROUTING, which picks experts at random",
    "LLAMA_DSV41_SPARSE": "LLAMA_DSV41_SPARSE, which changes the model's attention",
    "GGML_CUDA_MMQ_PREC": "GGML_CUDA_MMQ_PREC, which changes the precision of activations",
}
_UNKNOWN = (
    "llama-server's settings, such as its type of KV cache, cannot be read from its process and "
    "are not given in upstream_flags"
)
_ALL_LAYERS = 2**16
# How llama-server spells "the model's own value".
_UNSET_AT_ZERO = ("rope_freq_base", "rope_freq_scale", "yarn_orig_ctx")
_UNSET_BELOW_ZERO = ("yarn_ext_factor", "yarn_attn_factor", "yarn_beta_fast", "yarn_beta_slow")
_OFF = {
    "grp-attn-n": "1",
    "LLAMA_MOE_RANDOM_ROUTING": "0",
    "LLAMA_DSV41_SPARSE": "1",
    "GGML_CUDA_MMQ_PREC": "auto",
}
_DENSE_FFN = r"\.ffn_(up|down|gate)\."


@dataclass(frozen=True)
class Mirror:
    settings: ScorerSettings  # our own settings, with llama-server's for those left unset
    server: UpstreamServer | None = None
    theirs: Overrides | None = None  # None if they are not known
    process: ServerProcess | None = None
    refusal: str = ""  # why the local engine's scores would not be llama-server's
    gpu_layers: int = 0  # the most that llama-server runs on a GPU

    def require_faithful(self) -> None:
        if self.refusal:
            raise Unsupported(
                f"{self.refusal}, so the local engine's scores might not be llama-server's. Use "
                "--engine server, or to score anyway, set verify_model: false"
            )


async def read_mirror(
    settings: Settings, upstream: Upstream, caller: Caller, props: Props, model: FileVersion
) -> Mirror:
    address, child = upstream.address, []
    if caller.model:  # a router's own process holds no model, and it lists its children's flags
        child = (await upstream.listing(caller)).get("status", {}).get("args", [])[1:]
        port = Flags(child, {}).last("port") if address.is_local else None
        if not port:
            return await asyncio.to_thread(mirror_behind, None, settings, props, model, child)
        address = parse_address(port)
    return await asyncio.to_thread(mirror_behind, address, settings, props, model, child)


def mirror_behind(
    address: Address | None,
    settings: Settings,
    props: Props,
    model: FileVersion,
    child: Sequence[str] = (),
) -> Mirror:
    """A router's flags for its `child` are not enough, since the child inherits its variables."""
    process = ServerProcess.behind(address, model) if address else None
    if process and process.flags_are_certain:
        flags = process.flags
    elif settings.upstream_flags:
        given = shlex.split(settings.upstream_flags.get_secret_value())
        flags = Flags([*given, *child], os.environ)
    else:
        server = UpstreamServer(props.n_ctx, props.n_ctx)
        return Mirror(settings.scorer, server, None, process, _UNKNOWN)
    return mirror_of(settings.scorer, flags, process, props, model.path)


def mirror_of(
    own: ScorerSettings, flags: Flags, process: ServerProcess | None, props: Props, model: str
) -> Mirror:
    gpus = dict(flags.all(*DEVICE_VARIABLES))
    own_gpus = {name: os.environ[name] for name in DEVICE_VARIABLES if name in os.environ}
    # A user who has chosen GPUs for the scorer keeps them. RPC devices shift the numbers too.
    follows = not (own_gpus or own.device or own.tensor_split or own.main_gpu is not None)
    numbers_agree = (follows or gpus == own_gpus) and not flags.last("rpc")
    server = UpstreamServer(
        props.n_ctx,
        _rope_n_ctx(flags, props),
        _placement(flags, numbers_agree),
        variables=tuple(gpus.items()) if follows else (),
        batch=projector.batch(flags),
    )
    try:
        theirs = _overrides(flags, process, model, needs_files=own.control_vector is None)
        _refuse_the_rest(flags)
    except Unsupported as error:
        return Mirror(own, server, None, process, f"llama-server runs with {error}")
    mirrored = {name: value for name, value in theirs if getattr(own, name) is None}
    mirrored |= projector.mirrored(own, flags, process, model) if props.has_vision else {}
    settings = own.model_copy(update=mirrored)
    ours, served = settings.overrides(), theirs.overrides()
    for name in sorted(ours.keys() | served.keys()):
        if name != "longrope" and ours.get(name) != served.get(name):
            log.warning(
                "scorer.%s differs from llama-server's and wins, so scores are not those of the "
                "model that generates",
                name,
            )
    shared = set(own.rpc or ()) & set((flags.last("rpc") or "").split(","))
    if shared:
        log.warning("llama-server uses %s too, which serves one client at a time", min(shared))
    return Mirror(settings, server, theirs, process, "", _gpu_layers(flags, process))


def _gpu_layers(flags: Flags, process: ServerProcess | None) -> int:
    asked = flags.last("gpu-layers")
    # A CPU build ignores -ngl, so that flag counts only if we cannot look at the process.
    has_a_gpu = process.uses_a_gpu if process else asked is not None
    if flags.last("device") == "none" or not (has_a_gpu or flags.last("rpc")):
        return 0
    return int(asked) if asked and asked.isdecimal() else _ALL_LAYERS


def _overrides(
    flags: Flags, process: ServerProcess | None, model: str, needs_files: bool
) -> Overrides:
    values: dict[str, Any] = {name: flags.last(_flag(name)) for name in Overrides.model_fields}
    for name, value in flags.all("rope-scale", "rope-freq-scale"):
        with contextlib.suppress(ValueError, ZeroDivisionError):
            values["rope_freq_scale"] = 1 / float(value) if name == "rope-scale" else value
    for name in (*_UNSET_AT_ZERO, *_UNSET_BELOW_ZERO):
        with contextlib.suppress(ValueError, TypeError):
            if (number := float(values[name])) < 0 or (number == 0 and name in _UNSET_AT_ZERO):
                values[name] = None
    values["override_kv"] = _items(flags, "override-kv") or None
    values["control_vector"] = _control_vectors(flags, process, model, needs_files) or None
    if layers := values["control_vector_layer_range"]:
        values["control_vector_layer_range"] = [n if n.isdecimal() else 0 for n in layers.split()]
    try:
        overrides = Overrides.model_validate(values)
    except ValidationError as error:
        flag = _flag(str(error.errors()[0]["loc"][0]))
        raise Unsupported(f"a value of --{flag} that the scorer's libllama lacks") from None
    disabled = flags.last("LLAMA_ATTN_ROT_DISABLE") not in (None, "", "0")
    if overrides.quantises_cache and process and not disabled:
        rotates = process.knows("LLAMA_ATTN_ROT_DISABLE", beside="llama_model_loader")
        if rotates is None:
            raise Unsupported("a quantised KV cache, in a build whose files cannot be read")
        disabled = not rotates
    return overrides.model_copy(update={"cache_rotation": False} if disabled else {})


def _control_vectors(
    flags: Flags, process: ServerProcess | None, model: str, needs_files: bool
) -> list[str]:
    vectors = []
    for name, value in flags.all("control-vector", "control-vector-scaled"):
        for item in comma_separated(value):
            given, scale = (item, 1.0) if name == "control-vector" else scaled_path(item)
            path = files.find(os.path.join(process.folder, given) if process else given, model)
            if path is None and needs_files:
                raise Unsupported(
                    f"the control vector {given}, which scoreproxy cannot find (put it at that "
                    "path or beside the GGUF, or name it in scorer.control_vector)"
                )
            vectors.append(f"{path or given}:{scale}")
    return vectors


def _refuse_the_rest(flags: Flags) -> None:
    for name, description in _NOT_MIRRORED.items():
        if flags.last(name) not in (None, "", _OFF.get(name)):
            raise Unsupported(description)


def _placement(flags: Flags, numbers_agree: bool) -> Placement:
    """Placement changes no score, so a value that we cannot use is ignored."""
    values: dict[str, Any] = {name: flags.last(_flag(name)) for name in Placement.model_fields}
    values["cpu_moe"] = flags.is_on("cpu-moe") or None
    rules = _items(flags, "override-tensor")
    if (dense := flags.last("n-cpu-ffn") or "").isdecimal():
        rules += [rf"blk\.{layer}{_DENSE_FFN}=CPU" for layer in range(min(int(dense), 4096))]
    values["override_tensor"] = [rule for rule in rules if rule.endswith("=CPU")] or None
    if not numbers_agree:
        values |= dict.fromkeys(("device", "split_mode", "tensor_split", "main_gpu"))
    try:
        return Placement.model_validate(values)
    except ValidationError as error:
        unusable = {str(problem["loc"][0]) for problem in error.errors()}
        return Placement.model_validate(values | dict.fromkeys(unusable))


def _rope_n_ctx(flags: Flags, props: Props) -> int:
    """The context size that LongRoPE goes by. /props hides it if slots have a limit."""
    limit, size, slots = (
        flags.last(name) for name in ("kv-unified-per-slot", "ctx-size", "parallel")
    )
    if not (limit and limit.isdecimal() and props.n_ctx == int(limit)):
        return props.n_ctx
    pool = props.slots * int(limit) if size is None else int(size) or 2**31  # 0 is the trained one
    is_unified = flags.is_on("kv-unified") or slots in (None, "-1")
    return pool if is_unified else pool // props.slots


def _flag(setting: str) -> str:
    return setting.replace("_", "-")


def _items(flags: Flags, name: str) -> list[str]:
    """A flag that takes a list may also be repeated."""
    return [item for _, value in flags.all(name) for item in comma_separated(value)]
