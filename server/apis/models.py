"""What is served, and by which version."""

from importlib import metadata

from cpuinfer.server.apis.openai import OPENAI
from cpuinfer.server.apis.route import Context, Route
from cpuinfer.server.wire import Json

RELEASE = metadata.version("cpuinfer")


def routes() -> list[Route]:
    return [
        Route("GET", "/v1/models", models, OPENAI),
        Route("GET", "/v1/models/{name:path}", model, OPENAI),
        Route("GET", "/version", version, OPENAI),
    ]


def models(context: Context) -> Json:
    """The served model, under each of its names."""
    return {"object": "list", "data": [model(context, n) for n in context.config.model_names()]}


def model(context: Context, name: str) -> Json:
    """The served model, under one of its names."""
    context.check_model(name)
    return {
        "id": name,
        "object": "model",
        "created": context.started_at,
        "owned_by": "cpuinfer",
        "root": context.config.model,
        "max_model_len": context.loaded.engine.max_model_len,
    }


def version(context: Context) -> Json:
    """cpuinfer's version."""
    return {"version": RELEASE}
