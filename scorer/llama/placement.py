"""Decides which devices hold the weights, and how many layers fit in their free memory."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

from scorer.errors import LoadError
from scorer.llama import devices, ggml
from scorer.llama.devices import Device
from scorer.llama.header import GgufHeader
from scorer.options import Placement, ScorerOptions, ScorerSettings

_EXPERTS = r"\.ffn_(up|down|gate|gate_up)_(ch|)exps"
_BLOCK = re.compile(r"blk\.(\d+)\.")
_DEVICE_SETTINGS = ("device", "tensor_split", "main_gpu", "split_mode")
_WHOLE_BLOCKS = 256  # this many elements make whole blocks in every quantised type


@dataclass(frozen=True)
class Layout:
    """Where libllama is to put the weights. By default they all stay on the CPU."""

    devices: tuple[Device, ...] = ()
    layers: int = 0  # how many go to the devices, counting back from the output layer
    split_mode: str = "layer"
    shares: tuple[float, ...] = ()  # each device's proportion of those layers
    cpu_tensors: tuple[str, ...] = ()  # regular expressions for tensors that stay on the CPU
    margin: int = 0  # bytes that each device must keep free

    def with_layers(self, layers: int) -> "Layout":
        return replace(self, layers=layers) if layers else Layout()

    def keeps_margin(self) -> bool:
        """Checks for half the margin only, because the layers were fitted by a rough estimate."""
        return not self.margin or self.least_free_bytes() >= self.margin // 2

    def least_free_bytes(self) -> int:
        used = (d for d, share in zip(self.devices, self.shares, strict=True) if share)
        return min((device.free_bytes() for device in used), default=0)


def total_layers(header: GgufHeader) -> int:
    return header.number("block_count") + 1


def plan(options: ScorerOptions, header: GgufHeader) -> Layout:
    """Without `gpu_layers`, offloads as many layers as should fit, which may be none."""
    settings = options.settings
    if settings.is_cpu_only or options.no_layer_fits:
        return Layout()
    known, usual = devices.find(settings.rpc or ())
    by_name = {device.name: device for device in known}
    wanted = _with_upstream(options, {*by_name, "none"})
    if unknown := set(wanted.device or ()) - {*by_name, "none"}:
        found = ", ".join(by_name) or "no GPU"
        raise LoadError(f"scorer.device names {min(unknown)}, but this build finds {found}")
    chosen = [by_name[name] for name in wanted.device if name != "none"] if wanted.device else usual
    chosen = _share_of_replica(chosen, options)
    if chosen and wanted.split_mode == "none":
        if (main := wanted.main_gpu or 0) >= len(chosen):
            raise LoadError(f"scorer.main_gpu is {main}, but there are {len(chosen)} devices")
        chosen = [chosen[main]]
    if not chosen:
        return Layout()

    auto_fit = settings.gpu_layers is None
    margin = int(settings.device_margin) if auto_fit else 0
    mapped = sum(file.size for file in options.files) if options.server else 0
    room = [max(device.free_bytes(mapped) - margin, 0) for device in chosen]
    given = (*(wanted.tensor_split or ()), *[0.0] * len(chosen))[: len(chosen)]
    shares = given if len(chosen) > 1 and any(given) else tuple(map(float, room))
    mode = "layer" if wanted.split_mode in (None, "none") else str(wanted.split_mode)
    layout = Layout(tuple(chosen), total_layers(header), mode, shares, _on_cpu(wanted), margin)
    if settings.gpu_layers is not None:
        asked = layout.layers if settings.gpu_layers < 0 else settings.gpu_layers
        return replace(layout, layers=min(asked, layout.layers))
    if options.server and options.server.is_asleep:
        return replace(layout, layers=0)
    sizes = _layer_sizes(header, settings, layout.cpu_tensors)
    return replace(layout, layers=layers_that_fit(sizes, room, shares))


def _share_of_replica(chosen: list[Device], options: ScorerOptions) -> list[Device]:
    """Each replica has RPC servers of its own, and gets an equal run of the local devices."""
    remote = [device for device in chosen if device.is_remote]
    local = [device for device in chosen if not device.is_remote]
    replicas = options.settings.data_parallel_size
    each = len(local) // replicas
    if local and not (each or remote):
        names = ", ".join(device.name for device in local)
        raise LoadError(
            f"scorer.data_parallel_size is {replicas}, but the only devices are {names}. Lower it, "
            "or set scorer.gpu_layers to 0 for replicas on the CPU"
        )
    return remote + local[options.replica * each :][:each]


def layers_that_fit(sizes: Sequence[int], room: Sequence[int], shares: Sequence[float]) -> int:
    """The fullest device sets the limit. libllama takes layers from the last to the first."""
    limits = (free * sum(shares) / share for free, share in zip(room, shares, strict=True) if share)
    capacity = min(limits, default=0)
    return sum(total <= capacity for total in accumulate(reversed(sizes)))


def _with_upstream(options: ScorerOptions, known_names: set[str]) -> Placement:
    """Fills in unset settings from llama-server's, but not its choice of devices if ours differ."""
    own = options.settings.model_dump(include={*Placement.model_fields}, exclude_none=True)
    theirs = options.server.placement.model_dump(exclude_none=True) if options.server else {}
    same_devices = set(theirs.get("device", ())) <= known_names
    has_own_devices = options.settings.rpc or options.settings.data_parallel_size > 1
    if has_own_devices or "device" in own or not same_devices:
        theirs = {k: v for k, v in theirs.items() if k not in _DEVICE_SETTINGS}
    return Placement.model_validate(theirs | own)


def _on_cpu(wanted: Placement) -> tuple[str, ...]:
    patterns = [rule.removesuffix("=CPU") for rule in wanted.override_tensor or ()]
    patterns += [_EXPERTS] if wanted.cpu_moe else []
    patterns += [rf"blk\.{layer}{_EXPERTS}" for layer in range(wanted.n_cpu_moe or 0)]
    for pattern in patterns:
        try:
            re.compile(pattern)
        except re.error as error:
            raise LoadError(f"scorer.override_tensor holds a bad pattern: {error}") from None
    return tuple(patterns)


def _layer_sizes(header: GgufHeader, settings: ScorerSettings, on_cpu: Sequence[str]) -> list[int]:
    """Estimates each layer's bytes on a device, with its KV or, for the last, its logits."""
    vocabulary = header.array_lengths.get("tokenizer.ggml.tokens", 0)
    sizes = [size * settings.initial_context for size in kv_bytes_per_cell(header, settings)]
    sizes.append(4 * vocabulary * settings.least_batch)
    # Without an output tensor of its own, a model uses a copy of its embeddings.
    output = "output.weight" if "output.weight" in header.tensors else "token_embd.weight"
    for name, tensor in header.tensors.items():
        if any(re.search(pattern, name) for pattern in on_cpu):
            continue
        if block := _BLOCK.match(name):
            sizes[min(int(block[1]), len(sizes) - 1)] += tensor.size
        elif name == output:
            sizes[-1] += tensor.size
    return sizes


def kv_bytes_per_cell(header: GgufHeader, settings: ScorerSettings) -> list[int]:
    """Each layer's KV for one token. Layers that are recurrent, or share another's, keep none."""
    heads = header.by_layer("attention.head_count")
    kv_heads = header.by_layer("attention.head_count_kv")
    has_window = header.by_layer("attention.sliding_window_pattern")
    with_own_kv = len(heads) - header.number("attention.shared_kv_layers")
    interval = header.number("full_attention_interval") or 1
    # Multi-head latent attention reads its values from its keys.
    parts = ("key",) if header.number("attention.key_length_mla") else ("key", "value")
    sizes = [0] * len(heads)
    for layer in range(interval - 1, with_own_kv, interval):
        for part, kind in zip(parts, settings.cache_types, strict=False):
            length = (
                (has_window[layer] and header.number(f"attention.{part}_length_swa"))
                or header.number(f"attention.{part}_length")
                or header.number("embedding_length") // (heads[layer] or 1)
            )
            elements = length * (kv_heads if any(kv_heads) else heads)[layer]
            sizes[layer] += (
                elements * ggml.row_size(ggml.TYPES[kind], _WHOLE_BLOCKS) // _WHOLE_BLOCKS
            )
    return sizes
