"""The child processes that hold a GGUF, since libllama answers some mistakes with abort()."""
