"""The format of one result in a batch's output. Every later release must read it."""

import hashlib
import json
import re
from dataclasses import asdict, dataclass, replace
from functools import cache
from importlib.metadata import version
from typing import Any, Self

from pydantic import TypeAdapter

from cpuinfer.errors import CpuinferError
from cpuinfer.loading.registry import ChatModel
from cpuinfer.retrieval.encoder import Encoder
from cpuinfer.server.apis.errors import ErrorStyle, for_client
from cpuinfer.server.batch.input import Line
from cpuinfer.server.wire import Json

Model = ChatModel | Encoder

_ID_PREFIX = "batch_req_"
_ID = re.compile(_ID_PREFIX + "[0-9a-f]{32}")
_OPENING = f'{{"id":"{_ID_PREFIX}'.encode()
# The fingerprint's parts that `Origin.settings` leaves out, as it does each `*_version`.
_NO_SETTINGS = ("arithmetic", "weights", "config", "length", "auto_truncate")
_installed_version = cache(lambda: version("cpuinfer"))


@dataclass(frozen=True, slots=True)
class Origin:
    """The model that gave a result, as a later run needs it to decide whether to resume."""

    version: str
    fingerprint: str
    weights: str
    config: str
    settings: str
    max_model_len: int

    @classmethod
    def of(cls, model: Model) -> Self:
        parts = model.fingerprint_parts
        settings = sorted(
            (name, value)
            for name, value in parts.items()
            if name not in _NO_SETTINGS and not name.endswith("_version")
        )
        return cls(
            version=_installed_version(),
            fingerprint=model.fingerprint,
            weights=parts["weights"] + parts.get("adapter", ""),
            config=parts["config"],
            settings=hashlib.sha256(json.dumps(settings).encode()).hexdigest()[:12],
            max_model_len=context_length(model),
        )


_ORIGIN = TypeAdapter(Origin)


@dataclass(frozen=True, slots=True)
class SavedResult:
    """A result that an earlier run wrote, without its body."""

    number: int  # Of its line in the output.
    span: tuple[int, int]  # Its offset and length, in bytes.
    id: str
    custom_id: Any
    failed: bool
    fingerprint: str | None = None
    # Results from before the `cpuinfer` field have none of these.
    origin: Origin | None = None
    request: str | None = None  # Its line's digest.
    cut_off: bool = False


def context_length(model: Model) -> int:
    return model.limit if isinstance(model, Encoder) else model.engine.max_model_len


def result_id(line: Line, fingerprints: str) -> str:
    """An id that is equal only for the same request to the same models."""
    return _ID_PREFIX + hashlib.sha256(f"{fingerprints} {line.digest}".encode()).hexdigest()[:32]


def success(line: Line, body: object, model: Model, cut_off: bool) -> Json:
    """The result of a line that `model` answered. `cut_off` says that its context was full."""
    recorded = {"request": line.digest, **asdict(Origin.of(model)), "cut_off": cut_off}
    result = _result(line, result_id(line, model.fingerprint), 200, body, None)
    return result | {"cpuinfer": recorded}


def failure(line: Line, error: CpuinferError, error_style: ErrorStyle) -> Json:
    fault = for_client(error)
    message = f"Line {line.number}: {fault}"
    summary = {"code": fault.kind.name.lower(), "message": message, "line": line.number}
    return _result(
        line, result_id(line, ""), int(fault.kind), error_style.write_error(fault), summary
    )


def _result(line: Line, identifier: str, status: int, body: object, error: Json | None) -> Json:
    response = {"status_code": status, "request_id": identifier, "body": body}
    return {"id": identifier, "custom_id": line.custom_id, "response": response, "error": error}


def parse_result(data: bytes, number: int, offset: int) -> SavedResult | None:
    """The result on a line of an output, or None if cpuinfer did not write the line.

    OpenAI's ids look like ours, but its results do not repeat theirs as the `request_id`.
    """
    try:
        result = json.loads(data)
        response, error = result["response"], result["error"]
        if not _ID.fullmatch(result["id"]) or response["request_id"] != result["id"]:
            return None
        if error is not None and not error["message"].startswith(f"Line {error['line']}: "):
            return None
        span = offset, len(data)
        saved = SavedResult(number, span, result["id"], result["custom_id"], error is not None)
        recorded = result.get("cpuinfer")
        if recorded is None:
            fingerprint = response["body"].get("system_fingerprint")
            return replace(saved, fingerprint=fingerprint and str(fingerprint))
        origin = _ORIGIN.validate_python(recorded)
        return replace(
            saved,
            fingerprint=origin.fingerprint,
            origin=origin,
            request=recorded["request"],
            cut_off=recorded["cut_off"],
        )
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return None


def is_torn(data: bytes) -> bool:
    """Whether a line holds at most the beginning of a result, as a crash leaves it."""
    text = data.strip(b" \t\r\n\0")  # A power failure may leave zeros.
    if not text.startswith(_OPENING):
        return not text or (_OPENING.startswith(text) and not data.endswith(b"\n"))
    try:
        json.JSONDecoder().raw_decode(text.decode(errors="replace"))
    except (ValueError, RecursionError):
        return True
    return False
