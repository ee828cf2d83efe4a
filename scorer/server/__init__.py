"""The server engine: it scores on an unmodified llama-server, through its HTTP API alone."""
