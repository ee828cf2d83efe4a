"""Tokens in, scores out. Knows no HTTP; only `scorer.llama` imports libllama."""
