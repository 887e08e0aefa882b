"""Reads a batch's input file."""

import codecs
import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cpuinfer.checkpoint.files.text import unreadable
from cpuinfer.errors import CpuinferError, RequestError
from cpuinfer.server.wire import parse_object, to_json


@dataclass(frozen=True)
class Line:
    """One request of the input, or the `fault` for which the line is refused."""

    number: int
    data: bytes
    digest: str  # Of the parsed JSON. Outputs hold it, so it never changes.
    custom_id: Any = None
    fault: RequestError | None = None
    url: str = ""


def read_lines(path: Path) -> list[Line]:
    """Read the lines that are not blank. A file without one JSON object is refused whole."""
    try:
        texts = path.read_bytes().splitlines()
    except OSError as error:
        raise unreadable(path, error) from None
    lines: list[Line] = []
    numbers: dict[str | int, int] = {}
    for number, data in enumerate(texts, 1):
        if not data.removeprefix(codecs.BOM_UTF8).strip():
            continue
        custom_id = None
        try:
            sent = parse_object(data, "line")
            custom_id = sent.get("custom_id")
            if not isinstance(custom_id, str | int):
                raise RequestError("Each line needs a `custom_id`, which is a string.", "custom_id")
            first = numbers.setdefault(custom_id, number)
            if first != number:
                raise RequestError(f"Line {first} has the same `custom_id`.", "custom_id")
            digest = hashlib.sha256(to_json(sent)).hexdigest()
            lines.append(Line(number, data, digest, custom_id, url=str(sent.get("url"))))
        except RequestError as error:
            lines.append(Line(number, b"", digest=str(number), custom_id=custom_id, fault=error))
    if not lines:
        raise CpuinferError(f"{path} holds no requests")
    if all(line.fault and not line.fault.param for line in lines):
        raise CpuinferError(
            f"{path} must hold one JSON object a line. Line {lines[0].number}: {lines[0].fault}"
        )
    return lines
