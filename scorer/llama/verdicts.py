"""Remembers the result of the repeatability check until the model, code or machine changes."""

import os
from collections.abc import Callable
from pathlib import Path

import llama_cpp as llama
import numpy as np
from pydantic import TypeAdapter

from scorer import engine, memo, system
from scorer.engine import repeatability
from scorer.engine.shapes import Shapes
from scorer.identity import FileVersion
from scorer.llama.decoder import LlamaDecoder
from scorer.options import ScorerOptions

_VERDICT: TypeAdapter[Shapes | None] = TypeAdapter(Shapes | None)


def find_shapes(
    decoder: LlamaDecoder, options: ScorerOptions, on_cpu: bool, announce: Callable[[str], None]
) -> Shapes | None:
    """On a GPU the check runs every time, since we cannot tell when its driver has changed."""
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
        (llama.llama_print_system_info(), np.__version__, system.processor()),
    )
