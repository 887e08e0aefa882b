import json
import signal
import socket
import subprocess
import sys
import time

import httpx
import pytest

from tests.support.calling import COMPLETIONS, ENDLESS, events, read_reply, send
from tests.support.serving import serve_command, serving, wait_until

# Runs `cpuinfer` with a method that raises once a request has asked for seed 13.
SABOTAGE = """
import sys
from cpuinfer.cli.main import main
from {module} import {owner} as owner
healthy = owner.{method}
def broken(self, argument, *more, **named):
    if getattr(argument, "request", argument).seed == 13:
        raise ZeroDivisionError("planted")
    return healthy(self, argument, *more, **named)
owner.{method} = broken
sys.exit(main())
"""

# Runs `cpuinfer` with a preparation that says when its client has left, and then never ends.
STUCK = """
import sys, time
from cpuinfer.cli.main import main
from cpuinfer.generation.prepare import Preparer
def stuck(self, request, gone):
    print("preparing", file=sys.stderr, flush=True)
    gone.wait()
    print("left", file=sys.stderr, flush=True)
    time.sleep(1000)
Preparer.prepare = stuck
sys.exit(main())
"""


def open_requests(server):
    """A streamed and a plain request, both running."""
    sockets = [send(server, COMPLETIONS, **ENDLESS, stream=stream) for stream in (True, False)]
    wait_until(lambda: server.metric("num_requests_running") == 8)
    return sockets


def assert_both_fail(streamed, plain):
    assert events(read_reply(streamed)[1])[-1]["error"]["code"] == 503
    status, text = read_reply(plain)
    assert (status, json.loads(text)["error"]["code"]) == (503, 503)


def refuses(server):
    try:
        return server.http.get("/health").status_code == 503
    except httpx.TransportError:
        return True


def test_sigterm_stops_admission_drains_what_was_accepted_and_exits_0(long_model):
    with serving(long_model, "--max-num-seqs", 1, "--shutdown-timeout", 100) as server:
        blocker = send(server, COMPLETIONS, **ENDLESS | {"n": 1})  # More would give up a place.
        wait_until(lambda: server.metric("num_requests_running") == 1)
        queued = send(server, COMPLETIONS, prompt="Hi", ignore_eos=True, stream=True)
        wait_until(lambda: server.metric("num_requests_waiting") == 1)
        server.process.send_signal(signal.SIGTERM)
        wait_until(lambda: refuses(server))
        blocker.close()
        chunks = events(read_reply(queued)[1])
        assert (len(chunks), chunks[-1]["choices"][0]["finish_reason"]) == (16, "length")
        assert server.process.wait(20) == 0
        assert "Traceback" not in server.log()


@pytest.mark.parametrize("timeout", [0.2, 100], ids=["timeout", "second signal"])
def test_requests_that_outlast_the_drain_get_503(long_model, timeout):
    with serving(long_model, "--shutdown-timeout", timeout) as server:
        sockets = open_requests(server)
        server.process.send_signal(signal.SIGINT)
        if timeout > 1:
            wait_until(lambda: refuses(server))
            time.sleep(1.1)
            server.process.send_signal(signal.SIGINT)
        assert read_reply(sockets[1])[0] == 503  # The stream's reader never reads.
        assert server.process.wait(20) == 0
        assert "Traceback" not in server.log()
        sockets[0].close()


@pytest.mark.parametrize(
    ("module", "owner", "method"),
    [
        ("cpuinfer.engine.engine", "Engine", "add"),
        ("cpuinfer.generation.detokenizer", "Detokenizer", "read"),
    ],
    ids=["engine thread", "HTTP thread"],
)
def test_a_crash_fails_every_client_and_the_job(long_model, module, owner, method):
    script = SABOTAGE.format(module=module, owner=owner, method=method)
    with serving(long_model, command=lambda w: [sys.executable, "-c", script, *w[3:]]) as server:
        sockets = open_requests(server)
        culprit = send(server, COMPLETIONS, prompt="Hi", seed=13)
        assert_both_fail(*sockets)
        assert read_reply(culprit)[0] == 503
        assert refuses(server)
        assert server.process.wait(20) == 1
        assert "ZeroDivisionError: planted" in server.log()


def test_a_preparation_learns_that_its_client_left_and_cannot_hold_up_the_exit(long_model):
    with serving(long_model, command=lambda w: [sys.executable, "-c", STUCK, *w[3:]]) as server:
        with send(server, COMPLETIONS, prompt="Hi", guided_regex="a"):
            wait_until(lambda: "preparing" in server.log())
            assert server.http.get("/health").status_code == 200
        wait_until(lambda: "left" in server.log())
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(20) == 0


def test_a_busy_port_is_one_line_before_the_model_is_looked_for():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        words = serve_command("/no/such/model", "--port", port)
        result = subprocess.run(words, capture_output=True, text=True, timeout=60)
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    assert f"127.0.0.1:{port}: the port is already in use" in line
