"""OpenAI's batch files: a request to one of the APIs on each line, and a result for each."""

import codecs
import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from cpuinfer.checkpoint.files.text import unreadable
from cpuinfer.errors import CpuinferError, Kind, RequestError
from cpuinfer.generation.driver import Driver
from cpuinfer.generation.generation import Generation
from cpuinfer.server import apis
from cpuinfer.server.apis.openai import OPENAI
from cpuinfer.server.apis.route import Context, Dialect, Route, for_client
from cpuinfer.server.apis.writer import Writer
from cpuinfer.server.batch_output import ID_PREFIX
from cpuinfer.server.wire import Json, parse_object, to_json

_ENCODED_LINES = 64


@dataclass(frozen=True)
class Line:
    number: int
    data: bytes
    digest: str  # Of what it asks for, however it is spelled.
    custom_id: Any = None
    fault: RequestError | None = None
    url: str = ""

    def result_id(self, fingerprint: str) -> str:
        """Equal only for the same request to the same model, so it tells what is done."""
        return ID_PREFIX + hashlib.sha256(f"{fingerprint} {self.digest}".encode()).hexdigest()[:32]


Routes = dict[str, Route]
Replies = Iterator[tuple[Line, Any]]  # Each is a reply or a failure.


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
            digest = hashlib.sha256(to_json(sent)).hexdigest()
            lines.append(Line(number, data, digest, custom_id, url=str(sent.get("url"))))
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
    encoding = {path for path, route in routes.items() if route.body and not route.body.GENERATES}
    generator, handle = context.models.generator, partial(_handle, context, routes)
    driver = Driver(generator.engine if generator else None)
    for line, reply in chain(
        _encoded(driver, handle, [line for line in lines if line.url in encoding]),
        _generated(driver, handle, [line for line in lines if line.url not in encoding], context),
    ):
        dialect = routes[line.url].dialect if line.url in routes else OPENAI
        yield _result(line, reply, dialect, context.models.fingerprints)


def _handle(context: Context, routes: Routes, line: Line) -> Any:
    if line.fault:
        raise line.fault
    sent = parse_object(line.data)
    body = sent.get("body")
    if (route := routes.get(line.url)) is None or route.body is None:
        raise RequestError(f"`url` must be one of {', '.join(routes)}.", "url", Kind.NOT_FOUND)
    if str(sent.get("method") or "POST").upper() != "POST":
        raise RequestError("`method` must be POST.", "method", Kind.WRONG_METHOD)
    if not isinstance(body, dict):
        raise RequestError("`body` must be the request, as a JSON object.", "body")
    checked = route.body.checked(body | {"stream": None})
    context.check_model(checked)
    return route.handler(context, checked)


def _encoded(driver: Driver, handle: Callable[[Line], Any], lines: list[Line]) -> Replies:
    """A few lines at a time, whose texts share batches."""
    for start in range(0, len(lines), _ENCODED_LINES):
        begun = []
        for line in lines[start : start + _ENCODED_LINES]:
            try:
                reply = handle(line)
                begun.append((line, reply, driver.begin(reply.encoder.queue, reply.passages)))
            except CpuinferError as error:
                yield line, error
        for line, reply, encoding in begun:
            try:
                yield line, reply.write(driver.finish(reply.encoder.queue, encoding))
            except RequestError as error:
                yield line, error


def _generated(
    driver: Driver, handle: Callable[[Line], Any], lines: list[Line], context: Context
) -> Replies:
    writers: dict[Generation, tuple[Line, Writer]] = {}
    ready: list[tuple[Line, Any]] = []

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

    for outcomes in driver.run(generations(), context.max_sequences):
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
        yield from ready
        ready.clear()
    yield from ready


def _result(line: Line, reply: Any, dialect: Dialect, fingerprint: str) -> Json:
    status, error, own_id = 200, None, line.result_id(fingerprint)
    if isinstance(reply, CpuinferError):
        fault = for_client(reply)
        status, reply = int(fault.kind), dialect.write_error(fault)
        message = f"Line {line.number}: {fault}"
        error = {"code": fault.kind.name.lower(), "message": message, "line": line.number}
    response = {"status_code": status, "request_id": own_id, "body": reply}
    return {"id": own_id, "custom_id": line.custom_id, "response": response, "error": error}
