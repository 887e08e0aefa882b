"""The ASGI application: every route behind its guards, and faults as HTTP errors."""

from functools import cache

from starlette import routing
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Match
from starlette.types import Receive, Scope, Send

from cpuinfer.errors import CpuinferError, ErrorKind, RequestError
from cpuinfer.generation.client import EngineClient
from cpuinfer.server import apis
from cpuinfer.server.apis.context import Context
from cpuinfer.server.apis.errors import for_client
from cpuinfer.server.apis.openai import OPENAI
from cpuinfer.server.apis.route import Route
from cpuinfer.server.config import ServerConfig
from cpuinfer.server.guards import guarded
from cpuinfer.server.handler import RequestHandler
from cpuinfer.server.metrics import CONTENT_TYPE, Metrics
from cpuinfer.server.openapi import describe
from cpuinfer.server.page import page
from cpuinfer.server.wire import Json, to_json

_HEADERS = {
    ErrorKind.UNAUTHENTICATED: {"WWW-Authenticate": "Bearer"},
    ErrorKind.OVERLOADED: {"Retry-After": "1"},
}


class App:
    def __init__(
        self,
        config: ServerConfig,
        context: Context,
        client: EngineClient,
        figures: Metrics,
        *,
        on_loopback: bool,
    ) -> None:
        def health(context: Context) -> Response:
            """200 and no body while the engine takes requests, or else 503."""
            client.check_health()
            return Response()

        def metrics(context: Context) -> Response:
            """Prometheus metrics, under vLLM's names."""
            return Response(figures.render(), media_type=CONTENT_TYPE)

        @cache
        def spec() -> Json:
            return describe(routes, config)

        def openapi(context: Context) -> Json:
            """This spec."""
            return spec()

        routes = [
            *apis.routes(),
            Route("GET", "/", page, OPENAI, media_type="text/html", public=True),
            Route("GET", "/health", health, OPENAI, media_type=None, public=True),
            Route("GET", "/metrics", metrics, OPENAI, media_type="text/plain"),
            Route("GET", "/openapi.json", openapi, OPENAI),
        ]
        self._root_path = config.root_path
        self._handler = RequestHandler(context, client, figures, config.max_body_bytes)
        self._paths = [
            (routing.Route(r.path, _Endpoint(self._handler, r), methods=[r.method]), r)
            for r in routes
        ]
        app = Starlette(
            routes=[path for path, _ in self._paths],
            exception_handlers=dict.fromkeys((CpuinferError, HTTPException, Exception), self._fail),
        )
        self._app = guarded(
            app, config, routes, self._is_public, self._refuse, on_loopback=on_loopback
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # Routing strips the root path where it is present, so a proxy may strip it or not.
        path = "/" if scope["path"] == self._root_path else scope["path"]
        await self._app({**scope, "path": path, "root_path": self._root_path}, receive, send)

    def close(self) -> None:
        self._handler.close()

    def _route(self, scope: Scope, least: Match) -> Route | None:
        found = (r for path, r in self._paths if path.matches(scope)[0].value >= least.value)
        return next(found, None)

    def _is_public(self, scope: Scope) -> bool:
        route = self._route(scope, Match.FULL)
        return route is not None and route.public

    def _refuse(self, scope: Scope, fault: Exception) -> Response:
        """In the dialect of the route that was asked for."""
        route, error = self._route(scope, Match.PARTIAL), for_client(fault)
        body = (route.error_style if route else OPENAI).write_error(error)
        return Response(
            to_json(body), int(error.kind), _HEADERS.get(error.kind), "application/json"
        )

    async def _fail(self, request: Request, fault: Exception) -> Response:
        if not isinstance(fault, HTTPException):
            return self._refuse(request.scope, fault)
        message = f"{fault.detail}: {request.method} {request.scope['path']}"
        response = self._refuse(
            request.scope, RequestError(message, kind=ErrorKind(fault.status_code))
        )
        response.headers.update(fault.headers or {})
        return response


class _Endpoint:
    """Starlette gives the bare connection only to an endpoint that is no function."""

    def __init__(self, handler: RequestHandler, route: Route) -> None:
        self._handler = handler
        self._route = route

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._handler.serve(self._route, scope, receive, send)
