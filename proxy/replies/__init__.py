"""Writes scores in the formats that clients read."""
