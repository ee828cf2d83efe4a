"""Generated tokens: from llama-server's one pass, mended only where it leaves something out."""
