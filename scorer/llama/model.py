"""Loads a GGUF's weights and its LoRA adapters into libllama."""

import ctypes
import os
from typing import Any

import llama_cpp as llama

from scorer.errors import LoadError
from scorer.identity import FileVersion
from scorer.llama import ggml
from scorer.llama.header import GgufHeader
from scorer.llama.log import last_errors, load_failure
from scorer.llama.placement import Layout
from scorer.options import KvOverride, ScorerOptions

_SPLIT_MODES = {"layer": 1, "row": 2, "tensor": 3}
_OVERRIDE_FIELDS = {int: (0, "i64"), float: (1, "f64"), bool: (2, "bool"), str: (3, "str")}


class LlamaModel:
    """With `layout=None`, only the vocabulary is loaded."""

    def __init__(self, options: ScorerOptions, header: GgufHeader, layout: Layout | None) -> None:
        self.layout = layout or Layout()
        self.header = header
        overrides = options.settings.kv_overrides
        if longrope := header.longrope:
            # libllama picks LongRoPE's factors by the size of the KV cache. Fixing the choice here
            # lets the cache grow without changing the scores.
            overrides.insert(0, longrope.forced(options.longrope(longrope.switch)))
        self._params = params = llama.llama_model_default_params()  # keeps its arrays alive
        params.vocab_only = layout is None
        params.use_extra_bufts = options.repacks
        params.kv_overrides = _override_array(overrides)
        self._place(params)
        file = options.files[0]
        self.handle: Any = llama.llama_model_load_from_file(os.fsencode(file.path), params)
        try:
            for part in options.files:
                part.require_current()
        except LoadError:
            self.close()
            raise
        if not self.handle:
            raise load_failure(file.path)
        self._adapters: dict[FileVersion, Any] = {}
        self.vocab: Any = llama.llama_model_get_vocab(self.handle)

    def _place(self, params: Any) -> None:
        layout = self.layout
        params.n_gpu_layers = layout.layers
        params.split_mode = _SPLIT_MODES[layout.split_mode]
        params.tensor_split = (ctypes.c_float * llama.llama_max_devices())(*layout.shares)
        # Each array ends with a null. Without an array of devices, libllama would open them all.
        handles = (ctypes.c_void_p * (len(layout.devices) + 1))(*(d.handle for d in layout.devices))
        rules = (ggml.TensorOverride * (len(layout.cpu_tensors) + 1))(
            *(ggml.TensorOverride(p.encode(), ggml.cpu_buffer_type()) for p in layout.cpu_tensors)
        )
        params.devices = ctypes.cast(handles, ctypes.c_void_p)
        params.tensor_buft_overrides = ctypes.cast(rules, ctypes.c_void_p)
        self._arrays = handles, rules  # keeps them alive

    @property
    def is_recurrent(self) -> bool:
        """Tells whether any layer is recurrent, so it includes hybrid models."""
        handle = self.handle
        return bool(llama.llama_model_is_recurrent(handle) or llama.llama_model_is_hybrid(handle))

    @property
    def is_on_devices(self) -> bool:
        """Experts may stay on the CPU: libllama sends them to the device for each large batch."""
        return bool(self.layout.layers > llama.llama_model_n_layer(self.handle))

    def close(self) -> None:
        llama.llama_model_free(self.handle)  # it ignores null, so closing twice is safe
        self.handle = None

    def adapter(self, file: FileVersion) -> Any:
        """Loads a LoRA adapter on first use. It then lives as long as the model."""
        if file not in self._adapters:
            handle = llama.llama_adapter_lora_init(self.handle, os.fsencode(file.path))
            if not handle:
                raise LoadError(f"could not load the LoRA adapter {file.path}: {last_errors()}")
            try:
                file.require_current()
            except LoadError:
                llama.llama_adapter_lora_free(handle)
                raise
            self._adapters[file] = handle
        return self._adapters[file]


def _override_array(overrides: list[KvOverride]) -> Any:
    array = (llama.llama_model_kv_override * (len(overrides) + 1))()  # it ends with an empty key
    for entry, (key, value) in zip(array, overrides, strict=False):
        entry.key = key.encode()
        entry.tag, field = _OVERRIDE_FIELDS[type(value)]
        setattr(entry.value, f"val_{field}", value.encode() if isinstance(value, str) else value)
    return array
