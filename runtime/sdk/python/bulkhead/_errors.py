"""Why a call failed, by what the caller can do about it."""

from typing import Any

import grpc


class BulkheadError(Exception):
    """`code` is the server's stable name for it, and `retry_after` is in seconds. Either may be None."""

    def __init__(self, message: str, code: str | None = None, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.code = code
        self.retry_after = retry_after


class InvalidRequest(BulkheadError):
    """The request is wrong, and always will be."""


class Unauthenticated(BulkheadError):
    """The key is missing or wrong."""


class Overloaded(BulkheadError):
    """It was refused at the door, on every try."""


class Unavailable(BulkheadError):
    """The server cannot be reached, or cannot serve."""


class DeadlineExceeded(BulkheadError):
    """Its timeout has passed."""


class Aborted(BulkheadError):
    """By an operator, or because its stream was not read."""


KINDS = {
    grpc.StatusCode.INVALID_ARGUMENT: InvalidRequest,
    grpc.StatusCode.NOT_FOUND: InvalidRequest,
    grpc.StatusCode.OUT_OF_RANGE: InvalidRequest,
    grpc.StatusCode.UNAUTHENTICATED: Unauthenticated,
    grpc.StatusCode.PERMISSION_DENIED: Unauthenticated,
    grpc.StatusCode.RESOURCE_EXHAUSTED: Overloaded,
    grpc.StatusCode.UNAVAILABLE: Unavailable,
    grpc.StatusCode.DEADLINE_EXCEEDED: DeadlineExceeded,
    grpc.StatusCode.ABORTED: Aborted,
}
# With no code from the server, these come from a stream that a proxy or a broken connection has reset.
RESETS = (grpc.StatusCode.INTERNAL, grpc.StatusCode.UNKNOWN)


def typed(error: Any) -> BulkheadError:
    metadata = {name: value for name, value in error.trailing_metadata() or ()}
    code = metadata.get("error-code")
    wait = metadata.get("retry-after")
    kind = Unavailable if code is None and error.code() in RESETS else KINDS.get(error.code(), BulkheadError)
    return kind(error.details() or error.code().name, code, float(wait) if wait else None)
