"""The one exception type, and the ways to make one."""

import grpc

_CODES = {code.value[0]: code for code in grpc.StatusCode}

# The codes that gRPC gives when a server dies or cancels its streams as it exits, or when a proxy
# resets a stream or times it out. A server never ends a stream with these for a client's mistake.
_LOST = ("UNAVAILABLE", "CANCELLED", "UNKNOWN", "INTERNAL", "DEADLINE_EXCEEDED")


class Error(Exception):
    """A failed call. `code` is the gRPC status code, and `message` names the cause."""

    __module__ = "fanfold"

    def __init__(self, code: grpc.StatusCode, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return f"{self.code.name}: {self.message}"


def invalid(message: str) -> Error:
    return Error(grpc.StatusCode.INVALID_ARGUMENT, message)


def from_wire(code: int, message: str) -> Error:
    return Error(_CODES.get(code, grpc.StatusCode.UNKNOWN), message)


def from_rpc(error: grpc.RpcError, target: str) -> Error:
    return Error(error.code(), f"{target}: {error.details()}")


def as_lost(error: Error) -> Error:
    """The error that ended a stream, as UNAVAILABLE if it means a lost connection."""
    return Error(grpc.StatusCode.UNAVAILABLE, error.message) if error.code.name in _LOST else error


def stream_ending(failure: Exception | None, target: str) -> Error:
    """Why a stream has ended, given what its read loop raised, if anything."""
    if failure is None:
        return Error(grpc.StatusCode.UNAVAILABLE, f"{target}: the server ended the stream")
    if isinstance(failure, grpc.RpcError):
        return as_lost(from_rpc(failure, target))
    return Error(grpc.StatusCode.INTERNAL, f"{target}: bad reply: {failure!r}")


def check_text(value: object, what: str) -> str:
    """Returns `value` if protobuf can send it as a string. `what` names it in the error."""
    if not isinstance(value, str):
        raise invalid(f"{what} must be a str, not {type(value).__name__}")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise invalid(f"{what} {value!r} is not valid Unicode") from None
    return value
