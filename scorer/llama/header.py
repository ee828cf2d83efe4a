"""Reads a GGUF's metadata and tensor sizes, without loading the model."""

import ctypes
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

from scorer.identity import FileVersion
from scorer.llama import ggml
from scorer.llama.log import load_failure
from scorer.options import KvOverride, ScorerOptions
from scorer.text.vocabulary import LongRope

_STRING, _ARRAY = 8, 9
# libllama requires one of these types for each scalar that we read.
_SCALARS: dict[int, Any] = {4: ctypes.c_uint32, 6: ctypes.c_float, 7: ctypes.c_bool}
_ARRAY_ITEMS = _SCALARS | {5: ctypes.c_int32}
_MOST_LAYERS = 1024


class Tensor(NamedTuple):
    type: int
    offset: int  # in bytes, from the start of its file
    size: int


class GgufHeader:
    def __init__(self, files: Sequence[FileVersion], overrides: Sequence[KvOverride] = ()) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.array_lengths: dict[str, int] = {}
        self.values: dict[str, Any] = {}  # the metadata, without its arrays
        self._short_arrays: dict[str, list[int]] = {}
        for file in files:
            self._read(file.path)
        self.values |= dict(reversed(overrides))  # as in libllama, a key's first override wins

    @classmethod
    def of_model(cls, options: ScorerOptions) -> "GgufHeader":
        return cls(options.files, options.settings.kv_overrides)

    def _read(self, path: str) -> None:
        handle = ggml.gguf_open(os.fsencode(path), ggml.GgufParams(no_alloc=True))
        if not handle:
            raise load_failure(path)
        for index in range(ggml.gguf_key_count(handle)):
            key = ggml.gguf_key(handle, index).decode(errors="replace")
            kind = ggml.gguf_value_type(handle, index)
            if kind == _STRING:
                self.values[key] = ggml.gguf_string(handle, index).decode(errors="replace")
            elif kind == _ARRAY:
                self.array_lengths[key] = length = ggml.gguf_array_length(handle, index)
                item = _ARRAY_ITEMS.get(ggml.gguf_array_type(handle, index))
                if item and 0 < length <= _MOST_LAYERS:
                    array = (item * length).from_address(ggml.gguf_array_address(handle, index))
                    self._short_arrays[key] = list(array)
            elif scalar := _SCALARS.get(kind):
                self.values[key] = scalar.from_address(ggml.gguf_value_address(handle, index)).value
        start = ggml.gguf_data_offset(handle)
        for index in range(ggml.gguf_tensor_count(handle)):
            self.tensors[ggml.gguf_tensor_name(handle, index).decode(errors="replace")] = Tensor(
                ggml.gguf_tensor_type(handle, index),
                start + ggml.gguf_tensor_offset(handle, index),
                ggml.gguf_tensor_size(handle, index),
            )
        ggml.gguf_free(handle)

    def key(self, name: str) -> str:
        """Adds the architecture to a name, as in "llama.block_count"."""
        return f"{self.values.get('general.architecture')}.{name}"

    def number(self, name: str) -> int:
        """Returns 0 if the value is absent, or is an array with an entry for each layer."""
        value = self.values.get(self.key(name))
        return value if isinstance(value, int) else 0

    def by_layer(self, name: str) -> list[int]:
        """A value for each layer, whether the GGUF has one for all or an array."""
        layers = self.number("block_count")
        values = self._short_arrays.get(self.key(name), [self.number(name)] * layers)
        return (values + [0] * layers)[:layers]

    @property
    def longrope(self) -> LongRope | None:
        name = "rope.scaling.original_context_length"
        has_factors = any(tensor.startswith("rope_factors_long") for tensor in self.tensors)
        if has_factors and 0 < self.number(name) < self.number("context_length"):
            return LongRope(self.key(name), self.number(name))
        return None
