"""Who may call the server: browser origins and API keys. They act before a body is read."""

import hashlib
import hmac
import ipaddress
import os
from collections.abc import Callable, Collection, Sequence
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from cpuinfer.errors import Kind, RequestError
from cpuinfer.server.apis.route import Route
from cpuinfer.server.config import ServerConfig

Check = Callable[[Scope], RequestError | None]
Refuse = Callable[[Scope, Exception], ASGIApp]


def guarded(
    app: ASGIApp,
    config: ServerConfig,
    routes: Sequence[Route],
    is_public: Callable[[Scope], bool],
    refuse: Refuse,
) -> ASGIApp:
    """Origins are checked first, and keys last, because a browser's preflight carries no key."""
    origins = config.allowed_origins
    if keys := config.keys():
        headers = {route.dialect.key_header for route in routes if route.dialect.key_header}
        app = _behind(_key_check(keys, headers, is_public), refuse, app)
    if origins:
        app = CORSMiddleware(
            app,
            allow_origins=origins,
            allow_methods=sorted({route.method for route in routes}),
            allow_headers=("*",),
            expose_headers=("Retry-After",),
        )
    return app if "*" in origins else _behind(_origin_check(config), refuse, app)


def _behind(check: Check, refuse: Refuse, app: ASGIApp) -> ASGIApp:
    async def guard(scope: Scope, receive: Receive, send: Send) -> None:
        refusal = check(scope)
        await (app if refusal is None else refuse(scope, refusal))(scope, receive, send)

    return guard


def _key_check(
    keys: Sequence[str], key_headers: Collection[str], is_public: Callable[[Scope], bool]
) -> Check:
    # Digests have one length, so a comparison's time tells nothing about a key, not even its size.
    digests = [hashlib.sha256(os.fsencode(key)).digest() for key in keys]

    def is_key(token: str) -> bool:
        shown = hashlib.sha256(token.encode("latin-1").strip()).digest()
        return sum(hmac.compare_digest(shown, digest) for digest in digests) > 0

    def check(scope: Scope) -> RequestError | None:
        headers = Headers(scope=scope)
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        shown = [headers.get(name, "") for name in key_headers]
        shown += [bearer] if scheme.lower() == "bearer" else []
        if any(map(is_key, shown)) or is_public(scope):
            return None
        message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`."
        return RequestError(message, kind=Kind.UNAUTHENTICATED)

    return check


def _origin_check(config: ServerConfig) -> Check:
    keyed = bool(config.keys())

    # CORS alone only hides the reply: any web page could still make a local server work.
    def check(scope: Scope) -> RequestError | None:
        headers = Headers(scope=scope)
        origin = headers.get("origin")
        if origin is None or origin in config.allowed_origins:
            return None
        if _is_own(origin, headers) and (keyed or _cannot_be_rebound(origin, config.host)):
            return None
        message = f"The origin {origin} is not among the server's --allowed-origins."
        return RequestError(message, kind=Kind.FORBIDDEN)

    return check


def _is_own(origin: str, headers: Headers) -> bool:
    """The browser's word counts where it gives one, since a proxy may change `Host`."""
    if site := headers.get("sec-fetch-site"):
        return site == "same-origin"
    return origin.partition("://")[2] == headers.get("host")


def _cannot_be_rebound(origin: str, listening_on: str) -> bool:
    """A site that points its own name at this server would have the same origin as its page."""
    try:
        url = urlsplit(origin)
        if url.scheme != "https" and url.hostname not in ("localhost", listening_on.lower()):
            ipaddress.ip_address(url.hostname or "")
    except ValueError:
        return False
    return True
