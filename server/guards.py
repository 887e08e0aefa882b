"""Who may call the server: browser origins and API keys. They act before a body is read."""

import hashlib
import hmac
import os
from collections.abc import Callable, Sequence

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from cpuinfer.server.errors import HttpError, error_response

Check = Callable[[str, Headers], HttpError | None]


def guarded(app: ASGIApp, keys: Sequence[str], origins: Sequence[str]) -> ASGIApp:
    """Origins are checked first, and keys last, because a browser's preflight carries no key."""
    if keys:
        app = _behind(_key_check(keys), app)
    if origins:
        app = CORSMiddleware(
            app,
            allow_origins=origins,
            allow_methods=("GET", "POST"),
            allow_headers=("*",),
            expose_headers=("Retry-After",),
        )
    return app if "*" in origins else _behind(_origin_check(origins), app)


def _behind(check: Check, app: ASGIApp) -> ASGIApp:
    async def guard(scope: Scope, receive: Receive, send: Send) -> None:
        refusal = check(scope["path"], Headers(scope=scope))
        await (app if refusal is None else error_response(refusal))(scope, receive, send)

    return guard


def _key_check(keys: Sequence[str]) -> Check:
    # Digests have one length, so a comparison's time tells nothing about a key, not even its size.
    digests = [hashlib.sha256(os.fsencode(key)).digest() for key in keys]

    def check(path: str, headers: Headers) -> HttpError | None:
        scheme, _, token = headers.get("authorization", "").partition(" ")
        shown = hashlib.sha256(token.encode("latin-1").strip()).digest()
        matches = sum(hmac.compare_digest(shown, digest) for digest in digests)
        if path == "/health" or (matches and scheme.lower() == "bearer"):
            return None
        message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`."
        return HttpError(401, message, headers={"WWW-Authenticate": "Bearer"})

    return check


def _origin_check(origins: Sequence[str]) -> Check:
    # CORS alone only hides the reply: any web page could still make a local server work.
    def check(path: str, headers: Headers) -> HttpError | None:
        origin = headers.get("origin")
        if origin is None or origin in origins:
            return None
        return HttpError(403, f"The origin {origin} is not among the server's --allowed-origins.")

    return check
