"""POST /v1/completions."""

from proxy.routes.completions.route import completions

__all__ = ["completions"]
