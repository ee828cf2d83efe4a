"""Initialises libllama, and keeps the errors that it logs for use in our own messages."""

from collections import deque

import llama_cpp as llama

_LOG_LEVEL_ERROR = 4
_errors: deque[str] = deque(maxlen=4)


def _keep_errors(level: int, text: bytes, data: object) -> None:
    if level == _LOG_LEVEL_ERROR:
        _errors.append(text.decode(errors="replace").strip())


# The binding's own callback hides errors. This one must live as long as the process.
_log_callback = llama.llama_log_callback(_keep_errors)
llama.llama_log_set(_log_callback, None)
llama.llama_backend_init()
_errors.clear()  # a GPU build complains if its devices were hidden on purpose


def last_errors() -> str:
    """Returns the errors that libllama has logged since the last call."""
    reason = "; ".join(_errors) or "libllama gave no reason"
    _errors.clear()
    return reason
