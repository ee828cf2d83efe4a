"""The Python API: blocking calls to the same `Model` that the proxy uses."""
