"""A scorer's settings: the library's keyword arguments, and the config file's section `scorer`."""

import contextlib
import csv
import math
import os
import re
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    NonNegativeFloat,
    StringConstraints,
    ValidationInfo,
    field_validator,
)

from scorer import identity
from scorer.identity import Adapter, FileVersion
from scorer.system import usable_cores

VARIABLE_PREFIX = "SCOREPROXY_"
DEFAULT_CACHE_TYPE = "f16"
LEAST_BATCH = 512  # tokens, if `batch_size` is not set; a device with memory to spare takes more
REMOTE = "remote"  # stands for the product's name of an RPC device

_KV_OVERRIDE = re.compile(r"[^=\0]+=(int:[-+]?\d{1,18}|float:[-+.\deE]+|bool:(true|false)|str:.*)")
_KV_TYPES: dict[str, Any] = {"int": int, "float": float, "str": str, "bool": "true".__eq__}
_LONGEST_KV_TEXT = 127


def _whole_size(value: object) -> object:
    # pydantic stops at the first character that it does not know, and reads "1,5 GB" as 1 byte.
    if not re.fullmatch(r"\s*\d+(\.\d+)?\s*[a-zA-Z]*\s*", str(value)):
        raise ValueError("expected a size such as 512MB, 1.5GB or 4 GiB")
    return value


def comma_separated(text: str) -> list[str]:
    """As llama-server reads a list: an item that holds a comma is quoted."""
    return next(csv.reader([text], skipinitialspace=True))


def _listed(value: object) -> object:
    return comma_separated(os.fspath(value)) if isinstance(value, str | os.PathLike) else value


def _path(value: object) -> object:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _numbers(value: object) -> object:
    return re.split(r"[,/\s]+", value.strip()) if isinstance(value, str) else value


class KvOverride(NamedTuple):
    key: str
    value: bool | int | float | str

    @classmethod
    def parse(cls, text: str) -> "KvOverride":
        if not _KV_OVERRIDE.fullmatch(text):
            raise ValueError("expected KEY=TYPE:VALUE, where TYPE is int, float, bool or str")
        key, _, typed = text.partition("=")
        kind, _, value = typed.partition(":")
        if max(len(key.encode()), len(value.encode())) > _LONGEST_KV_TEXT:
            raise ValueError(f"a key or a value may take {_LONGEST_KV_TEXT} bytes at most")
        return cls(key, _KV_TYPES[kind](value))


def _kv_override(text: str) -> str:
    KvOverride.parse(text)
    return text


def scaled_path(text: str) -> tuple[str, float]:
    """Splits `FILE` or `FILE:SCALE` into its path and scale."""
    path, colon, scale = text.rpartition(":")
    with contextlib.suppress(ValueError):
        if colon and math.isfinite(float(scale)):
            return path, float(scale)
    return text, 1.0


Size = Annotated[ByteSize, BeforeValidator(_whole_size)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Factor = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Count = Annotated[int, Field(ge=1, lt=2**31)]
Index = Annotated[int, Field(ge=0, lt=2**31)]
CacheType = Literal[
    "f32", "f16", "bf16", "f8_e4m3", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl"
]
Listed = BeforeValidator(_listed)
Endpoint = Annotated[str, StringConstraints(pattern=r"^[\w.-]+:\d{1,5}$")]
TensorRule = Annotated[str, StringConstraints(pattern=r"^.+=CPU$")]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Overrides(Section):
    """Settings that change a GGUF's scores. None keeps the file's or libllama's default."""

    # The order is part of the fingerprint.
    rope_scaling: Literal["none", "linear", "yarn"] | None = None
    rope_freq_base: Positive | None = None
    rope_freq_scale: Positive | None = None
    yarn_orig_ctx: Count | None = None
    yarn_ext_factor: Factor | None = None
    yarn_attn_factor: Factor | None = None
    yarn_beta_fast: Factor | None = None
    yarn_beta_slow: Factor | None = None
    longrope: Literal["short", "long"] | None = None
    cache_type_k: CacheType | None = None
    cache_type_v: CacheType | None = None
    cache_rotation: bool | None = None
    override_kv: (
        Annotated[tuple[Annotated[str, AfterValidator(_kv_override)], ...], Listed] | None
    ) = None
    control_vector: Annotated[tuple[str, ...], Listed] | None = None
    control_vector_layer_range: Annotated[tuple[Index, Index], BeforeValidator(_numbers)] | None = (
        None
    )

    @property
    def cache_types(self) -> tuple[str, str]:
        return self.cache_type_k or DEFAULT_CACHE_TYPE, self.cache_type_v or DEFAULT_CACHE_TYPE

    @property
    def quantises_cache(self) -> bool:
        return any("q" in kind for kind in self.cache_types)

    @property
    def kv_overrides(self) -> list[KvOverride]:
        return [KvOverride.parse(text) for text in self.override_kv or ()]

    @property
    def variables(self) -> dict[str, str]:
        """The settings that libllama reads only from environment variables."""
        return {"LLAMA_ATTN_ROT_DISABLE": str(int(self.cache_rotation is False))}

    def overrides(self) -> dict[str, object]:
        """The settings whose values change the scores, by name."""
        values = {name: getattr(self, name) for name in Overrides.model_fields}
        if self.cache_rotation or not self.quantises_cache:
            del values["cache_rotation"]
        if not self.control_vector:
            del values["control_vector_layer_range"]
        return {k: v for k, v in values.items() if v not in (None, (), DEFAULT_CACHE_TYPE)}


class Placement(Section):
    """Where the weights go, as llama-server's flags of these names say."""

    device: Annotated[tuple[str, ...], Listed] | None = None
    split_mode: Literal["none", "layer", "row", "tensor"] | None = None
    tensor_split: Annotated[tuple[NonNegativeFloat, ...], BeforeValidator(_numbers)] | None = None
    main_gpu: Index | None = None
    cpu_moe: bool | None = None
    n_cpu_moe: Annotated[int, Field(ge=0, le=4096)] | None = None
    override_tensor: Annotated[tuple[TensorRule, ...], Listed] | None = None


class ScorerSettings(Placement, Overrides):
    data_parallel_size: int = Field(1, ge=1, le=256)
    rpc: Annotated[tuple[Endpoint, ...], Listed] | None = None
    gpu_layers: Annotated[int, Field(ge=-1, lt=2**31)] | None = None
    device_margin: Size = ByteSize(2**30)
    threads: Annotated[int, Field(ge=1, le=512)] | None = None
    cache_size: Size = ByteSize(2 * 2**30)
    fast: bool = False
    batch_size: Annotated[int, Field(ge=8, le=16384, multiple_of=8)] | None = None
    initial_context: Count = 4096
    max_context: Count | None = None
    repack: bool = True
    mmproj: Annotated[str, BeforeValidator(_path)] | None = None
    image_min_tokens: Count | None = None
    image_max_tokens: Count | None = None
    server_slots: Count | None = None
    idle_timeout: Positive | None = None
    load_timeout: Positive = 1800
    stall_timeout: Positive = 600

    @property
    def least_batch(self) -> int:
        return self.batch_size or LEAST_BATCH

    @property
    def is_cpu_only(self) -> bool:
        return self.gpu_layers == 0 or self.device == ("none",)

    @field_validator("rpc")
    @classmethod
    def _enough_servers(cls, rpc: tuple[str, ...] | None, info: ValidationInfo) -> object:
        replicas = info.data.get("data_parallel_size", 1)
        if len(rpc or ()) % replicas:
            raise ValueError(f"expected the same number of servers for each of {replicas} replicas")
        return rpc


class UpstreamServer(NamedTuple):
    """The llama-server that a scorer runs beside."""

    n_ctx: int  # the most tokens that it takes in a request
    rope_n_ctx: int  # the context size from which it chooses LongRoPE's short or long factors
    placement: Placement = Placement()  # followed as far as our build has the same devices
    is_asleep: bool = False  # its devices then look free, but it will need them back
    variables: tuple[tuple[str, str], ...] = ()  # those that choose its GPUs
    gpu_layers: int = 0  # the most that it runs on a GPU; 0 unless we may still score there instead
    batch: int = 512  # its --ubatch-size, to which it scales some models' images


@dataclass(frozen=True)
class ScorerOptions:
    """Everything that a scorer's processes need to load a model."""

    files: tuple[FileVersion, ...]  # none for the server engine
    settings: ScorerSettings
    add_bos: bool | None = None  # None follows the GGUF
    server: UpstreamServer | None = None
    control_vectors: tuple[Adapter, ...] = ()
    projector: FileVersion | None = None
    room_for_images: int = 0  # bytes of `device_margin` that are kept for the projector
    repacking_crashed: bool = False  # in an earlier process, so this one must not repack
    no_layer_fits: str = ""  # an earlier process's warning; this one opens no device
    replica: int = 0  # which share of the devices this process takes

    @classmethod
    def of(
        cls,
        path: str,
        settings: ScorerSettings,
        add_bos: bool | None = None,
        server: UpstreamServer | None = None,
    ) -> "ScorerOptions":
        """Records the versions that the files have now."""
        vectors = tuple(Adapter.of(*scaled_path(text)) for text in settings.control_vector or ())
        projector = FileVersion.of(identity.absolute(settings.mmproj)) if settings.mmproj else None
        return cls(identity.versions(path), settings, add_bos, server, vectors, projector)

    def with_room_for_images(self, size: int) -> "ScorerOptions":
        margin = ByteSize(self.settings.device_margin - self.room_for_images + size)
        settings = self.settings.model_copy(update={"device_margin": margin})
        return replace(self, settings=settings, room_for_images=size)

    def for_replica(self, replica: int) -> "ScorerOptions":
        """With its share of the cores, the cache and the RPC servers."""
        settings, count = self.settings, self.settings.data_parallel_size
        own = {
            "threads": settings.threads or max(usable_cores() // count, 1),
            "cache_size": ByteSize(settings.cache_size // count),
            "rpc": settings.rpc and settings.rpc[replica::count],
        }
        return replace(self, settings=settings.model_copy(update=own), replica=replica)

    @property
    def every_file(self) -> tuple[FileVersion, ...]:
        return *self.files, *(vector.file for vector in self.control_vectors)

    @property
    def threads(self) -> int:
        return self.settings.threads or usable_cores()

    @property
    def repacks(self) -> bool:
        return self.settings.repack and not self.repacking_crashed

    def longrope(self, switch: int) -> str:
        """Which RoPE factors apply. libllama chooses by the context size, not the prompt's."""
        size = self.server.rope_n_ctx if self.server else self.settings.max_context
        return self.settings.longrope or ("short" if size and size <= switch else "long")


class Hardware(NamedTuple):
    """What the local engine runs on. It holds no path or address of the user's."""

    build: str  # libllama's list of its backends and their features
    architecture: str
    layers: int
    devices: tuple[str, ...]  # the products' names
    unused_gpu: str  # the warning, if this build finds none of the machine's GPUs
    shortfall: str  # the warning, if some layers did not fit on the devices


@dataclass(frozen=True)
class ScorerInfo:
    """What a scorer reports once it has loaded."""

    parameters: int
    tensor_bytes: int
    repeatable: bool
    gpu_layers: int | None  # None if they are llama-server's
    devices: tuple[str, ...]
    warnings: tuple[str, ...]
    hardware: Hardware | None = None
