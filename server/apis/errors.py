"""How a failure is told to a client."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from cpuinfer.errors import CpuinferError, ErrorKind, FieldNames, RequestError
from cpuinfer.server.apis.body import Body
from cpuinfer.server.wire import Json

_LONGEST_MESSAGE = 2000  # A message may quote the request.


@dataclass(frozen=True)
class ErrorStyle:
    """The format of an API's errors, and the header of its key."""

    write_error: Callable[[RequestError], Json]
    error_schema: type[Body]  # For the OpenAPI spec.
    key_header: str | None = None  # Where its clients put the key, if not in `Authorization`.

    def error_body(self, error: Exception) -> Json:
        return self.write_error(for_client(error))


def for_client(error: Exception) -> RequestError:
    """Turn any exception into an error that a client may see."""
    if not isinstance(error, CpuinferError):
        message = "Internal error; the server's log has the traceback."
        return RequestError(message, kind=ErrorKind.INTERNAL)
    message = str(error)
    if len(message) > _LONGEST_MESSAGE:
        half = _LONGEST_MESSAGE // 2
        message = f"{message[:half]} ... {message[-half:]}"
    message = message.encode(errors="replace").decode()
    if isinstance(error, RequestError):
        return RequestError(message, error.param, error.kind)
    return RequestError(message)


@contextmanager
def client_params(names: FieldNames) -> Iterator[None]:
    """Set a refusal's `param` to the top-level field that the client sent."""
    try:
        yield
    except RequestError as error:
        if error.param:
            error.param = names[error.param].partition(".")[0]
        raise
