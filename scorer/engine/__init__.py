"""Scores spans of tokens in shared batches, on any `Decoder`. docs/engine.md is the overview."""
