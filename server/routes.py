"""What each route does. Their docstrings are their descriptions in the OpenAPI spec."""

import time
from collections.abc import Callable
from importlib.metadata import version
from typing import TypeVar

from starlette.requests import Request
from starlette.responses import Response

from cpuinfer.server import metrics
from cpuinfer.server.answer import Answer
from cpuinfer.server.bodies import parse_object, read_body
from cpuinfer.server.config import ServerConfig
from cpuinfer.server.dispatch import Dispatcher
from cpuinfer.server.errors import HttpError
from cpuinfer.server.intake import Intake
from cpuinfer.server.protocol import (
    ChatBody,
    CompletionBody,
    DetokenizeBody,
    GenerationBody,
    ModelBody,
    PromptBody,
    TokenizeBody,
)
from cpuinfer.server.reply import Reply
from cpuinfer.server.wire import json_response
from cpuinfer.server.workers import Workers
from cpuinfer.startup import Loaded

B = TypeVar("B", bound=ModelBody)
G = TypeVar("G", bound=GenerationBody)


class Routes:
    def __init__(
        self, config: ServerConfig, loaded: Loaded, dispatcher: Dispatcher, figures: metrics.Metrics
    ) -> None:
        self._config = config
        self._loaded = loaded
        self._dispatcher = dispatcher
        self._metrics = figures
        self._intake = Intake(loaded, config.model_names()[0])
        self._workers = Workers()
        self._created = int(time.time())
        self.release = version("cpuinfer")

    def close(self) -> None:
        self._workers.close()
        self._intake.close()

    async def completions(self, request: Request) -> Response:
        """Continue one or more prompts."""
        return await self._generate(request, CompletionBody, self._intake.completion)

    async def chat_completions(self, request: Request) -> Response:
        """Answer a conversation, through the model's chat template."""
        return await self._generate(request, ChatBody, self._intake.chat)

    async def generate(self, request: Request) -> Response:
        """Continue a prompt, in vLLM's legacy format."""
        return await self._generate(request, PromptBody, self._intake.generate)

    async def tokenize(self, request: Request) -> Response:
        """The token ids of a text or a conversation."""
        return await self._convert(request, TokenizeBody, self._intake.tokenize)

    async def detokenize(self, request: Request) -> Response:
        """The text of token ids, special tokens included."""
        return await self._convert(request, DetokenizeBody, self._intake.detokenize)

    async def tokenizer_info(self) -> Response:
        """The tokenizer's special tokens, and the chat template."""
        tokenizer = self._loaded.tokenizer
        named = {key: tokenizer.named.get(key) for key in ("bos_token", "eos_token", "pad_token")}
        source = self._loaded.template.source
        return json_response(
            {"tokenizer_class": tokenizer.class_name, **named, "chat_template": source}
        )

    async def models(self) -> Response:
        """The served model, under each of its names."""
        cards = [self._card(name) for name in self._config.model_names()]
        return json_response({"object": "list", "data": cards})

    async def model(self, name: str) -> Response:
        """The served model, under one of its names."""
        self._check_model(name)
        return json_response(self._card(name))

    async def health(self) -> Response:
        """200 and no body while the engine takes requests, or else 503."""
        self._dispatcher.check_health()
        return Response()

    async def version(self) -> Response:
        """cpuinfer's version."""
        return json_response({"version": self.release})

    async def metrics(self) -> Response:
        """Prometheus metrics, under vLLM's names."""
        return Response(self._metrics.render(), media_type=metrics.CONTENT_TYPE)

    def _card(self, name: str) -> dict[str, object]:
        return {
            "id": name,
            "object": "model",
            "created": self._created,
            "owned_by": "cpuinfer",
            "root": self._config.model,
            "max_model_len": self._loaded.engine.max_model_len,
        }

    def _check_model(self, name: str | None) -> None:
        if name and name not in self._config.model_names():
            raise HttpError(404, f"The model `{name}` does not exist.", "model")

    async def _read(self, request: Request, kind: type[B]) -> tuple[B, int]:
        data = await read_body(request, self._config.max_body_bytes)
        body = await self._workers.run(len(data), lambda: kind.checked(parse_object(data)))
        self._check_model(body.model)
        return body, len(data)

    async def _convert(
        self, request: Request, kind: type[B], convert: Callable[[B], bytes]
    ) -> Response:
        body, size = await self._read(request, kind)
        return Response(await self._workers.run(size, convert, body), media_type="application/json")

    async def _generate(
        self, request: Request, kind: type[G], prepare: Callable[[G], Reply]
    ) -> Response:
        arrived_at = time.monotonic()
        self._dispatcher.check_room()
        body, size = await self._read(request, kind)
        grammar = bool(body.response_format or body.as_sent("tools"))
        reply = await self._workers.run(size, prepare, body, grammar=grammar)
        reply.job.arrived_at = arrived_at
        return Answer(reply, self._dispatcher, self._workers)
