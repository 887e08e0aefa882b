"""The APIs. Each is a request model and a writer over the generation layer, and needs no HTTP."""

from cpuinfer.server.apis import (
    chat,
    completions,
    infill,
    messages,
    models,
    responses,
    retrieval,
    tokens,
)
from cpuinfer.server.apis.route import Route


def routes() -> list[Route]:
    return [
        *chat.routes(),
        *completions.routes(),
        *infill.routes(),
        *messages.routes(),
        *models.routes(),
        *responses.routes(),
        *retrieval.routes(),
        *tokens.routes(),
    ]
