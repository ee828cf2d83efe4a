"""A scorer's settings: the library's keyword arguments, and the config file's section `scorer`."""

import contextlib
import math
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import psutil
from pydantic import BaseModel, BeforeValidator, ByteSize, ConfigDict, Field

from scorer.identity import FileVersion

VARIABLE_PREFIX = "SCOREPROXY_"


def _whole_size(value: object) -> object:
    # pydantic stops at the first character that it does not know, and reads "1,5 GB" as 1 byte.
    if not re.fullmatch(r"\s*\d+(\.\d+)?\s*[a-zA-Z]*\s*", str(value)):
        raise ValueError("expected a size such as 512MB, 1.5GB or 4 GiB")
    return value


Size = Annotated[ByteSize, BeforeValidator(_whole_size)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Count = Annotated[int, Field(ge=1, lt=2**31)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Overrides(Section):
    """What makes the same GGUF give other scores. None keeps the file's or libllama's value."""

    rope_scaling: Literal["none", "linear", "yarn"] | None = None
    rope_freq_base: Positive | None = None
    rope_freq_scale: Positive | None = None
    yarn_orig_ctx: Count | None = None

    def overrides(self) -> dict[str, object]:
        return self.model_dump(include={*Overrides.model_fields}, exclude_none=True)


class ScorerSettings(Overrides):
    threads: Annotated[int, Field(ge=1, le=512)] | None = None
    gpu_layers: Annotated[int, Field(ge=-1, lt=2**31)] | None = None
    cache_size: Size = ByteSize(2 * 2**30)
    fast: bool = False
    batch_size: int = Field(512, ge=8, le=16384, multiple_of=8)
    initial_context: Count = 4096
    max_context: Count | None = None
    repack: bool = True
    idle_timeout: Positive | None = None
    stall_timeout: Positive = 600


@dataclass(frozen=True)
class ScorerOptions:
    """All that decides which model a scorer holds, and how."""

    files: tuple[FileVersion, ...]
    settings: ScorerSettings
    add_bos: bool | None = None  # None follows the GGUF
    served_context: int | None = None  # llama-server's n_ctx, if there is one

    @property
    def threads(self) -> int:
        return self.settings.threads or usable_cores()


@dataclass(frozen=True)
class ScorerInfo:
    """What a scorer reports once it has loaded."""

    parameters: int
    tensor_bytes: int
    rope_freq_base: float | None
    repeatable: bool
    warnings: tuple[str, ...]


def usable_cores() -> int:
    """More threads than this slow ggml badly, since its threads wait for each other."""
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    with contextlib.suppress(OSError, ValueError):  # a container's quota; "max" if it has none
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cores = min(cores, math.ceil(quota / period))
    return cores
