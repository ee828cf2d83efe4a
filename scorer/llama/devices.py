"""Lists the local GPUs that this build of libllama finds, and remote ones behind RPC servers."""

import ctypes
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import psutil

from scorer import system
from scorer.errors import LoadError
from scorer.llama import ggml
from scorer.llama.log import START_ERRORS
from scorer.options import REMOTE

_GPU, _INTEGRATED_GPU = 1, 2
_RPC_TIMEOUT = 10


class Device(NamedTuple):
    name: str
    handle: int

    @property
    def is_remote(self) -> bool:
        return self.name.startswith("RPC")

    @property
    def description(self) -> str:
        """The product's name. An RPC device has only its address, which we keep to ourselves."""
        text: str = ggml.device_description(self.handle).decode(errors="replace")
        return REMOTE if self.is_remote else text

    def free_bytes(self, mapped: int = 0) -> int:
        """`mapped` is the size of the weights that another process has in memory already.

        Metal and integrated GPUs use the host's memory, but report it without what other programs
        hold. Metal computes on the mapped file itself, so those weights take no more room.
        """
        free, total = ctypes.c_size_t(), ctypes.c_size_t()
        ggml.device_memory(self.handle, free, total)
        is_metal = self.name.startswith("MTL")
        if is_metal or ggml.device_type(self.handle) == _INTEGRATED_GPU:
            return min(free.value, psutil.virtual_memory().available + (mapped if is_metal else 0))
        return free.value


def find(rpc: Sequence[str]) -> tuple[list[Device], list[Device]]:
    """Returns all devices, and those that libllama would use by default, in its order."""
    local = _registered()
    for endpoint in rpc:
        _connect(endpoint)
    remote = _registered()[len(local) :]
    usual = [device for device in local if ggml.device_type(device.handle) == _GPU] or local
    # A build with two backends, such as CUDA and Vulkan, lists each card twice. One is used.
    first = usual and ggml.device_registry(usual[0].handle)
    return remote + local, remote + [d for d in usual if ggml.device_registry(d.handle) == first]


def unused_gpu() -> str:
    """A warning with its cure, if this machine has a GPU and this build finds none."""
    if _registered() or not (card := system.graphics_card()):
        return ""
    cause = "this build of llama-cpp-python has no backend for it. Install a GPU build"
    if any(map(ggml.registry_by_name, (b"CUDA", b"ROCm", b"Vulkan", b"MTL"))):
        cause = f"its backend did not start ({START_ERRORS or 'no device'}). Check the driver"
    return (
        f"this machine's {card} lies unused, so scoring is slow: {cause} (docs/installing.md), or "
        "score on a llama-server that uses it (--engine server). gpu_layers: 0 ends this warning"
    )


def drop_blas() -> None:
    """BLAS takes only batches of 32 tokens or more, and rounds otherwise, so no score repeats."""
    if backend := ggml.registry_by_name(b"BLAS"):
        ggml.unregister(backend)


def _registered() -> list[Device]:
    handles = map(ggml.device, range(ggml.device_count()))
    gpus = (handle for handle in handles if ggml.device_type(handle) in (_GPU, _INTEGRATED_GPU))
    return [Device(ggml.device_name(handle).decode(), handle) for handle in gpus]


def _connect(endpoint: str) -> None:
    backend = ggml.registry_by_name(b"RPC")
    if not backend:
        raise LoadError(
            "scorer.rpc is set, but this build of llama-cpp-python has no RPC backend; install it "
            "again with CMAKE_ARGS=-DGGML_RPC=ON"
        )
    address = ggml.registry_function(backend, b"ggml_backend_rpc_add_server")
    add_server = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p)(address)
    try:
        # This call has no timeout. If it hangs, its thread ends with the process after the error.
        registry = ThreadPoolExecutor(1).submit(add_server, endpoint.encode()).result(_RPC_TIMEOUT)
    except TimeoutError:
        raise LoadError(
            f"the RPC server at {endpoint} (scorer.rpc) gave no answer in {_RPC_TIMEOUT} seconds. "
            "It serves one client at a time, so the scorer cannot share llama-server's"
        ) from None
    if not registry:
        raise LoadError(
            f"cannot use the RPC server at {endpoint} (scorer.rpc); check that ggml-rpc-server "
            "runs there, and is built from the llama.cpp of this llama-cpp-python"
        )
    ggml.register(registry)
