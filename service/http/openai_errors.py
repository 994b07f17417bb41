"""Errors in the form that OpenAI's clients read, which the text routes use in place of the server's own."""

from typing import Any

from twinfer.runtime.generation.errors import ContextLengthError, ParameterError
from twinfer.service.errors import NotFoundError, UnauthorizedError

_CODES: dict[type, str] = {
    ContextLengthError: "context_length_exceeded",
    NotFoundError: "model_not_found",
    UnauthorizedError: "invalid_api_key",
}
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


def applies_to(path: str) -> bool:
    return path.startswith(("/v1/", "/v3/")) and not path.startswith("/v1/config")


def describe(status: int, message: str, error: Exception | None) -> dict[str, Any]:
    kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    parameter = error.parameter if isinstance(error, ParameterError) else None
    return {"error": {"message": message, "type": kind, "param": parameter, "code": _CODES.get(type(error))}}
