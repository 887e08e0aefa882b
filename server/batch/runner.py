"""Takes a batch's lines through the APIs' handlers to the engine."""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

from cpuinfer.engine.sequence import Caller
from cpuinfer.errors import CpuinferError, ErrorKind, RequestError
from cpuinfer.generation.client import Stream
from cpuinfer.generation.inproc import InprocClient
from cpuinfer.loading.registry import ChatModel
from cpuinfer.server import apis
from cpuinfer.server.apis.context import Context
from cpuinfer.server.apis.openai import OPENAI
from cpuinfer.server.apis.route import EncoderReply
from cpuinfer.server.apis.writer import Writer
from cpuinfer.server.batch.input import Line
from cpuinfer.server.batch.result import failure, success
from cpuinfer.server.wire import Json, parse_object

_ENCODED_LINES = 64

LineResults = Iterator[tuple[Line, Json]]


class BatchRunner:
    """Answers lines with the models of one context."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self._routes = {route.path: route for route in apis.routes() if route.body}
        self._client = InprocClient(context.models)

    def is_for_encoder(self, line: Line) -> bool:
        route = self._routes.get(line.url)
        return bool(route and route.body and not route.body.GENERATES)

    def handle(self, line: Line) -> Any:
        """Call the route of a line. It gives JSON, or a `Writer` or `EncoderReply` to run."""
        if line.fault:
            raise line.fault
        sent = parse_object(line.data)
        body = sent.get("body")
        route = self._routes.get(line.url)
        if route is None or route.body is None:
            message = f"`url` must be one of {', '.join(self._routes)}."
            raise RequestError(message, "url", ErrorKind.NOT_FOUND)
        if str(sent.get("method") or "POST").upper() != "POST":
            raise RequestError("`method` must be POST.", "method", ErrorKind.WRONG_METHOD)
        if not isinstance(body, dict):
            raise RequestError("`body` must be the request, as a JSON object.", "body")
        checked = route.body.checked(body | {"stream": None})
        return route.handler(self.context.for_request(checked), checked)

    def generator_of(self, line: Line) -> ChatModel:
        """Return the model that answers a line that `handle` has accepted."""
        adapters = self.context.models.adapters
        name = parse_object(line.data)["body"].get("model") if adapters else ""
        return adapters.get(name) or self.context.model

    def results(self, lines: Sequence[Line]) -> LineResults:
        """Run the lines as one continuous batch, and give each result as soon as it is whole."""
        yield from self._encoded([line for line in lines if self.is_for_encoder(line)])
        yield from self._generated([line for line in lines if not self.is_for_encoder(line)])

    def run_prefixes(self, lengths: dict[Writer, int]) -> None:
        """Let each writer collect its first choice, up to so many tokens or to a failure."""
        streams = {writer: self._client.submit(writer.generation) for writer in lengths}
        while streams:
            self._client.turn()
            for writer, stream in list(streams.items()):
                for delta in stream.read():
                    if delta.choice == 0 and writer.usage.completion_tokens < lengths[writer]:
                        writer.collect([delta])
                enough = writer.usage.completion_tokens >= lengths[writer]
                if enough or writer.answers[0].finish or stream.exhausted:
                    self._client.end(streams.pop(writer))
        self._client.loop.process_commands()

    def _encoded(self, lines: list[Line]) -> LineResults:
        """Run a few lines at a time, whose texts share batches."""
        for start in range(0, len(lines), _ENCODED_LINES):
            begun = []
            for line in lines[start : start + _ENCODED_LINES]:
                try:
                    reply: EncoderReply = self.handle(line)
                    encoding = self._client.submit_encoding(reply.encoder, reply.inputs)
                    begun.append((line, reply, encoding))
                except CpuinferError as error:
                    yield line, self._failure(line, error)
            for line, reply, encoding in begun:
                while not encoding.done.done():
                    self._client.turn()
                encoder = reply.encoder
                cut_off = any(len(each.tokens) >= encoder.limit for each in reply.inputs)
                try:
                    yield line, success(line, reply.write(encoding.done.result()), encoder, cut_off)
                except RequestError as error:
                    yield line, self._failure(line, error)

    def _generated(self, lines: list[Line]) -> LineResults:
        """Keep as many lines running as the engine has room for."""
        waiting = deque(lines)
        running: dict[Stream, tuple[Line, Writer]] = {}
        caller = Caller()
        while waiting or running:
            while waiting and len(running) < self.context.max_sequences:
                line = waiting.popleft()
                try:
                    reply = self.handle(line)
                except CpuinferError as error:
                    yield line, self._failure(line, error)
                    continue
                if isinstance(reply, Writer):
                    running[self._client.submit(reply.generation, caller=caller)] = line, reply
                else:
                    yield line, success(line, reply, self.generator_of(line), cut_off=False)
            self._client.turn()
            for stream, (line, writer) in list(running.items()):
                if result := self._collect(line, writer, stream):
                    self._client.end(stream)
                    del running[stream]
                    yield line, result

    def _collect(self, line: Line, writer: Writer, stream: Stream) -> Json | None:
        """Give the writer the stream's new deltas. Return the line's result once it has one."""
        try:
            while stream.unread:
                writer.collect(stream.read())
            if stream.error:
                raise stream.error
            if not stream.ended:
                return None
            return success(line, writer.whole(), self.generator_of(line), self._is_cut_off(writer))
        except RequestError as error:
            return self._failure(line, error)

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
        return failure(line, error, route.error_style if route else OPENAI)
