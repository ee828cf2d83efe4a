"""POST /v1/completions."""

from proxy.routes.completions.route import completions, completions_without_v1

__all__ = ["completions", "completions_without_v1"]
