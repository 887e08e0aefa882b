"""The chat page at /: one document, which may run only its own script and call only this server."""

import base64
import hashlib
from functools import cache
from importlib.resources import files
from string import Template

from starlette.responses import HTMLResponse, Response

from cpuinfer.server.apis.context import Context


def page(context: Context) -> Response:
    """A page for chatting. It holds nothing about the model, and asks for the key itself."""
    text, policy = _document(context.models.generator is not None)
    headers = {
        "Content-Security-Policy": policy,
        "Cache-Control": "no-cache",
        "X-Content-Type-Options": "nosniff",
    }
    return HTMLResponse(text, headers=headers)


@cache
def _document(generates: bool) -> tuple[str, str]:
    """The page's HTML, and its Content-Security-Policy."""
    html, style, script = (
        (files(__name__) / f"page.{kind}").read_text("utf-8") for kind in ("html", "css", "js")
    )
    policy = (
        f"default-src 'none'; script-src {_digest(script)}; style-src {_digest(style)}; "
        "connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; "
        "frame-ancestors 'none'; require-trusted-types-for 'script'"
    )
    mode = "chat" if generates else "retrieval"
    return Template(html).substitute(style=style, script=script, mode=mode), policy


def _digest(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
