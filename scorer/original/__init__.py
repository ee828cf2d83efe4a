"""Runs the Transformers model that a GGUF was converted from, as a reference to compare with."""
