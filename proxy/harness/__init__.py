"""The lm-eval backend. It is a client of the proxy, and needs the extra `scoreproxy[eval]`."""
