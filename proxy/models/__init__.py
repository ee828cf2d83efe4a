"""Which model llama-server serves, and the child processes that hold the same one."""
