"""llama-server: reaching it, starting it, and reading what it says."""
