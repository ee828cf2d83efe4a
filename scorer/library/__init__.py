"""The Python API: a blocking face on the same child processes that the proxy uses."""
