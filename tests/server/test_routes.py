import json
from http.client import HTTPConnection
from importlib.metadata import version

import pytest

from tests.support.calling import COMPLETIONS, address, post, wait_for_idle
from tests.support.serving import wait_until

HISTOGRAM_COUNTS = {  # What one prompt with two choices of five tokens adds.
    "time_to_first_token_seconds": 2,
    "inter_token_latency_seconds": 8,
    "e2e_request_latency_seconds": 2,
    "request_queue_time_seconds": 2,
    "request_prompt_tokens": 2,
    "request_generation_tokens": 2,
    "request_time_per_output_token_seconds": 2,
    "request_prefill_time_seconds": 2,
    "request_decode_time_seconds": 2,
    "request_inference_time_seconds": 2,
    "request_params_n": 1,
    "request_params_max_tokens": 2,
    "request_max_num_generation_tokens": 1,
}


def test_health_and_version(server):
    response = server.http.get("/health")
    assert (response.status_code, response.content) == (200, b"")
    assert server.http.head("/health").status_code == 200
    assert server.http.get("/version").json() == {"version": version("cpuinfer")}


def test_tokenize_and_detokenize_keep_special_tokens(server):
    text = "a é<|im_end|>"
    body = {"prompt": text, "add_special_tokens": False, "return_token_strs": True}
    reply = post(server, "/tokenize", **body)
    assert (reply["count"], reply["max_model_len"]) == (5, 32768)
    assert reply["token_strs"] == ["a", "Ġ", "Ã", "©", "<|im_end|>"]
    assert post(server, "/detokenize", tokens=reply["tokens"]) == {"prompt": text}


def test_tokenizer_info_names_the_special_tokens_and_the_template(server):
    info = server.http.get("/tokenizer_info").json()
    assert info.keys() == {
        "tokenizer_class",
        "bos_token",
        "eos_token",
        "pad_token",
        "chat_template",
    }
    assert info["eos_token"] == "<|im_end|>"
    assert "<|im_start|>" in info["chat_template"]


def test_one_connection_serves_any_framing_after_streams_and_errors(server):
    connection = HTTPConnection(*address(server))

    def status(body, **headers):
        connection.request("POST", COMPLETIONS, body, headers)
        response = connection.getresponse()
        response.read()
        return response.status

    good = json.dumps({"prompt": "Hi", "max_tokens": 2, "stream": True}).encode()
    assert status(good) == 200
    first_socket = connection.sock
    assert status(b"{") == 400
    assert status(b"\xef\xbb\xbf" + good, Authorization="Bearer ") == 200
    assert status(iter([good[:7], good[7:]])) == 200  # Chunked.
    assert status(good, **{"Content-Type": "application/x-www-form-urlencoded"}) == 200
    assert connection.sock is first_socket
    connection.close()


def test_metrics_count_a_request_under_vllms_names(server):
    expected = {f"{name}_count": count for name, count in HISTOGRAM_COUNTS.items()}
    expected |= {"prompt_tokens_total": 3, "generation_tokens_total": 10}
    expected |= {"request_success_total": 2, "request_generation_tokens_sum": 10}
    expected |= {"prefix_cache_hits_total": 0, "num_preemptions_total": 0}
    expected |= {"prefix_cache_queries_total": 3}
    labels = {"model_name": "tiny", "engine": "0"}
    wait_for_idle(server)
    before = {name: server.metric(name, **labels) for name in expected}
    post(server, COMPLETIONS, prompt=[7, 8, 9], n=2, max_tokens=5, ignore_eos=True)
    assert {name: server.metric(name, **labels) - before[name] for name in expected} == expected

    response = server.http.get("/metrics")
    assert response.headers["content-type"].startswith("text/plain; version=0.0.4")
    assert all(line.startswith(("vllm:", "# ")) for line in response.text.splitlines())
    assert server.metric("iteration_tokens_total_sum") >= 3 + 8
    count = server.metric("request_params_n_count")
    assert server.metric("request_params_n_bucket", le="+Inf") == count


def test_metrics_count_drafted_and_accepted_tokens(server):
    post(server, COMPLETIONS, prompt="a" * 40, max_tokens=60, logit_bias={"97": 100})
    names = ("drafts", "accepted_tokens", "draft_tokens")
    drafts, accepted, drafted = (server.metric(f"spec_decode_num_{n}_total") for n in names)
    assert 0 < drafts <= drafted >= accepted > 0


def test_the_log_has_throughput_and_no_prompts(server):
    post(server, COMPLETIONS, prompt="a private prompt")
    server.http.post(COMPLETIONS, json={"prompt": "a private prompt", "n": "private"})
    wait_until(lambda: " tokens/s, generation " in server.log(), 20)
    assert "private" not in server.log()


@pytest.mark.parametrize("origin", ["http://page.example", "null"])
def test_web_pages_are_refused_by_default(server, origin):
    response = server.http.post(COMPLETIONS, json={"prompt": "Hi"}, headers={"Origin": origin})
    assert response.status_code == 403
    assert "--allowed-origins" in response.json()["error"]["message"]


def test_no_page_loads_from_elsewhere(server):
    assert {server.http.get(path).status_code for path in ("/docs", "/redoc")} == {404}
