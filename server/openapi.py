"""The OpenAPI spec, which FastAPI derives from the signatures of the routes' handlers."""

import warnings
from collections.abc import Sequence
from functools import partial

from fastapi import Response, Security
from fastapi.openapi.utils import get_openapi
from fastapi.routing import APIRoute
from fastapi.security import HTTPBearer
from pydantic.warnings import UnsupportedFieldAttributeWarning

from cpuinfer.server.apis.models import RELEASE
from cpuinfer.server.apis.route import Route
from cpuinfer.server.config import ServerConfig
from cpuinfer.server.wire import Json


def describe(routes: Sequence[Route], config: ServerConfig) -> Json:
    """Build the spec. Reading the signatures is slow, so it is not done at the start."""
    # FastAPI provokes this itself, and hides it only for models whose build is not deferred.
    warnings.filterwarnings("ignore", category=UnsupportedFieldAttributeWarning)
    return get_openapi(
        title="cpuinfer",
        version=RELEASE,
        servers=[{"url": config.root_path or "/"}],
        routes=[_operation(route, keyed=bool(config.keys())) for route in routes],
    )


def _operation(route: Route, keyed: bool) -> APIRoute:
    media: Json = {kind: {} for kind in (route.media_type, route.stream_type) if kind}
    error = {"description": "An error", "model": route.error_style.error_schema}
    needs_key = keyed and not route.public
    return APIRoute(
        route.path,
        partial(route.handler, None),  # The context is no part of a request.
        methods=[route.method],
        name=route.handler.__name__,
        description=route.handler.__doc__,
        response_model=None,
        response_class=Response,
        responses={200: {"content": media}, "4XX": error, "5XX": error},
        dependencies=[Security(HTTPBearer(scheme_name="key"))] if needs_key else [],
    )
