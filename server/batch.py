"""OpenAI's batch files: a request to one of the APIs on each line, and a result for each."""

import codecs
import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cpuinfer.checkpoint.files.text import unreadable
from cpuinfer.errors import CpuinferError, Kind, RequestError
from cpuinfer.generation.driver import Driver
from cpuinfer.generation.generation import Generation
from cpuinfer.server import apis
from cpuinfer.server.apis.openai import OPENAI
from cpuinfer.server.apis.route import Context, for_client
from cpuinfer.server.apis.writer import Writer
from cpuinfer.server.batch_output import ID_PREFIX
from cpuinfer.server.wire import Json, parse_object, to_json


@dataclass(frozen=True)
class Line:
    number: int
    data: bytes
    digest: str  # Of what it asks for, however it is spelled.
    custom_id: Any = None
    fault: RequestError | None = None

    def result_id(self, fingerprint: str) -> str:
        """Equal only for the same request to the same model, so it tells what is done."""
        return ID_PREFIX + hashlib.sha256(f"{fingerprint} {self.digest}".encode()).hexdigest()[:32]


def read_lines(path: Path) -> list[Line]:
    """Blank lines are skipped. A file without one JSON object is refused whole."""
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
            if not isinstance(custom_id := sent.get("custom_id"), str | int):
                raise RequestError("Each line needs a `custom_id`, which is a string.", "custom_id")
            if (first := numbers.setdefault(custom_id, number)) != number:
                raise RequestError(f"Line {first} has the same `custom_id`.", "custom_id")
            lines.append(Line(number, data, hashlib.sha256(to_json(sent)).hexdigest(), custom_id))
        except RequestError as error:
            lines.append(Line(number, b"", str(number), custom_id, error))
    if not lines:
        raise CpuinferError(f"{path} holds no requests")
    if all(line.fault and not line.fault.param for line in lines):
        raise CpuinferError(
            f"{path} must hold one JSON object a line. Line {lines[0].number}: {lines[0].fault}"
        )
    return lines


def results(context: Context, lines: Sequence[Line]) -> Iterator[Json]:
    """Run the lines as one continuous batch, and give each result as soon as it is whole."""
    routes = {route.path: route for route in apis.routes() if route.body}
    writers: dict[Generation, tuple[Line, Writer]] = {}
    ready: list[tuple[Line, Any]] = []  # Replies, and failures.

    def handle(line: Line) -> Any:
        if line.fault:
            raise line.fault
        sent = parse_object(line.data)
        url, body = str(sent.get("url")), sent.get("body")
        if (route := routes.get(url)) is None or route.body is None:
            raise RequestError(f"`url` must be one of {', '.join(routes)}.", "url", Kind.NOT_FOUND)
        if str(sent.get("method") or "POST").upper() != "POST":
            raise RequestError("`method` must be POST.", "method", Kind.WRONG_METHOD)
        if not isinstance(body, dict):
            raise RequestError("`body` must be the request, as a JSON object.", "body")
        checked = route.body.checked(body | {"stream": None})
        context.check_model(checked.model)
        return route.handler(context, checked)

    def generations() -> Iterator[Generation]:
        for line in lines:
            try:
                reply = handle(line)
            except CpuinferError as error:
                reply = error
            if isinstance(reply, Writer):
                writers[reply.generation] = line, reply
                yield reply.generation
            else:
                ready.append((line, reply))

    def taken() -> Iterator[Json]:
        for line, reply in ready:
            yield _result(line, reply, context.loaded.fingerprint)
        ready.clear()

    driver = Driver(context.loaded.engine)
    for outcomes in driver.run(generations(), context.config.max_num_seqs):
        for generation, outcome in outcomes:
            if generation not in writers:
                continue
            line, writer = writers[generation]
            try:
                if isinstance(outcome, RequestError):
                    raise outcome
                writer.collect([outcome])
                if not outcome.last:
                    continue
                ready.append((line, writer.whole()))
            except RequestError as error:
                ready.append((line, error))
                driver.cancel(generation)
            del writers[generation]
        yield from taken()
    yield from taken()


def _result(line: Line, reply: Any, fingerprint: str) -> Json:
    status, error, own_id = 200, None, line.result_id(fingerprint)
    if isinstance(reply, CpuinferError):
        fault = for_client(reply)
        status, reply = int(fault.kind), OPENAI.write_error(fault)
        message = f"Line {line.number}: {fault}"
        error = {"code": fault.kind.name.lower(), "message": message, "line": line.number}
    response = {"status_code": status, "request_id": own_id, "body": reply}
    return {"id": own_id, "custom_id": line.custom_id, "response": response, "error": error}
