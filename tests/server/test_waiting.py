"""What a client gets while its request waits."""

import json
import socket
from contextlib import closing

import openai
import pytest

from tests.support.calling import CHAT, ENDLESS, HELLO, address, raw_request, send
from tests.support.serving import serving, wait_until

HASTY = (
    "import runpy; from cpuinfer.server import connection, streaming; "
    "connection.PROCESSING_SECONDS = streaming.KEEP_ALIVE_SECONDS = 0.05; "
    "runpy.run_module('cpuinfer', run_name='__main__')"
)
BRIEF = {"max_tokens": 2, "seed": 1}


@pytest.fixture(scope="module")
def hasty(long_model):
    """A server with short timers, which runs one sequence at a time."""
    with serving(
        long_model, "--max-num-seqs", 1, command=lambda words: [words[0], "-c", HASTY, *words[3:]]
    ) as running:
        yield running
        assert "Traceback" not in running.log()


@pytest.fixture
def blocker(hasty):
    """A connection whose request keeps all others waiting until it is closed."""
    wait_until(lambda: not hasty.metric("num_requests_running"))
    with closing(send(hasty, "/v1/completions", **ENDLESS | {"n": 1})) as connection:
        wait_until(lambda: hasty.metric("num_requests_running"))
        yield connection


@pytest.mark.parametrize(
    ("path", "body", "sign", "ending"),
    [
        (CHAT, {"messages": HELLO}, ": keep-alive\n\n", "data: [DONE]\n\n"),
        ("/v1/messages", {"messages": HELLO}, "event: ping\n", '"message_stop"}\n\n'),
        ("/generate", {"prompt": "Hi"}, " ", "}\n"),
    ],
)
def test_a_silent_stream_is_kept_alive(hasty, blocker, path, body, sign, ending):
    text = ""
    with hasty.http.stream("POST", path, json=BRIEF | body | {"stream": True}) as reply:
        for piece in reply.iter_text():
            text += piece
            if text.count(sign) >= 2:
                blocker.close()
    assert text.startswith(sign)
    assert text.endswith(ending)
    if path == "/generate":
        assert all(json.loads(line)["text"] for line in text.splitlines())


def test_responses_repeat_an_event_that_the_sdk_takes(hasty, blocker):
    events = []
    with (
        openai.OpenAI(base_url=f"{hasty.url}/v1", api_key="none", max_retries=0) as client,
        client.responses.stream(model="", input="Hi", max_output_tokens=2) as stream,
    ):
        for event in stream:
            events.append(event)
            if len(events) == 4:
                blocker.close()
    assert [event.type for event in events[1:4]] == ["response.in_progress"] * 3
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert events[-1].response.usage.output_tokens == 2


def test_only_fetch_is_told_to_wait_and_it_still_gets_its_status(hasty, blocker):
    stuck = {"prompt": "Hi", "min_tokens": 1, "stop_token_ids": list(range(259))}
    request = raw_request("/v1/completions", stuck).replace(b"1.0", b"1.1\r\nHost: localhost", 1)
    with (
        socket.create_connection(address(hasty), 60) as plain,
        socket.create_connection(address(hasty), 60) as fetch,
    ):
        plain.sendall(request)
        fetch.sendall(request.replace(b"\r\n", b"\r\nSec-Fetch-Mode: cors\r\n", 1))
        statuses = (line.split()[1] for line in fetch.makefile("rb") if line[:5] == b"HTTP/")
        assert [next(statuses), next(statuses)] == [b"102", b"102"]
        blocker.close()
        assert next(status for status in statuses if status != b"102") == b"400"
        assert plain.recv(12) == b"HTTP/1.1 400"
