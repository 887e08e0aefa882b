"""The server's log. It never holds up the event loop, and never shows a prompt."""

import os
import re
import threading
from collections.abc import Collection
from contextlib import suppress
from functools import cache
from queue import Full, Queue
from urllib.parse import quote

from starlette.types import Scope

from cpuinfer.errors import RequestError

_WAITING_LINES = 1024  # While the log's reader is further behind, lines are dropped.
_PATH_CHARACTERS = 100
_CAUSE_CHARACTERS = 300
# A message shows the request's text in quotes, which a limit on length may have left open,
_QUOTED = re.compile(r"""`[^`]*`?|(?<!\w)(['"])(?:\\.|.)*?(?:\1|$)""", re.DOTALL)
# or in a detail after its cause, such as a template's or a parser's own words.
_DETAIL = re.compile(r"(: |, not ).*", re.DOTALL)
_SUBJECT = re.compile(r"(?:Prompt \d+: )?(?:[\w.\[\]]+: )?", re.ASCII)  # Such as `messages[0]: `.


def log(line: str) -> None:
    """Write one line to standard error, with every control character escaped."""
    with suppress(Full):
        _waiting_lines().put_nowait(line.encode("unicode_escape") + b"\n")


def log_refusal(scope: Scope, error: RequestError, fields: Collection[str]) -> None:
    """Log a request's status and cause. Of what the cause quotes, only `fields` are shown."""
    path = quote(scope["path"], errors="replace")[:_PATH_CHARACTERS]
    method = scope["method"][:_PATH_CHARACTERS]
    cause = _without_request_text(str(error), fields)[:_CAUSE_CHARACTERS]
    log(f"Refused {method} {path} with {int(error.kind)}: {cause}")


def _without_request_text(message: str, fields: Collection[str]) -> str:
    def hide(quoted: re.Match[str]) -> str:
        return quoted[0] if quoted[0].strip("`") in fields else "(...)"

    message = _QUOTED.sub(hide, message)
    subject = _SUBJECT.match(message)
    start = subject.end() if subject else 0
    return message[:start] + _DETAIL.sub("", message[start:])


@cache
def _waiting_lines() -> Queue[bytes]:
    lines: Queue[bytes] = Queue(_WAITING_LINES)

    def write() -> None:
        while True:
            line = lines.get()
            with suppress(OSError):  # A full or closed log must not stop the server.
                os.write(2, line)

    threading.Thread(target=write, name="log", daemon=True).start()
    return lines
