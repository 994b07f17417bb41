"""The server's own refusals, and the code that any error has. Each protocol turns a code into its own status."""

import errno
from enum import Enum, auto

from twinfer.runtime.errors import (
    DeadlineError,
    FilesUnavailableError,
    InputError,
    ModelError,
    NodeLostError,
    TwinferError,
    UnsupportedError,
)


class ErrorCode(Enum):
    INVALID_ARGUMENT = auto()
    UNAUTHENTICATED = auto()
    PERMISSION_DENIED = auto()
    NOT_FOUND = auto()
    CALLER_TIMEOUT = auto()
    """The timeout that the caller chose has passed."""
    CONFLICT = auto()
    TOO_LARGE = auto()
    UNKNOWN_ENCODING = auto()
    QUEUE_FULL = auto()
    INTERNAL = auto()
    UNAVAILABLE = auto()
    SERVER_TIMEOUT = auto()
    """The server's own limit on a call's time has passed."""
    DISK_FULL = auto()


class ServiceError(TwinferError):
    code = ErrorCode.INVALID_ARGUMENT


class UnauthorizedError(ServiceError):
    code = ErrorCode.UNAUTHENTICATED


class ForbiddenError(ServiceError):
    code = ErrorCode.PERMISSION_DENIED


class NotFoundError(ServiceError):
    code = ErrorCode.NOT_FOUND


class CallerTimeoutError(ServiceError):
    code = ErrorCode.CALLER_TIMEOUT


class ConflictError(ServiceError):
    code = ErrorCode.CONFLICT


class TooLargeError(ServiceError):
    code = ErrorCode.TOO_LARGE


class EncodingError(ServiceError):
    code = ErrorCode.UNKNOWN_ENCODING


class BusyError(ServiceError):
    code = ErrorCode.QUEUE_FULL


class UnavailableError(ServiceError):
    code = ErrorCode.UNAVAILABLE


def code_of(error: BaseException) -> ErrorCode:
    if isinstance(error, ServiceError):
        return error.code
    if isinstance(error, InputError | ModelError | UnsupportedError):
        return ErrorCode.INVALID_ARGUMENT
    if isinstance(error, NodeLostError | FilesUnavailableError):
        return ErrorCode.UNAVAILABLE
    if isinstance(error, DeadlineError):
        return ErrorCode.SERVER_TIMEOUT
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return ErrorCode.DISK_FULL
    if isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EAGAIN):
        return ErrorCode.UNAVAILABLE
    return ErrorCode.INTERNAL


def message_of(error: BaseException) -> str:
    """Return what a caller may read of an error. Paths and tracebacks stay in the log."""
    if isinstance(error, TwinferError):
        return str(error).encode(errors="backslashreplace").decode()
    if isinstance(error, OSError) and error.strerror:
        return f"the server's system reported: {error.strerror}"
    return f"internal error ({type(error).__name__}); the server's log has the details under this request's id"
