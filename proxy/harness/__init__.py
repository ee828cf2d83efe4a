"""The lm-eval backend, on a file or on a proxy. It needs the extra `scoreproxy[eval]`."""
