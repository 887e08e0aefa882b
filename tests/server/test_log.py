import asyncio
import uuid
from types import SimpleNamespace

import pytest

from cpuinfer.engine.request import Stats
from cpuinfer.server import metrics
from tests.support.calling import CHAT, COMPLETIONS, HELLO
from tests.support.serving import wait_until

SECRET = "secret"
TOOL = {"type": "function", "function": {"name": SECRET}}


def logged_by(server, request):
    """The one line that `request` logs. The log lags, so two other refusals mark its place."""
    mark = f"/{uuid.uuid4().hex}"
    server.http.get(mark)
    request()
    server.http.get(mark)
    wait_until(lambda: server.log().count(mark) == 2, 20)
    between = server.log().split(mark)[1].splitlines()[1:-1]
    (line,) = (line for line in between if "tokens/s" not in line)
    return line


@pytest.mark.parametrize(
    ("path", "fields", "told"),
    [
        (COMPLETIONS, {"n": SECRET}, "400: n: Input should be a valid integer"),
        (COMPLETIONS, {"model": SECRET}, "404: The model (...) does not exist."),
        (
            COMPLETIONS,
            {"prompt": SECRET * 9000},
            "400: This model's maximum context length is 32768",
        ),
        (COMPLETIONS, {"regex": f"({SECRET}"}, "cannot be enforced"),
        (COMPLETIONS, {"grammar": f"{SECRET} ::= {SECRET} ("}, "400: "),
        (COMPLETIONS, {"logit_bias": {SECRET: 1}}, "400: logit_bias"),
        (COMPLETIONS, {"json_schema": {"$ref": f"#/{SECRET}"}}, "cannot be enforced"),
        (CHAT, {"tools": [TOOL, TOOL]}, "400: Two tools are named (...)."),
        (CHAT, {"tool_choice": "required"}, "`tool_choice` is required, but there are no `tools`"),
        (CHAT, {"messages": [{"role": SECRET, "content": SECRET}]}, "400: "),
        (
            "/v1/messages",
            {"messages": [{"role": "user", "content": [{"type": f"'{SECRET}\" " * 20}]}]},
            "400: messages[0]",
        ),
        (
            COMPLETIONS,
            {"stream": True, "min_tokens": 1, "stop_token_ids": list(range(259))},
            "400: ",
        ),
    ],
)
def test_a_refusal_is_one_line_without_the_requests_text(server, path, fields, told):
    body = ({"prompt": SECRET} if path == COMPLETIONS else {"messages": HELLO}) | fields
    line = logged_by(server, lambda: server.http.post(path, json=body))
    assert line.startswith(f"Refused POST {path} with ")
    assert told in line
    assert SECRET not in line


def test_a_path_or_header_cannot_forge_a_line_or_move_the_cursor(server):
    line = logged_by(server, lambda: server.http.get("/a%0AServing%20%1B[2J"))
    assert line == "Refused GET /a%0AServing%20%1B%5B2J with 404: Not Found"
    line = logged_by(server, lambda: server.http.get("/", headers={"Origin": b"a\x9b2J\x85b"}))
    assert line.startswith(r"Refused GET / with 403: The origin a\x9b2J\x85b is not among")


def test_a_step_that_outlasts_the_logs_interval_gives_its_true_rate(monkeypatch):
    busy = Stats(running=1, pages_total=1, steps=1)
    figures, clock, lines = SimpleNamespace(stats=busy), SimpleNamespace(now=0), []

    async def sleep(seconds):
        clock.now += seconds
        if clock.now == 20:
            figures.stats = busy._replace(steps=2, prompt_tokens=256)
        elif clock.now > 20:
            raise TimeoutError

    monkeypatch.setattr(metrics, "asyncio", SimpleNamespace(sleep=sleep))
    monkeypatch.setattr(metrics, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(metrics, "log", lines.append)
    with pytest.raises(TimeoutError):
        asyncio.run(metrics.log_activity(figures))
    assert [line.partition(",")[0] for line in lines] == ["Prompt 12.8 tokens/s"]
