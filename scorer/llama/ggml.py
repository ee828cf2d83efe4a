"""Binds the ggml functions that llama-cpp-python leaves out."""

import contextlib
import ctypes
from ctypes import POINTER, c_bool, c_char_p, c_double, c_float, c_int, c_int64, c_size_t, c_void_p
from typing import Any

import llama_cpp

from scorer import system

_LIBRARIES = system.with_dependencies(llama_cpp.llama_cpp._lib, ("ggml", "ggml-base", "ggml-cpu"))


class GgufParams(ctypes.Structure):
    _fields_ = (("no_alloc", c_bool), ("ctx", c_void_p))


class TensorOverride(ctypes.Structure):
    _fields_ = (("pattern", c_char_p), ("buft", c_void_p))


class TensorStart(ctypes.Structure):
    """The first fields of a `ggml_tensor`, as far as its first operand."""

    _fields_ = (
        *(("type", c_int), ("buffer", c_void_p), ("ne", c_int64 * 4), ("nb", c_size_t * 4)),
        *(("op", c_int), ("op_params", c_int * 16), ("flags", c_int), ("source", c_void_p)),
    )


def _bind(name: str, result: Any, *arguments: Any) -> Any:
    library = next((found for found in _LIBRARIES if hasattr(found, name)), _LIBRARIES[0])
    return ctypes.CFUNCTYPE(result, *arguments)((name, library))


row_size = _bind("ggml_row_size", c_size_t, c_int, c_int64)
cpu_buffer_type = _bind("ggml_backend_cpu_buffer_type", c_void_p)

# This function is not public, and cannot be found in a build whose CPU backend is a plug-in.
soft_max: Any = None
with contextlib.suppress(AttributeError):
    soft_max = _bind("ggml_vec_soft_max_f32", c_double, c_int, c_void_p, c_void_p, c_float)

# These add a node to a graph. The first argument is the graph's context.
argmax = _bind("ggml_argmax", c_void_p, c_void_p, c_void_p)
cast = _bind("ggml_cast", c_void_p, c_void_p, c_void_p, c_int)
clamp = _bind("ggml_clamp", c_void_p, c_void_p, c_void_p, c_float, c_float)
get_rows = _bind("ggml_get_rows", c_void_p, c_void_p, c_void_p, c_void_p)
reshape = _bind("ggml_reshape_3d", c_void_p, c_void_p, c_void_p, *[c_int64] * 3)
row_soft_max = _bind("ggml_soft_max", c_void_p, c_void_p, c_void_p)

set_output = _bind("ggml_set_output", None, c_void_p)
add_to_graph = _bind("ggml_build_forward_expand", None, c_void_p, c_void_p)
read_tensor = _bind("ggml_backend_tensor_get", None, c_void_p, c_void_p, c_size_t, c_size_t)

device_count = _bind("ggml_backend_dev_count", c_size_t)
device = _bind("ggml_backend_dev_get", c_void_p, c_size_t)
device_name = _bind("ggml_backend_dev_name", c_char_p, c_void_p)
device_description = _bind("ggml_backend_dev_description", c_char_p, c_void_p)
device_type = _bind("ggml_backend_dev_type", c_int, c_void_p)
device_memory = _bind("ggml_backend_dev_memory", None, c_void_p, *[POINTER(c_size_t)] * 2)
device_registry = _bind("ggml_backend_dev_backend_reg", c_void_p, c_void_p)
registry_by_name = _bind("ggml_backend_reg_by_name", c_void_p, c_char_p)
registry_function = _bind("ggml_backend_reg_get_proc_address", c_void_p, c_void_p, c_char_p)
register = _bind("ggml_backend_register", None, c_void_p)
unregister = _bind("ggml_backend_unload", None, c_void_p)

gguf_open = _bind("gguf_init_from_file", c_void_p, c_char_p, GgufParams)
gguf_free = _bind("gguf_free", None, c_void_p)
gguf_key_count = _bind("gguf_get_n_kv", c_int64, c_void_p)
gguf_key = _bind("gguf_get_key", c_char_p, c_void_p, c_int64)
gguf_value_type = _bind("gguf_get_kv_type", c_int, c_void_p, c_int64)
gguf_string = _bind("gguf_get_val_str", c_char_p, c_void_p, c_int64)
gguf_value_address = _bind("gguf_get_val_data", c_void_p, c_void_p, c_int64)
gguf_array_length = _bind("gguf_get_arr_n", c_size_t, c_void_p, c_int64)
gguf_array_type = _bind("gguf_get_arr_type", c_int, c_void_p, c_int64)
gguf_array_address = _bind("gguf_get_arr_data", c_void_p, c_void_p, c_int64)
gguf_data_offset = _bind("gguf_get_data_offset", c_size_t, c_void_p)
gguf_tensor_count = _bind("gguf_get_n_tensors", c_int64, c_void_p)
gguf_tensor_name = _bind("gguf_get_tensor_name", c_char_p, c_void_p, c_int64)
gguf_tensor_type = _bind("gguf_get_tensor_type", c_int, c_void_p, c_int64)
gguf_tensor_offset = _bind("gguf_get_tensor_offset", c_size_t, c_void_p, c_int64)
gguf_tensor_size = _bind("gguf_get_tensor_size", c_size_t, c_void_p, c_int64)

INT32 = 26
TYPES = {
    "f32": 0,
    "f16": 1,
    "q4_0": 2,
    "q4_1": 3,
    "q5_0": 6,
    "q5_1": 7,
    "q8_0": 8,
    "iq4_nl": 20,
    "bf16": 30,
    "f8_e4m3": 43,
}
