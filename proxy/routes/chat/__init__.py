"""POST /v1/chat/completions."""

from proxy.routes.chat.route import chat

__all__ = ["chat"]
