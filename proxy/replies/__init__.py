"""Renderings of entries in the formats that clients read."""
