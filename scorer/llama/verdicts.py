"""Keeps the result of the repeatability check, for as long as nothing changes that it rests on."""

import contextlib
import os
import platform
from collections.abc import Callable
from pathlib import Path

import llama_cpp as llama
import numpy as np
from pydantic import TypeAdapter

from scorer import engine, memo
from scorer.engine import repeatability
from scorer.engine.shapes import Shapes
from scorer.identity import FileVersion
from scorer.llama.decoder import LlamaDecoder
from scorer.options import ScorerOptions

_PROCESSOR_FIELDS = ("model name", "flags", "Features", "CPU part")
_VERDICT: TypeAdapter[Shapes | None] = TypeAdapter(Shapes | None)


def find_shapes(
    decoder: LlamaDecoder, options: ScorerOptions, on_cpu: bool, announce: Callable[[str], None]
) -> Shapes | None:
    """As `repeatability.find_shapes`. A device's driver is unknown, so it is always asked."""
    key = _key(decoder, options)
    is_kept = on_cpu and all(file.is_settled() for file in options.files)
    if is_kept and (known := memo.recall(key)):
        return _VERDICT.validate_json(known)
    announce("checking whether scores repeat")
    has_tiled_kernel = options.settings.cache_types in (("f16", "f16"), ("f32", "f32"))
    shapes = repeatability.find_shapes(decoder, options.threads, has_tiled_kernel)
    if is_kept:
        memo.remember(key, _VERDICT.dump_json(shapes).decode())
    return shapes


def _key(decoder: LlamaDecoder, options: ScorerOptions) -> object:
    libraries = Path(llama.llama_cpp._lib._name).parent.glob("*")
    our_code = (*Path(engine.__file__).parent.glob("*.py"), *Path(__file__).parent.glob("*.py"))
    return (
        (options.files, options.control_vectors, options.settings.overrides()),
        (decoder.batch_size, options.threads, options.repacks),
        sorted(FileVersion.of(str(file)) for file in (*libraries, *our_code)),
        sorted(item for item in os.environ.items() if item[0].startswith(("GGML_", "LLAMA_KV"))),
        (llama.llama_print_system_info(), np.__version__, _processor()),
    )


def _processor() -> list[str]:
    lines = {platform.machine(), platform.node()}
    with contextlib.suppress(OSError):
        described = Path("/proc/cpuinfo").read_text().splitlines()
        lines = {line for line in described if line.startswith(_PROCESSOR_FIELDS)} or lines
    return sorted(lines)
