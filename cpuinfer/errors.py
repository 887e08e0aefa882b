"""Errors that a user can fix. Each message is one line: the cause, and the cure if known."""

from enum import IntEnum


class ErrorKind(IntEnum):
    """Why a request failed, numbered as in HTTP."""

    INVALID = 400
    UNAUTHENTICATED = 401
    FORBIDDEN = 403
    NOT_FOUND = 404
    WRONG_METHOD = 405
    TOO_LARGE = 413
    OVERLOADED = 429
    INTERNAL = 500
    UNAVAILABLE = 503


class FieldNames(dict[str, str]):
    """What a client calls the fields of a request, for errors. Any other field keeps its name."""

    def __missing__(self, name: str) -> str:
        return name


ENGINE_STOPPED = "The engine has stopped."


class CpuinferError(Exception):
    """A wrong setting, file, machine or request, as opposed to a bug."""


class MainModelError(CpuinferError):
    """A fault in a checkpoint, whose `cure` is a flag that applies to the main model alone."""

    def __init__(self, cause: str, cure: str) -> None:
        super().__init__(cause, cure)
        self.cause = cause
        self.cure = cure

    def __str__(self) -> str:
        return f"{self.cause}; {self.cure}"


class RequestError(CpuinferError, ValueError):
    """A request that cannot be served; `param` is the field at fault."""

    def __init__(
        self, message: str, param: str | None = None, kind: ErrorKind = ErrorKind.INVALID
    ) -> None:
        super().__init__(message)
        self.param = param
        self.kind = kind
