"""Errors as clients see them."""

from typing import Any

import orjson
from aiohttp import web
from multidict import CIMultiDict

from scorer.errors import (
    InputError,
    ModelMismatch,
    NewerModel,
    ScorerError,
    TooLong,
    Unavailable,
    Unsupported,
)

_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    409: "model_mismatch_error",
    429: "rate_limit_error",
    500: "server_error",
    501: "not_supported_error",
    502: "bad_gateway_error",
    503: "unavailable_error",
    504: "timeout_error",
    508: "bad_gateway_error",
}


class ApiError(Exception):
    """The message names the cause and the cure."""

    def __init__(
        self, status: int, message: str, param: str | None = None, retry_after: int | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.retry_after = retry_after

    def __reduce__(self) -> tuple[Any, ...]:
        return ApiError, (self.status, str(self), self.param, self.retry_after)

    def payload(self) -> Any:
        kind = _TYPES.get(self.status, "invalid_request_error")
        message = str(self).encode(errors="replace").decode()  # paths can hold surrogates
        return {
            "error": {"message": message, "type": kind, "param": self.param, "code": self.status}
        }

    def response(self) -> web.Response:
        response = json_response(self.payload(), self.status)
        if self.retry_after is not None:
            response.headers["Retry-After"] = str(self.retry_after)
        return response


class UpstreamError(ApiError):
    """An error of llama-server's own, which reaches the client unchanged."""

    def __init__(self, status: int, body: bytes, headers: CIMultiDict[str] | None = None) -> None:
        super().__init__(
            status, f"llama-server answered {status}: {body[:300].decode(errors='replace')}"
        )
        self._body = body
        self._headers = headers or CIMultiDict({"Content-Type": "application/json"})

    def payload(self) -> Any:
        try:
            return {"error": orjson.loads(self._body)["error"]}
        except (ValueError, KeyError, TypeError):
            return super().payload()

    def response(self) -> web.Response:
        return web.Response(status=self.status, body=self._body, headers=self._headers)


def json_response(payload: object, status: int = 200) -> web.Response:
    body = orjson.dumps(payload, option=orjson.OPT_SERIALIZE_NUMPY)
    return web.Response(status=status, body=body, content_type="application/json", charset="utf-8")


# What a request may end in, other than a bug.
FAILURES = (ApiError, ScorerError)


def as_api_error(error: ApiError | ScorerError, has_upstream: bool) -> ApiError:
    """The one place where the core's errors get their statuses."""
    match error:
        case ApiError():
            return error
        case InputError():
            cure = _how_to_fit(error, has_upstream) if isinstance(error, TooLong) else ""
            is_item = error.item is not None and error.field in ("items", "messages", "text")
            param = f"items.{error.item}" if is_item else error.field
            return ApiError(400, f"{error}{cure}", param)
        case ModelMismatch():
            return ApiError(409, str(error))
        case Unsupported():
            return ApiError(501, str(error), error.field)
        case NewerModel():
            return ApiError(501, str(error))
        case Unavailable():
            return ApiError(503, str(error), retry_after=error.retry_after)
    return ApiError(500, str(error))


def _how_to_fit(error: TooLong, has_upstream: bool) -> str:
    limit = "llama-server's -c (and scorer.max_context, if it is set)"
    if not has_upstream:
        limit = "scorer.max_context, if it is set below the model's trained context"
    truncate = " set truncate_prompt_tokens," if error.truncation_helps else ""
    return f" Shorten it,{truncate} or raise {limit}."
