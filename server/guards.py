"""Checks a request's host name, browser origin and API key, before its body is read."""

import hashlib
import hmac
import ipaddress
import os
import socket
from collections.abc import Callable, Collection, Sequence

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from cpuinfer.errors import ErrorKind, RequestError
from cpuinfer.server.apis.context import ClientIdentity
from cpuinfer.server.apis.route import Route
from cpuinfer.server.config import ServerConfig, host_name

Check = Callable[[Scope], RequestError | None]
Refuse = Callable[[Scope, Exception], ASGIApp]

_KEY_DIGEST = "cpuinfer.key_digest"  # Where the key check leaves it in a request's scope.
# No web site can own these names. By the last two, a container reaches its host.
_LOCAL_NAMES = ("localhost", "host.docker.internal", "host.containers.internal")


def identity_of(scope: Scope) -> ClientIdentity:
    """The sender of a request that has passed the guards."""
    address, _ = scope.get("client") or ("", 0)
    return ClientIdentity(scope.get(_KEY_DIGEST, ""), address)


def guarded(
    app: ASGIApp,
    config: ServerConfig,
    routes: Sequence[Route],
    is_public: Callable[[Scope], bool],
    refuse: Refuse,
    *,
    on_loopback: bool,
) -> ASGIApp:
    """Put the guards before `app`. Keys come last, because a browser's preflight carries none."""
    origins = config.allowed_origins
    if keys := config.keys():
        headers = {route.error_style.key_header for route in routes if route.error_style.key_header}
        app = _behind(_key_check(keys, headers, is_public), refuse, app)
    if origins:
        app = CORSMiddleware(
            app,
            allow_origins=origins,
            allow_methods=sorted({route.method for route in routes}),
            allow_headers=("*",),
            expose_headers=("Retry-After",),
        )
    if "*" not in origins:
        app = _behind(_origin_check(config), refuse, app)
    # A site that points its name at this server (DNS rebinding) has no key and no certificate.
    if config.allowed_hosts or (on_loopback and not keys and not config.ssl_certfile):
        app = _behind(_host_check(config), refuse, app)
    return app


def _behind(check: Check, refuse: Refuse, app: ASGIApp) -> ASGIApp:
    async def guard(scope: Scope, receive: Receive, send: Send) -> None:
        refusal = check(scope)
        await (app if refusal is None else refuse(scope, refusal))(scope, receive, send)

    return guard


def _key_check(
    keys: Sequence[str], key_headers: Collection[str], is_public: Callable[[Scope], bool]
) -> Check:
    # Digests have one length, so a comparison's time tells nothing about a key, not even its size.
    digests = [hashlib.sha256(os.fsencode(key)).hexdigest() for key in keys]

    def is_key(offered: str) -> bool:
        return sum(hmac.compare_digest(offered, digest) for digest in digests) > 0

    def check(scope: Scope) -> RequestError | None:
        headers = Headers(scope=scope)
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        offered = [headers.get(name, "") for name in key_headers]
        if scheme.lower() == "bearer":
            offered.append(bearer)
        for token in offered:
            digest = hashlib.sha256(token.encode("latin-1").strip()).hexdigest()
            if is_key(digest):
                scope[_KEY_DIGEST] = digest
                return None
        if is_public(scope):
            return None
        message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`."
        return RequestError(message, kind=ErrorKind.UNAUTHENTICATED)

    return check


def _host_check(config: ServerConfig) -> Check:
    # The pages of an allowed origin may read replies anyway.
    names = _server_names(config) | {host_name(origin) for origin in config.allowed_origins}

    def check(scope: Scope) -> RequestError | None:
        host = Headers(scope=scope).get("host")  # Health probes over HTTP/1.0 send none.
        if not host or "*" in config.allowed_hosts or _is_trusted(host_name(host), names):
            return None
        message = f"The host {host} is not among the server's --allowed-hosts."
        return RequestError(message, kind=ErrorKind.FORBIDDEN)

    return check


def _origin_check(config: ServerConfig) -> Check:
    keyed = bool(config.keys())
    names = _server_names(config)

    # CORS alone only hides the reply: any web page could still make a local server work.
    def check(scope: Scope) -> RequestError | None:
        headers = Headers(scope=scope)
        origin = headers.get("origin")
        if origin is None or origin in config.allowed_origins:
            return None
        # A site that points its own name at this server has the same origin as our page.
        genuine = keyed or origin.startswith("https://") or _is_trusted(host_name(origin), names)
        if genuine and _is_same_origin(origin, headers):
            return None
        message = f"The origin {origin} is not among the server's --allowed-origins."
        return RequestError(message, kind=ErrorKind.FORBIDDEN)

    return check


def _is_same_origin(origin: str, headers: Headers) -> bool:
    """Whether the origin is this server. Sec-Fetch-Site wins, since a proxy may change `Host`."""
    if site := headers.get("sec-fetch-site"):
        return site == "same-origin"
    return origin.partition("://")[2] == headers.get("host")


def _server_names(config: ServerConfig) -> set[str]:
    return {*_LOCAL_NAMES, socket.gethostname().lower(), config.host.lower(), *config.allowed_hosts}


def _is_trusted(name: str, names: Collection[str]) -> bool:
    """Whether a host name is one of `names`, under .localhost, or an IP address."""
    if name and (name in names or name.endswith(".localhost")):
        return True
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True
