"""How the server engine reaches llama-server. The proxy calls it with each client's key."""

from typing import Any, Protocol

from scorer.errors import ScorerError

Json = dict[str, Any]


class Refusal(ScorerError):
    """A server answered with an error that trying again would not cure."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(f"the server answered {status}: {message}")
        self.status = status


class Api(Protocol):
    async def __call__(self, path: str, body: Json | None = None) -> Any:
        """A GET, or with a body a POST. Cancelling it closes the socket, which frees the slot."""
