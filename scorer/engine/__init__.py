"""Scores spans of tokens in shared batches, on any `Decoder`. See docs/architecture.md."""
