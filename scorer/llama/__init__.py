"""The only code that imports `llama_cpp`. It runs in child processes, because libllama aborts."""
