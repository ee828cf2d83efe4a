"""POST /v1/responses."""

from proxy.routes.responses.route import responses

__all__ = ["responses"]
