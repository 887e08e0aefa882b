"""The FastAPI application: every route behind its guards, and exceptions as HTTP errors."""

import asyncio
from functools import cache, partial

from fastapi import FastAPI, Request, Response
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException
from starlette.routing import Match
from starlette.types import Receive, Scope, Send

from cpuinfer.errors import CpuinferError, ErrorKind, RequestError
from cpuinfer.generation.client import EngineClient
from cpuinfer.server import apis, page
from cpuinfer.server.apis import adapters
from cpuinfer.server.apis.context import Context
from cpuinfer.server.apis.errors import for_client
from cpuinfer.server.apis.openai import OPENAI
from cpuinfer.server.apis.route import Route
from cpuinfer.server.config import ServerConfig
from cpuinfer.server.guards import guarded
from cpuinfer.server.handler import RequestHandler
from cpuinfer.server.log import log_refusal
from cpuinfer.server.metrics import CONTENT_TYPE, Metrics
from cpuinfer.server.openapi import describe
from cpuinfer.server.wire import Json, to_json

_HEADERS = {
    ErrorKind.UNAUTHENTICATED: {"WWW-Authenticate": "Bearer"},
    ErrorKind.OVERLOADED: {"Retry-After": "1"},
}


class _HandledRoute(APIRoute):
    """A route that FastAPI matches and `RequestHandler` serves.

    FastAPI's own reading of a body requires a JSON Content-Type, and holds up the event loop.
    """

    def __init__(self, route: Route, handler: RequestHandler) -> None:
        methods = ["GET", "HEAD"] if route.method == "GET" else [route.method]
        super().__init__(route.path, lambda: None, methods=methods)
        self.route = route
        self.app = partial(handler.serve, route)  # In place of the call to the endpoint.


class App:
    """The ASGI application that uvicorn runs."""

    def __init__(
        self,
        config: ServerConfig,
        context: Context,
        client: EngineClient,
        registry: Metrics,
        *,
        on_loopback: bool,
    ) -> None:
        def health(context: Context) -> Response:
            """200 and no body while the engine takes requests, or else 503."""
            client.check_health()
            return Response()

        def metrics(context: Context) -> Response:
            """Prometheus metrics, under vLLM's names."""
            return Response(registry.render(), media_type=CONTENT_TYPE)

        spec = cache(lambda: describe(routes, config))

        async def openapi(context: Context) -> Json:
            """This spec."""
            return await asyncio.to_thread(spec)

        routes = [
            *apis.routes(),
            *adapters.routes(),
            *page.routes(),
            Route("GET", "/health", health, OPENAI, media_type=None, public=True),
            Route("GET", "/metrics", metrics, OPENAI, media_type="text/plain"),
            Route("GET", "/openapi.json", openapi, OPENAI),
        ]
        self._root_path = config.root_path
        self._handler = RequestHandler(context, client, registry, config.max_body_bytes)
        self._routes = [_HandledRoute(route, self._handler) for route in routes]
        api = FastAPI(
            routes=[*self._routes],
            exception_handlers=dict.fromkeys((CpuinferError, HTTPException, Exception), self._fail),
            openapi_url=None,  # This also leaves out /docs and /redoc, which load from a CDN.
            telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
        )
        self._app = guarded(
            api, config, routes, self._is_public, self._refuse, on_loopback=on_loopback
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # Routing strips the root path where it is present, so a proxy may strip it or not.
        scope = {**scope, "root_path": self._root_path}
        if scope["path"] == self._root_path:
            scope["path"] = "/"
        await self._app(scope, receive, send)

    def close(self) -> None:
        self._handler.close()

    def _route(self, scope: Scope, least: Match) -> Route | None:
        for handled in self._routes:
            match, _ = handled.matches(scope)
            if match.value >= least.value:
                return handled.route
        return None

    def _is_public(self, scope: Scope) -> bool:
        route = self._route(scope, Match.FULL)
        return route is not None and route.public

    def _refuse(self, scope: Scope, fault: Exception) -> Response:
        """Log an error, and write it in the format of the API that was asked."""
        route = self._route(scope, Match.PARTIAL)
        error = for_client(fault)
        log_refusal(scope, error, route.body.model_fields if route and route.body else ())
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
