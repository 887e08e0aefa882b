"""--url, against our own server and against mocks on loopback."""

import json
import socket
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count

import pytest

from cpuinfer.cb_check import remote
from cpuinfer.errors import CpuinferError
from tests.support.checking import check
from tests.support.serving import serving


@contextmanager
def mock(answer, route="/v1/completions", field="prompt"):
    """`answer(repeat, crowded)` gives a completion, a status and bytes, or None to hang up."""
    seen, active = set(), set()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.reply({"data": [{"id": "mock"}]} if self.path == "/v1/models" else (404, b""))

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            prompt = body[field]
            active.add(self)
            time.sleep(0.02)
            content = answer(prompt in seen, len(active) > 1)
            seen.add(prompt)
            active.remove(self)
            self.reply(content if self.path == route else (404, b""))

        def reply(self, content):
            if content is None:
                return
            status, body = (
                content if type(content) is tuple else (200, json.dumps(content).encode())
            )
            self.send_response(status)
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 32

    with Server(("127.0.0.1", 0), Handler) as server:
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
            thread.join()


def completion(last="b", logprob=-0.5, cached=None):
    logprobs = {"tokens": ["a", last], "token_logprobs": [-1.0, logprob], "top_logprobs": None}
    usage = {"prompt_tokens_details": {"cached_tokens": cached}}
    return {"choices": [{"text": "a" + last, "logprobs": logprobs}], "usage": usage}


def test_our_own_server_passes(tiny_model):
    with serving(tiny_model, "--api-key", "test-key") as server:
        status, found = check("--url", server.url, "--api-key", "test-key")
        with pytest.raises(CpuinferError, match="answered 401"):
            check("--url", server.url)
    assert (status, found["warm cache"]["status"], found["concurrent"]["status"]) == (
        0,
        "pass",
        "pass",
    )


@pytest.mark.parametrize("path", ["", "/v1/", "/v1/chat/completions"])
def test_a_logprob_that_moves_with_the_batch_is_caught(path):
    with mock(lambda _, crowded: completion(logprob=-0.5 - crowded * 2**-30)) as url:
        status, found = check("--url", url + path)
    difference = found["concurrent"]["differences"][0]
    assert (status, difference["position"], difference["size"]) == (1, 1, 2**-30)
    assert found["warm cache"]["status"] == "skipped"


def test_a_token_that_moves_with_the_cache_is_caught_in_the_content_format():
    def answer(repeat, _):
        entry = {"token": "warm" if repeat else "cold", "logprob": -1.0, "top_logprobs": []}
        return {"choices": [{"text": "", "logprobs": {"content": [entry]}}]}

    with mock(answer) as url:
        difference = check("--url", url)[1]["warm cache"]["differences"][0]
    assert (difference["expected_token"], difference["actual_token"]) == ("cold", "warm")


def test_without_logprobs_the_text_is_compared_and_the_report_says_so():
    with mock(lambda _, crowded: {"choices": [{"text": "abc" if crowded else "ab"}]}) as url:
        status, found = check("--url", url, "--model", "other")
    assert (status, found["concurrent"]["differences"][0]["position"]) == (1, 2)
    assert "no logprobs" in found["alone"]["evidence"]


@pytest.mark.parametrize(("drift", "verdict"), [(0, "pass"), (2**-30, "differs")])
def test_an_embedding_that_moves_with_the_batch_is_caught(drift, verdict):
    def answer(_, crowded):
        return {"data": [{"embedding": [0.25, 0.5 + crowded * drift]}]}

    with mock(answer, "/v1/embeddings", "input") as url:
        found = check("--url", f"{url}/v1/embeddings")[1]["concurrent"]
    assert found["status"] == verdict
    assert {each["position"] for each in found["differences"]} == ({1} if drift else set())


def test_empty_answers_prove_nothing():
    with mock(lambda *_: {"choices": [{"text": ""}]}) as url:
        status, found = check("--url", url)
    assert (status, found["alone"]["status"]) == (1, "unproven")


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (lambda *_: (500, b"out of\nmemory"), "answered 500: out of memory"),
        (lambda *_: (200, b"<html>"), "did not answer with JSON"),
        (lambda *_: {"choices": []}, "did not answer with a completion"),
        (lambda *_: ["choices"], "did not answer with a completion"),
        (
            lambda repeat, _: {"choices": [{"text": str(repeat)}], "system_fingerprint": repeat},
            "several fingerprints",
        ),
    ],
)
def test_a_server_that_cannot_be_checked_is_not_called_nondeterministic(answer, cause):
    with mock(answer) as url, pytest.raises(CpuinferError, match=cause):
        check("--url", url)


def test_equal_bits_pass_under_several_fingerprints():
    with mock(lambda repeat, _: completion() | {"system_fingerprint": f"fp_{repeat}"}) as url:
        assert check("--url", url)[0] == 0


def test_a_server_that_takes_only_openais_fields_is_asked_with_those():
    numbers = count()
    with mock(lambda *_: completion() if next(numbers) else (400, b"Unknown field top_k")) as url:
        assert check("--url", url)[0] == 0


def restarting(monkeypatch, outage, back, later):
    """Its third request and those up to `back` meet the `outage`; then it answers `later`."""
    monkeypatch.setattr(remote, "_PAUSES", (0, 0, 0))
    numbers = count()
    return mock(
        lambda *_: completion() if (n := next(numbers)) < 2 else later if n >= back else outage
    )


@pytest.mark.parametrize("outage", [None, (500, b"Request failed"), (503, b"stopping")])
def test_a_request_that_a_restart_cuts_off_is_asked_again_and_reported(monkeypatch, outage):
    with restarting(monkeypatch, outage, 5, completion()) as url:
        status, found = check("--url", url)
    assert (status, found["concurrent"]["status"]) == (0, "pass")
    assert found["asked again"]["evidence"].startswith("3 cut off, first: ")


def test_an_embedding_that_is_cut_off_is_asked_again_too():
    numbers, vector = count(), {"data": [{"embedding": [0.25]}]}
    with mock(lambda *_: None if next(numbers) == 2 else vector, "/v1/embeddings", "input") as url:
        found = check("--url", f"{url}/v1/embeddings")[1]
    assert found["concurrent"]["status"] == "pass"
    assert found["asked again"]["evidence"].startswith("1 cut off")


def test_a_replica_that_comes_back_with_other_bits_is_caught(monkeypatch):
    with restarting(monkeypatch, None, 3, completion(logprob=-0.25)) as url:
        status, found = check("--url", url)
    assert (status, found["concurrent"]["status"]) == (1, "differs")


@pytest.mark.parametrize(
    ("outage", "back", "cause"),
    [(None, 6, "No answer from"), ((500, b'{"error": "NaN"}'), 3, "answered 500: .*NaN")],
)
def test_a_server_that_stays_away_or_fails_by_itself_ends_the_check(
    monkeypatch, outage, back, cause
):
    failing = restarting(monkeypatch, outage, back, completion())
    with failing as url, pytest.raises(CpuinferError, match=cause):
        check("--url", url)


def test_a_port_where_nobody_listens_is_named():
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{ours.getsockname()[1]}"
        with pytest.raises(CpuinferError, match=f"No answer from {url}"):
            check("--url", url)
        with pytest.raises(CpuinferError, match="cannot set the server's --dtype"):
            check("--url", url, "--dtype", "fp16")


@pytest.mark.parametrize("url", ["", "no scheme", "http://"])
def test_what_is_not_an_http_address_is_refused(url):
    with pytest.raises(CpuinferError, match="--url must look like"):
        check("--url", url)
