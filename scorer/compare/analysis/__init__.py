"""Turns those numbers into results: means, intervals and tests. It runs no model."""
