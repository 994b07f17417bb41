"""Refusals that only make sense over HTTP, and the status that each of twinfer's errors gets."""

import errno

from twinfer.runtime.errors import DeadlineError, InputError, ModelError, NodeLostError, TwinferError, UnsupportedError


class HttpError(TwinferError):
    status = 400


class UnauthorizedError(HttpError):
    status = 401


class ForbiddenError(HttpError):
    status = 403


class NotFoundError(HttpError):
    status = 404


class TimeIsUpError(HttpError):
    status = 408


class ConflictError(HttpError):
    status = 409


class TooLargeError(HttpError):
    status = 413


class EncodingError(HttpError):
    status = 415


class BusyError(HttpError):
    status = 429


class UnavailableError(HttpError):
    status = 503


def status_of(error: BaseException) -> int:
    if isinstance(error, HttpError):
        return error.status
    if isinstance(error, InputError | ModelError | UnsupportedError):
        return 400
    if isinstance(error, NodeLostError):
        return 503
    if isinstance(error, DeadlineError):
        return 504
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return 507
    return 500


def message_of(error: BaseException) -> str:
    """What a caller may read. Paths and tracebacks stay in the log."""
    if isinstance(error, TwinferError):
        return str(error)
    if isinstance(error, OSError) and error.strerror:
        return f"the server's system reported: {error.strerror}"
    return f"internal error ({type(error).__name__}); the server's log has the details under this request's id"
