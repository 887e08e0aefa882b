"""Plain HTTP calls to a `tests.support.serving.Server`."""

import json
import socket
from urllib.parse import urlsplit

from tests.support.serving import wait_until

COMPLETIONS = "/v1/completions"
CHAT = "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Hello"}]
# With a context of 32768 this outlasts any test.
ENDLESS = {"prompt": "On and on", "max_tokens": 30000, "n": 4, "ignore_eos": True}


def strict_json(text):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=refuse)


def post(server, path, **body):
    response = server.http.post(path, json=body)
    assert response.status_code == 200, response.text
    return strict_json(response.text)


def events(text):
    """The chunks of a whole event stream, whose framing is checked."""
    *blocks, done, rest = text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    blocks = [block for block in blocks if block != ": keep-alive"]
    assert all(block.startswith("data: {") and len(block.splitlines()) == 1 for block in blocks)
    return [strict_json(block.removeprefix("data: ")) for block in blocks]


def stream(server, path, **body):
    response = server.http.post(path, json={**body, "stream": True})
    assert response.status_code == 200, response.text
    assert response.headers["content-type"].startswith("text/event-stream")
    return events(response.text)


def raw_request(path, body):
    data = json.dumps(body).encode()
    head = f"POST {path} HTTP/1.0\r\nContent-Length: {len(data)}\r\n\r\n"
    return head.encode() + data


def address(server):
    url = urlsplit(server.url)
    return url.hostname, url.port


def send(server, path, **body):
    """Send a request, and return its socket unread. HTTP/1.0, so the reply ends with it."""
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.settimeout(60)
    connection.connect(address(server))
    connection.sendall(raw_request(path, body))
    return connection


def split_reply(data):
    """A raw reply's status and body; uvicorn chunks a stream even for HTTP/1.0."""
    head, _, body = data.partition(b"\r\n\r\n")
    if b"transfer-encoding: chunked" in head:
        body = b"".join(body.split(b"\r\n")[1::2])
    return int(head.split()[1]), body.decode()


def read_reply(connection):
    with connection, connection.makefile("rb") as file:
        return split_reply(file.read())


def wait_for_idle(server, seconds=10):
    gauges = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
    wait_until(lambda: not any(server.metric(name) for name in gauges), seconds)
