"""/v1/models and /version."""

from importlib import metadata

from cpuinfer.retrieval.encoder import Encoder
from cpuinfer.server.apis.context import Context
from cpuinfer.server.apis.openai import OPENAI
from cpuinfer.server.apis.route import Route
from cpuinfer.server.wire import Json

RELEASE = metadata.version("cpuinfer")


def routes() -> list[Route]:
    return [
        Route("GET", "/v1/models", models, OPENAI),
        Route("GET", "/v1/models/{name:path}", model, OPENAI),
        Route("GET", "/version", version, OPENAI),
    ]


def models(context: Context) -> Json:
    """The served models, under each of their names."""
    return {"object": "list", "data": [model(context, n) for n in context.served()]}


def model(context: Context, name: str) -> Json:
    """A served model, under one of its names."""
    found = context.pick(name, list(context.served().values()))
    return {
        "id": name,
        "object": "model",
        "created": context.started_at,
        "owned_by": "cpuinfer",
        "root": found.name if isinstance(found, Encoder) else context.config.model,
        "max_model_len": found.runner.context_length,
    }


def version(context: Context) -> Json:
    """cpuinfer's version."""
    return {"version": RELEASE}
