"""The only code that imports `llama_cpp`. It runs in child processes, because libllama aborts."""

from importlib.metadata import version

BINDING = "0.3.38"

# C structs are passed by value and differ between versions, so another one could score wrongly.
if (_found := version("llama-cpp-python")).partition("+")[0] != BINDING:
    raise ImportError(f"version {_found} is installed, and only llama-cpp-python=={BINDING} works")
