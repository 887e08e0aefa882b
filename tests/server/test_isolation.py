"""What one caller can learn of another's requests, or take from them."""

import asyncio
import hashlib
import socket

import httpx
import pytest
from starlette.responses import Response

from cpuinfer.server import limits
from cpuinfer.server.config import ServerConfig
from cpuinfer.server.guards import guarded
from tests.support.serving import serving

RESPONSES = "/v1/responses"
ALICE, BOB = ({"Authorization": f"Bearer {key}"} for key in ("alice", "bob"))
BRIEF = {"input": "Hi", "max_output_tokens": 1}


@pytest.fixture(scope="module")
def keyed(tiny_model):
    flags = ("--api-key", "alice", "bob", "--allowed-hosts", "LLM.example.com:8000")
    with serving(tiny_model, *flags) as server:
        yield server


def post(server, path, headers=None, **body):
    response = server.http.post(path, json=body, headers=headers)
    assert response.status_code == 200, response.text
    return response.json()


def complete(server, headers, prompt, **fields):
    fields |= {"max_tokens": 8, "seed": 1, "logprobs": 2}
    reply = post(server, "/v1/completions", headers, prompt=prompt, **fields)
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"], reply["choices"]


@pytest.mark.parametrize("salt", [None, "", "shared"])
def test_keys_share_no_prefix_cache_and_get_the_same_bits(keyed, salt):
    runs = [complete(keyed, key, "secret " * 10, cache_salt=salt) for key in (ALICE, BOB) * 2]
    assert [cached for cached, _ in runs] == [0, 0, 64, 64]
    assert all(choices == runs[0][1] for _, choices in runs)


def test_no_salt_reaches_another_keys_pages(keyed):
    digest = hashlib.sha256(b"alice").hexdigest()
    for salt in (None, "own"):
        complete(keyed, ALICE, "guess " * 10, cache_salt=salt)
    for salt in ("alice", digest, f"{digest}:own", f":{digest}"):
        assert complete(keyed, BOB, "guess " * 10, cache_salt=salt)[0] == 0


def test_a_key_has_one_cache_in_every_api_and_header(keyed):
    messages = [{"role": "user", "content": "every API " * 10}]
    post(keyed, "/v1/chat/completions", ALICE, messages=messages, max_tokens=1)

    def cached(key):
        reply = post(keyed, "/v1/messages", {"x-api-key": key}, messages=messages, max_tokens=1)
        return reply["usage"]["cache_read_input_tokens"]

    assert cached("alice") > 0 == cached("bob")


def test_another_keys_response_looks_like_none(keyed):
    stored = post(keyed, RESPONSES, ALICE, input="Hi", max_output_tokens=8, temperature=0)
    path, item = f"{RESPONSES}/{stored['id']}", {"type": "item_reference"}
    item["id"] = stored["output"][0]["id"]

    def uses(key):
        later = [{"previous_response_id": stored["id"]}, {"input": [item]}]
        replies = [keyed.http.post(RESPONSES, json=BRIEF | each, headers=key) for each in later]
        replies += [keyed.http.request(method, path, headers=key) for method in ("GET", "DELETE")]
        return [(reply.status_code, reply.text) for reply in replies]

    refusals = uses(BOB)
    assert [status for status, _ in refusals] == [404] * 4
    assert [status for status, _ in uses(ALICE)] == [200] * 4
    assert uses(BOB) == refusals  # Now it is gone.


def test_large_metadata_evicts_nobody_elses_response(server):
    first = post(server, RESPONSES, **BRIEF)
    refused = server.http.post(RESPONSES, json=BRIEF | {"metadata": {"a": "x" * 16_000_000}})
    assert (refused.status_code, refused.json()["error"]["param"]) == (400, "metadata")
    large = [
        post(server, RESPONSES, **BRIEF, metadata={"a": "x" * 8_000_000})["id"] for _ in range(17)
    ]
    assert server.http.get(f"{RESPONSES}/{first['id']}").json() == first
    assert server.http.get(f"{RESPONSES}/{large[0]}").status_code == 404


def test_going_on_from_a_large_response_evicts_nobody_elses(server):
    first = post(server, RESPONSES, **BRIEF)
    thought = {"type": "reasoning", "content": "x" * 1_000_000}  # The template leaves it out.
    turns = [{"role": "user", "content": "Hi"}, thought, {"role": "assistant", "content": "Yes"}]
    large = post(server, RESPONSES, **BRIEF | {"input": [*turns, turns[0]]})
    count = limits.STORE_BYTES // len(thought["content"]) + 1
    later = [
        post(server, RESPONSES, **BRIEF, previous_response_id=large["id"]) for _ in range(count)
    ]
    assert server.http.get(f"{RESPONSES}/{first['id']}").json() == first
    assert any(server.http.get(f"{RESPONSES}/{each['id']}").status_code == 404 for each in later)


@pytest.mark.parametrize(
    "host",
    ["site.example", "site.example:8000", "localhost.example", "127.0.0.1.example", "[", ":1"],
)
@pytest.mark.parametrize("path", ["/", "/v1/models", "/metrics", f"{RESPONSES}/resp_1"])
def test_a_foreign_host_is_refused_on_loopback(server, host, path):
    response = server.http.get(path, headers={"Host": host})
    assert response.status_code == 403
    assert "--allowed-hosts" in response.json()["error"]["message"]


def test_local_names_and_addresses_need_no_flag(server):
    names = ["LocalHost", "localhost.:80", "app.localhost", "host.docker.internal:8000"]
    for host in [*names, socket.gethostname(), "[::1]:8000", "10.1.2.3", "0.0.0.0:8000"]:
        assert server.http.get("/v1/models", headers={"Host": host}).status_code == 200, host


def test_a_probe_without_a_host_is_answered(server):
    with socket.create_connection(("127.0.0.1", httpx.URL(server.url).port), 30) as probe:
        probe.sendall(b"GET /health HTTP/1.0\r\n\r\n")
        assert probe.recv(12) == b"HTTP/1.1 200"


@pytest.mark.parametrize(
    ("settings", "on_loopback", "status"),
    [
        ({}, False, 200),
        ({"api_key": ("alice",)}, True, 200),
        ({"ssl_certfile": "certificate.pem"}, True, 200),
        ({"allowed_hosts": ("*",)}, True, 200),
        ({"allowed_hosts": ("other,llm.example.com",)}, True, 200),
        ({"allowed_origins": ("http://llm.example.com",)}, True, 200),
        ({"allowed_origins": ("*",)}, True, 403),
        ({"allowed_hosts": ("localhost",)}, False, 403),
    ],
)
def test_where_a_name_is_checked(settings, on_loopback, status):
    def refuse(_, error):
        return Response(status_code=int(error.kind))

    config = ServerConfig(**settings)
    app = guarded(Response(), config, [], lambda _: True, refuse, on_loopback=on_loopback)
    client = httpx.AsyncClient(transport=httpx.ASGITransport(app))
    assert asyncio.run(client.get("http://llm.example.com/")).status_code == status


def test_allowed_hosts_are_enforced_beside_a_key(keyed):
    statuses = [
        keyed.http.get("/v1/models", headers=ALICE | {"Host": host}).status_code
        for host in ("llm.example.com", "example.com")
    ]
    assert statuses == [200, 403]
