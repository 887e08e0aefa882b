"""The OpenAPI spec, from the routes' own declarations."""

import inspect
from collections.abc import Sequence

from pydantic.json_schema import models_json_schema
from starlette.routing import compile_path

from cpuinfer.server.apis.body import Body
from cpuinfer.server.apis.models import RELEASE
from cpuinfer.server.apis.route import Route
from cpuinfer.server.config import ServerConfig
from cpuinfer.server.wire import Json


def describe(routes: Sequence[Route], config: ServerConfig) -> Json:
    kinds = dict.fromkeys(k for r in routes for k in (r.body, r.error_style.error_schema) if k)
    references, schemas = models_json_schema(
        [(kind, "validation") for kind in kinds], ref_template="#/components/schemas/{model}"
    )

    def content(kind: type[Body]) -> Json:
        return {"application/json": {"schema": references[kind, "validation"]}}

    keyed = bool(config.keys())
    paths: dict[str, Json] = {}
    for route in routes:
        _, path, parameters = compile_path(route.path)
        media: Json = {kind: {} for kind in (route.media_type, route.stream_type) if kind}
        refusal = {"description": "An error", "content": content(route.error_style.error_schema)}
        success = {"description": "The reply", "content": media}
        operation: Json = {
            "operationId": route.handler.__name__,
            "description": inspect.getdoc(route.handler) or "",
            "parameters": [
                {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
                for name in parameters
            ],
            "responses": {"200": success, "4XX": refusal, "5XX": refusal},
        }
        if route.body:
            operation["requestBody"] = {"required": True, "content": content(route.body)}
        if keyed and not route.public:
            operation["security"] = [{"key": []}]
        paths.setdefault(path, {})[route.method.lower()] = operation
    components: Json = {"schemas": schemas["$defs"]}
    if keyed:
        components["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    info = {"title": "cpuinfer", "version": RELEASE}
    spec = {"openapi": "3.1.0", "info": info, "servers": [{"url": config.root_path or "/"}]}
    return spec | {"paths": paths, "components": components}
