"""The one place where faults become HTTP errors."""

from collections.abc import Mapping
from typing import Any

from starlette.responses import Response

from cpuinfer.errors import CpuinferError, RequestError
from cpuinfer.server.wire import json_response

TYPES = {
    400: "BadRequestError",
    401: "AuthenticationError",
    403: "PermissionDeniedError",
    404: "NotFoundError",
    405: "MethodNotAllowedError",
    413: "ContentTooLargeError",
    429: "RateLimitError",
    500: "InternalServerError",
    503: "ServiceUnavailableError",
}
LONGEST_MESSAGE = 2000  # A message may quote the request.


class HttpError(RequestError):
    """A refusal with a status of its own; any other `CpuinferError` is a 400."""

    def __init__(
        self,
        status: int,
        message: str,
        param: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message, param)
        self.status = status
        self.headers = headers


def error_body(error: Exception) -> dict[str, Any]:
    if isinstance(error, CpuinferError):
        status, message = getattr(error, "status", 400), str(error)
    else:
        status, message = 500, "Internal error; the server's log has the traceback."
    if len(message) > LONGEST_MESSAGE:
        message = f"{message[: LONGEST_MESSAGE // 2]} ... {message[-LONGEST_MESSAGE // 2 :]}"
    kind, param = TYPES.get(status, TYPES[400]), getattr(error, "param", None)
    return {"error": {"message": message, "type": kind, "param": param, "code": status}}


def error_response(error: Exception) -> Response:
    body = error_body(error)
    return json_response(body, body["error"]["code"], getattr(error, "headers", None))
