"""Adapters over HTTP, on two ranks, and in a batch."""

import json
import sys

import pytest

from tests.support.checking import check, process
from tests.support.serving import serving

REQUEST = {"prompt": "Once upon a time", "temperature": 0, "logprobs": 0, "ignore_eos": True}


@pytest.fixture(scope="module")
def http(tiny_model, adapters):
    flags = ("--served-model-name", "base", "--lora-modules", f"one={adapters / 'one'}")
    with serving(tiny_model, *flags, "--lora-dir", adapters, ranks=2) as server:
        yield server.http


def complete(http, model, **fields):
    reply = http.post("/v1/completions", json=REQUEST | {"model": model} | fields).json()
    assert reply["model"] == model
    return reply["system_fingerprint"], reply["choices"][0]["logprobs"]["token_logprobs"]


def load(http, name, path, **fields):
    return http.post("/v1/load_lora_adapter", json={"lora_name": name, "lora_path": path} | fields)


def test_the_model_of_a_request_picks_an_adapter(http):
    listed = [(model["id"], model["parent"]) for model in http.get("/v1/models").json()["data"]]
    assert listed[:2] == [("base", None), ("one", "base")]
    base, one = complete(http, "base"), complete(http, "one")
    assert base[0] != one[0]
    assert base[1] != one[1]
    messages = [{"role": "user", "content": "Hi"}]
    for path, body in (
        ("/v1/chat/completions", {"messages": messages, "max_tokens": 2}),
        ("/v1/messages", {"messages": messages, "max_tokens": 2}),
        ("/v1/responses", {"input": "Hi", "max_output_tokens": 2}),
    ):
        reply = http.post(path, json=body | {"model": "one"}).json()
        assert (reply["model"], reply["system_fingerprint"]) == ("one", one[0])


def test_a_running_request_keeps_the_adapter_that_it_began_with(http, adapters):
    assert load(http, "live", "one").status_code == 200
    expected = complete(http, "one", max_tokens=1500)
    streamed = REQUEST | {"model": "live", "max_tokens": 1500, "stream": True}
    with http.stream("POST", "/v1/completions", json=streamed) as response:
        assert "load_inplace" in load(http, "live", "two").json()["error"]["message"]
        assert load(http, "live", str(adapters / "two"), load_inplace=True).status_code == 200
        assert complete(http, "live") != complete(http, "one")
        assert http.post("/v1/unload_lora_adapter", json={"lora_name": "live"}).status_code == 200
        chunks = [json.loads(line[6:]) for line in response.iter_lines() if line[6:7] == "{"]
    assert [x for c in chunks for x in c["choices"][0]["logprobs"]["token_logprobs"]] == expected[1]
    assert http.post("/v1/completions", json=REQUEST | {"model": "live"}).status_code == 404
    assert http.post("/v1/unload_lora_adapter", json={"lora_name": "live"}).status_code == 404


def test_only_the_named_folder_is_read(http, adapters, tiny_model):
    (adapters / "link").symlink_to(tiny_model)
    for path in (str(tiny_model), "../" + tiny_model.name, "link", "someone/adapter", "a\0b"):
        assert "within --lora-dir" in load(http, "x", path).json()["error"]["message"]
    assert "not an adapter" in load(http, "x", ".").json()["error"]["message"]
    assert load(http, "base", "one", load_inplace=True).status_code == 400


def test_the_routes_are_off_by_default(tiny_model, adapters):
    with serving(tiny_model, "--enable-lora") as server:
        response = load(server.http, "x", str(adapters / "one"))
    assert response.status_code == 403
    assert "--lora-dir" in response.text


def test_a_batch_is_audited_and_resumed_only_under_its_adapter(tiny_model, adapters, tmp_path):
    requests, results = tmp_path / "requests.jsonl", tmp_path / "results.jsonl"
    bodies = [REQUEST, REQUEST | {"model": "mine"}]
    lines = [
        {"custom_id": f"{n}", "url": "/v1/completions", "body": b} for n, b in enumerate(bodies)
    ]
    requests.write_text("\n".join(map(json.dumps, lines)))
    command = [sys.executable, "-m", "cpuinfer", "run-batch", "-i", requests, "-o", results]
    flags = ["--model", tiny_model, "--lora-modules"]
    assert "2 of 2" in process(*command, *flags, f"mine={adapters / 'one'}").stderr
    status, audit = check("--audit", requests, results, *flags, f"mine={adapters / 'one'}")
    assert (status, [each["status"] for each in audit.values()]) == (0, ["pass"] * 2)
    assert "another model's" in process(*command, *flags, f"mine={adapters / 'two'}").stderr
