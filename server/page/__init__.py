"""The chat page at /. It may run only this server's scripts, and call only this server."""

import base64
import hashlib
from functools import cache
from importlib.resources import files
from string import Template

from starlette.responses import HTMLResponse, Response

from cpuinfer.errors import ErrorKind, RequestError
from cpuinfer.server.apis.context import Context
from cpuinfer.server.apis.openai import OPENAI
from cpuinfer.server.apis.route import Route
from cpuinfer.server.page.markdown import MarkdownBody, markdown

_HEADERS = {"Cache-Control": "no-cache", "X-Content-Type-Options": "nosniff"}
# Under a root path without a last slash, a relative address would lead above the page.
_START = 'import(location.origin + location.pathname.replace(/\\/*$/, "/page/main.js"))'


def routes() -> list[Route]:
    return [
        Route("GET", "/", page, OPENAI, media_type="text/html", public=True),
        Route("GET", "/page/{name}.js", script, OPENAI, media_type="text/javascript", public=True),
        Route("POST", "/page/markdown", markdown, OPENAI, MarkdownBody),
    ]


def page(context: Context) -> Response:
    """A page for chatting. It holds nothing about the model, and asks for the key itself."""
    text, policy = _document(context.models.generator is not None)
    return HTMLResponse(text, headers=_HEADERS | {"Content-Security-Policy": policy})


def script(context: Context, name: str) -> Response:
    """One of the page's modules."""
    if f"{name}.js" not in _scripts():
        raise RequestError("The page has no such script.", kind=ErrorKind.NOT_FOUND)
    return Response(_scripts()[f"{name}.js"], headers=_HEADERS, media_type="text/javascript")


@cache
def _scripts() -> dict[str, bytes]:
    return {file.name: file.read_bytes() for file in (files(__name__) / "scripts").iterdir()}


@cache
def _document(generates: bool) -> tuple[str, str]:
    """The page's HTML, and its Content-Security-Policy."""
    html, style = (
        (files(__name__) / f"page.{kind}").read_text("utf-8") for kind in ("html", "css")
    )
    policy = (
        f"default-src 'none'; script-src 'self' {_digest(_START)}; style-src {_digest(style)}; "
        "connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; "
        "frame-ancestors 'none'; require-trusted-types-for 'script'"
    )
    mode = "chat" if generates else "retrieval"
    return Template(html).substitute(style=style, script=_START, mode=mode), policy


def _digest(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
