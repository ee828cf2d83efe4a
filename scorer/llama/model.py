"""Loads a GGUF, and keeps libllama's reasons for failing."""

import ctypes
from collections import deque
from typing import Any

import llama_cpp as llama

from scorer.errors import LoadError
from scorer.identity import FileVersion

_MOST_CELLS = 2**31
_LOG_LEVEL_ERROR = 4
_errors: deque[str] = deque(maxlen=4)


def _keep_errors(level: int, text: bytes, data: object) -> None:
    if level == _LOG_LEVEL_ERROR:
        _errors.append(text.decode(errors="replace").strip())


# The binding's own callback hides errors. This one must live as long as the process.
_log_callback = llama.llama_log_callback(_keep_errors)
llama.llama_log_set(_log_callback, None)
llama.llama_backend_init()


def last_errors() -> str:
    """What libllama has logged as errors since the last call."""
    reason = "; ".join(_errors) or "libllama gave no reason"
    _errors.clear()
    return reason


def _check_unchanged(file: FileVersion) -> None:
    if not file.is_current():
        raise LoadError(f"{file.path} was replaced or removed; send the request again")


class LlamaModel:
    def __init__(self, file: FileVersion, **params: object) -> None:
        settings = llama.llama_model_default_params()
        for name, value in params.items():
            setattr(settings, name, value)
        self.handle: Any = llama.llama_model_load_from_file(file.path.encode(), settings)
        if not self.handle:
            raise LoadError(f"could not load {file.path}: {last_errors()}")
        _check_unchanged(file)
        self._adapters: dict[FileVersion, Any] = {}
        self.vocab: Any = llama.llama_model_get_vocab(self.handle)

    def metadata(self, key: str) -> str | None:
        size = llama.llama_model_meta_val_str(self.handle, key.encode(), None, 0)
        if size < 0:
            return None
        buffer = ctypes.create_string_buffer(size + 1)
        llama.llama_model_meta_val_str(self.handle, key.encode(), buffer, len(buffer))
        return buffer.value.decode(errors="replace")

    def adapter(self, file: FileVersion) -> Any:
        """A LoRA adapter, which lives as long as the model."""
        if file not in self._adapters:
            handle = llama.llama_adapter_lora_init(self.handle, file.path.encode())
            if not handle:
                raise LoadError(f"could not load the LoRA adapter {file.path}: {last_errors()}")
            _check_unchanged(file)
            self._adapters[file] = handle
        return self._adapters[file]

    def context_sizes(self, served: int | None) -> range:
        """The sizes of context that compute what llama-server's does.

        LongRoPE (Phi-3.5, Phi-4-mini) switches its factors by the size of the context, not of the
        prompt, so ours must stay on the same side of the switch.
        """
        trained = llama.llama_model_n_ctx_train(self.handle)
        switch = int(self.architecture_metadata("rope.scaling.original_context_length") or trained)
        if switch >= trained or self.architecture_metadata("rope.scaling.type") == "yarn":
            return range(_MOST_CELLS)
        return range(switch + 1, _MOST_CELLS) if (served or trained) > switch else range(switch + 1)

    def architecture_metadata(self, key: str) -> str | None:
        return self.metadata(f"{self.metadata('general.architecture')}.{key}")
