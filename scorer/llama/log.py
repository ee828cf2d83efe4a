"""Initialises libllama, and keeps the errors that it logs for use in our own messages."""

import re
from collections import deque

import llama_cpp as llama

from scorer.errors import LoadError, NewerModel
from scorer.llama import BINDING

_LOG_LEVEL_ERROR = 4
_UNKNOWN = re.compile("unknown (model architecture|pre-tokenizer|tokenizer)|invalid ggml type")
_OLLAMA_BLOB = re.compile("sha256-[0-9a-f]{64}$")
_OTHER_LAYOUT = re.compile("key not found|wrong (number of|array|shape|type)|missing tensor")
_errors: deque[str] = deque(maxlen=4)


def _keep_errors(level: int, text: bytes, data: object) -> None:
    if level == _LOG_LEVEL_ERROR:
        _errors.append(text.decode(errors="replace").strip())


def take_errors() -> str:
    """Returns the errors that libllama has logged since the last call, which may be none."""
    errors = "; ".join(_errors)
    _errors.clear()
    return errors


def last_errors() -> str:
    return take_errors() or "libllama gave no reason"


def load_failure(path: str) -> LoadError:
    reason = f"could not load {path}: {last_errors()}"
    if _OLLAMA_BLOB.search(path) and (_UNKNOWN.search(reason) or _OTHER_LAYOUT.search(reason)):
        return NewerModel(
            f"{reason}. Ollama stores some models, such as gemma3, qwen3.5 and gpt-oss, in a "
            "layout that only its own loader reads. Use a GGUF of this model from Hugging Face"
        )
    if not _UNKNOWN.search(reason):
        return LoadError(reason)
    return NewerModel(
        f"{reason}. The model is newer than llama-cpp-python {BINDING}, or needs a fork of "
        "llama.cpp. Score on a llama-server that runs it: --engine server, or Scorer(URL)"
    )


# The binding's own callback hides errors. This one must live as long as the process.
CALLBACK = llama.llama_log_callback(_keep_errors)
llama.llama_log_set(CALLBACK, None)
llama.llama_backend_init()
START_ERRORS = take_errors()  # such as why CUDA did not start
