"""Translates the arguments by which lm-eval's `hf` backend names a file and a device."""

import logging
import os
import re
from typing import Any

from scorer import InputError
from scorer.opening import hub

log = logging.getLogger(__name__)

# lm-eval's command line passes this when no device is named, even on a machine with no GPU.
DEFAULT_DEVICE = "cuda:0"


def gguf_path(pretrained: str, gguf_file: str, subfolder: str | None, revision: str | None) -> str:
    """`pretrained` is a folder, or a repository on the Hugging Face Hub."""
    folder = os.path.expanduser(pretrained)
    if os.path.isdir(folder):
        return os.path.join(folder, subfolder or "", gguf_file)
    return hub.download(pretrained, "/".join(filter(None, (subfolder, gguf_file))), revision)


def device_settings(device: object) -> dict[str, Any]:
    """The scorer's settings for a PyTorch device. The scorer refuses a name that it cannot find."""
    if device in (None, "auto", DEFAULT_DEVICE):
        return {}
    if device == "cpu":
        return {"gpu_layers": 0}
    if named := re.fullmatch(r"(cuda|mps|xpu)(?::(\d+))?", str(device)):
        backend = {"cuda": "CUDA", "mps": "MTL", "xpu": "SYCL"}[named[1]]
        return {"device": f"{backend}{named[2] or 0}"}
    return {"device": device}  # one of llama.cpp's own names, such as Vulkan1


def check_server_device(device: object) -> None:
    """A server has already placed its model, so a choice among GPUs cannot be honoured."""
    if device in ("cpu", "cuda", "mps"):
        log.warning("--device %s is ignored, since the server has placed its model", device)
    elif device_settings(device):
        raise InputError(
            f"--device {device} applies only with pretrained=MODEL.gguf. For a server, choose the "
            "device when you start it"
        )
