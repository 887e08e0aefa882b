"""Takes a batch's lines through the APIs' handlers to the engine."""

from collections.abc import Iterator, Sequence
from typing import Any

from cpuinfer.errors import CpuinferError, Kind, RequestError
from cpuinfer.generation.driver import Driver
from cpuinfer.generation.generation import Generation
from cpuinfer.server import apis
from cpuinfer.server.apis.openai import OPENAI
from cpuinfer.server.apis.route import Context, Encodes
from cpuinfer.server.apis.writer import Writer
from cpuinfer.server.batch.input import Line
from cpuinfer.server.batch.result import failure, success
from cpuinfer.server.wire import Json, parse_object

_ENCODED_LINES = 64

Results = Iterator[tuple[Line, Json]]


class BatchRunner:
    """Answers lines with the models of one context."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self._routes = {route.path: route for route in apis.routes() if route.body}
        generator = context.models.generator
        self._driver = Driver(generator.engine if generator else None)

    def is_for_encoder(self, line: Line) -> bool:
        route = self._routes.get(line.url)
        return bool(route and route.body and not route.body.GENERATES)

    def handle(self, line: Line) -> Any:
        """What the line's route gives: a `Writer` or `Encodes` that has yet to run, or JSON."""
        if line.fault:
            raise line.fault
        sent = parse_object(line.data)
        body = sent.get("body")
        if (route := self._routes.get(line.url)) is None or route.body is None:
            message = f"`url` must be one of {', '.join(self._routes)}."
            raise RequestError(message, "url", Kind.NOT_FOUND)
        if str(sent.get("method") or "POST").upper() != "POST":
            raise RequestError("`method` must be POST.", "method", Kind.WRONG_METHOD)
        if not isinstance(body, dict):
            raise RequestError("`body` must be the request, as a JSON object.", "body")
        checked = route.body.checked(body | {"stream": None})
        self.context.check_model(checked)
        return route.handler(self.context, checked)

    def results(self, lines: Sequence[Line]) -> Results:
        """Run the lines as one continuous batch, and give each result as soon as it is whole."""
        yield from self._encoded([line for line in lines if self.is_for_encoder(line)])
        yield from self._generated([line for line in lines if not self.is_for_encoder(line)])

    def run_beginnings(self, lengths: dict[Writer, int]) -> None:
        """Let each writer collect its first choice, up to so many tokens or to a failure."""
        writers = {writer.generation: writer for writer in lengths}
        for outcomes in self._driver.run(list(writers), self.context.max_sequences):
            for generation, outcome in outcomes:
                writer = writers.get(generation)
                if writer is None or isinstance(outcome, RequestError) or outcome.choice:
                    continue
                writer.collect([outcome])
                if outcome.finish or writer.usage.completion_tokens >= lengths[writer]:
                    self._driver.cancel(generation)
                    del writers[generation]

    def _encoded(self, lines: list[Line]) -> Results:
        """Run a few lines at a time, whose texts share batches."""
        for start in range(0, len(lines), _ENCODED_LINES):
            begun = []
            for line in lines[start : start + _ENCODED_LINES]:
                try:
                    reply: Encodes = self.handle(line)
                    encoding = self._driver.begin(reply.encoder.queue, reply.passages)
                    begun.append((line, reply, encoding))
                except CpuinferError as error:
                    yield line, self._failure(line, error)
            for line, reply, encoding in begun:
                encoder = reply.encoder
                cut_off = any(len(passage.tokens) >= encoder.limit for passage in reply.passages)
                try:
                    body = reply.write(self._driver.finish(encoder.queue, encoding))
                    yield line, success(line, body, encoder, cut_off)
                except RequestError as error:
                    yield line, self._failure(line, error)

    def _generated(self, lines: list[Line]) -> Results:
        writers: dict[Generation, tuple[Line, Writer]] = {}
        ready: list[tuple[Line, Json]] = []

        def generations() -> Iterator[Generation]:
            for line in lines:
                try:
                    reply = self.handle(line)
                except CpuinferError as error:
                    ready.append((line, self._failure(line, error)))
                    continue
                if isinstance(reply, Writer):
                    writers[reply.generation] = line, reply
                    yield reply.generation
                else:
                    ready.append((line, success(line, reply, self.context.loaded, cut_off=False)))

        for outcomes in self._driver.run(generations(), self.context.max_sequences):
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
                    cut_off = self._is_cut_off(writer)
                    result = success(line, writer.whole(), self.context.loaded, cut_off)
                except RequestError as error:
                    result = self._failure(line, error)
                    self._driver.cancel(generation)
                ready.append((line, result))
                del writers[generation]
            yield from ready
            ready.clear()
        yield from ready

    def _is_cut_off(self, writer: Writer) -> bool:
        """Whether the context ended a choice before its `max_tokens` did."""
        return any(
            answer.finish
            and answer.finish.reason == "length"
            and len(answer.token_ids) != prompt.request.params.max_tokens
            for prompt, answer in zip(writer.generation.prompt_of, writer.answers, strict=True)
        )

    def _failure(self, line: Line, error: CpuinferError) -> Json:
        route = self._routes.get(line.url)
        return failure(line, error, route.dialect if route else OPENAI)
