"""The ASGI application and its OpenAPI spec."""

from collections.abc import Mapping
from functools import cache
from typing import Any

from fastapi import FastAPI
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp

from cpuinfer.errors import CpuinferError
from cpuinfer.server import protocol
from cpuinfer.server.config import ServerConfig
from cpuinfer.server.errors import HttpError, error_response
from cpuinfer.server.guards import guarded
from cpuinfer.server.routes import Routes

SCHEMAS = "#/components/schemas/"


def build_app(config: ServerConfig, routes: Routes) -> ASGIApp:
    app = FastAPI(
        title="cpuinfer",
        version=routes.release,
        docs_url=None,  # These two pages load scripts from other sites.
        redoc_url=None,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
        exception_handlers=dict.fromkeys((CpuinferError, HTTPException, Exception), _refuse),
    )
    bodies: dict[str, type[protocol.Body]] = {}
    for path, endpoint, body in (
        ("/v1/completions", routes.completions, protocol.CompletionBody),
        ("/v1/chat/completions", routes.chat_completions, protocol.ChatBody),
        ("/generate", routes.generate, protocol.PromptBody),
        ("/tokenize", routes.tokenize, protocol.TokenizeBody),
        ("/detokenize", routes.detokenize, protocol.DetokenizeBody),
    ):
        app.post(path, operation_id=endpoint.__name__)(endpoint)
        bodies[path] = body
    for path, getter in (
        ("/v1/models", routes.models),
        ("/v1/models/{name:path}", routes.model),
        ("/tokenizer_info", routes.tokenizer_info),
        ("/health", routes.health),
        ("/version", routes.version),
        ("/metrics", routes.metrics),
    ):
        app.get(path, operation_id=getter.__name__)(getter)
    app.head("/health", include_in_schema=False)(routes.health)
    keys, plain = config.keys(), app.openapi
    app.openapi = cache(lambda: _described(plain(), bodies, bool(keys)))  # type: ignore[method-assign]
    return guarded(app, keys, config.allowed_origins)


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        message = f"{error.detail}: {request.method} {request.scope['path']}"
        error = HttpError(error.status_code, message, headers=error.headers)
    return error_response(error)


def _described(
    spec: dict[str, Any], bodies: Mapping[str, type[protocol.Body]], keyed: bool
) -> dict[str, Any]:
    """Add what FastAPI cannot see, because the routes read their bodies themselves."""

    def content(kind: type[protocol.Body]) -> dict[str, Any]:
        return {"application/json": {"schema": {"$ref": SCHEMAS + kind.__name__}}}

    kinds: list[type[protocol.Body]] = [*bodies.values(), protocol.ErrorBody]
    _, schemas = models_json_schema(
        [(kind, "validation") for kind in kinds], ref_template=SCHEMAS + "{model}"
    )
    spec["components"] = {"schemas": schemas["$defs"]}
    refusal = {"description": "An error", "content": content(protocol.ErrorBody)}
    for path, operations in spec["paths"].items():
        for operation in operations.values():
            success = operation["responses"]["200"]
            operation["responses"] = {"200": success, "4XX": refusal, "5XX": refusal}
            if path in ("/health", "/metrics"):
                success["content"] = {"text/plain": {}} if path == "/metrics" else {}
            if body := bodies.get(path):
                operation["requestBody"] = {"required": True, "content": content(body)}
                if issubclass(body, protocol.GenerationBody):
                    stream = "application/x-ndjson" if path == "/generate" else "text/event-stream"
                    success["content"][stream] = {}
            if keyed and path != "/health":
                operation["security"] = [{"key": []}]
    if keyed:
        spec["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    return spec
