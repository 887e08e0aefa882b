"""The faults that a user can mend. Each message is one line: the cause, and the cure if known."""


class CpuinferError(Exception):
    """A wrong setting, file, machine or request, as opposed to a bug."""


class RequestError(CpuinferError, ValueError):
    """A request that cannot be served; `param` is the field at fault."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param
