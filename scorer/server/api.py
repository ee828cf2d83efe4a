"""How the server engine reaches llama-server. The proxy and the library each have a client."""

from typing import Any, Protocol

from scorer.errors import ScorerError

Json = dict[str, Any]


class Refusal(ScorerError):
    """llama-server answered with one of `STATUSES`, which the engine may have to act on."""

    STATUSES = (400, 500, 501)

    def __init__(self, status: int, message: str) -> None:
        super().__init__(f"llama-server answered {status}: {message}")
        self.status = status


class Api(Protocol):
    async def __call__(self, path: str, body: Json | None = None) -> Any:
        """A GET, or with a body a POST. Cancelling it closes the socket, which frees the slot."""
