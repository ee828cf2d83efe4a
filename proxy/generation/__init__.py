"""Generated tokens: from llama-server's one pass, completed only where it leaves something out."""
