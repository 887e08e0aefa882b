"""One server, behind a proxy's path, impatient, and with a template that opens a thought."""

import socket
import time

import psutil
import pytest

from tests.support.calling import (
    CHAT,
    COMPLETIONS,
    ENDLESS,
    HELLO,
    address,
    post,
    send,
    stream,
    wait_for_idle,
)
from tests.support.serving import serving, wait_until

TEMPLATE = (
    "{{ greeting }}{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n"
    "<think>\n{% if enable_thinking is false %}</think>\n{% endif %}{% endif %}"
)
LETTERS = {str(letter): 100 for letter in b"abcdef"}
THINK = {"messages": HELLO, "seed": 1, "max_tokens": 40, "logit_bias": LETTERS, "temperature": 1}
PATIENCE = 0.4


@pytest.fixture(scope="module")
def tuned(long_model):
    flags = [
        *("--root-path", "llm/", "--client-timeout", PATIENCE, "--chat-template", TEMPLATE),
        *("--reasoning-parser", "auto", "--default-chat-template-kwargs", '{"greeting": "Hey"}'),
        *("--override-generation-config", '{"temperature": 0, "max_new_tokens": 7}'),
        *("--max-logprobs", 5, "--limit-mm-per-prompt", '{"image": 0}'),
    ]
    with serving(long_model, *flags) as server:
        yield server
        assert "Traceback" not in server.log()


def prompt(server, **body):
    ids = post(server, "/tokenize", **{"messages": HELLO} | body)["tokens"]
    return post(server, "/detokenize", tokens=ids)["prompt"]


def test_routes_answer_with_and_without_the_root_path(tuned):
    assert tuned.http.get("/llm/v1/models").json() == tuned.http.get("/v1/models").json()
    assert tuned.http.get("/llm/openapi.json").json()["servers"] == [{"url": "/llm"}]


def test_a_request_wins_over_the_sampling_defaults(tuned, server):
    def text(server, **fields):
        return post(server, COMPLETIONS, prompt="Hi", seed=1, **fields)["choices"][0]["text"]

    assert text(tuned) == text(server, temperature=0, max_tokens=7)
    assert text(tuned, temperature=1, max_tokens=16) == text(server)


def test_a_request_wins_over_the_default_template_variables(tuned):
    assert prompt(tuned).startswith("Hey<")
    assert prompt(tuned, chat_template_kwargs={"greeting": "Ho"}).startswith("Ho<")


def test_a_budget_closes_the_thought_which_comes_apart_from_the_content(tuned):
    body = THINK | {"thinking_token_budget": 5}
    reply = post(tuned, CHAT, **body)
    message = reply["choices"][0]["message"]
    assert message["reasoning"] == message["reasoning_content"]
    assert len(message["reasoning"]) == 5 and message["content"].isalpha()
    thought = reply["usage"]["completion_tokens_details"]["reasoning_tokens"]
    assert 5 <= thought <= 40 - len(message["content"])
    deltas = [chunk["choices"][0]["delta"] for chunk in stream(tuned, CHAT, **body)]
    for key in ("reasoning", "reasoning_content", "content"):
        assert "".join(delta.get(key, "") for delta in deltas) == message[key]
    assert f"<think>{message['reasoning']}</think>" in prompt(tuned, messages=[*HELLO, message])
    hidden = post(tuned, CHAT, **THINK, reasoning={"max_tokens": 5, "exclude": True})
    assert hidden["choices"][0]["message"] == {"role": "assistant", "content": message["content"]}


def test_a_grammar_starts_after_the_thought(tuned):
    reply = post(tuned, CHAT, **THINK, thinking_token_budget=5, guided_choice=["yes"])
    message = reply["choices"][0]["message"]
    assert (len(message["reasoning"]), message["content"]) == (5, "yes")


def test_no_effort_is_no_thought(tuned):
    message = post(tuned, CHAT, **THINK, reasoning_effort="none")["choices"][0]["message"]
    assert (len(message["content"]), "reasoning" in message) == (40, False)


@pytest.mark.parametrize(
    "opening",
    [
        b"",
        b"POST /v1/completions HTTP/1.1\r\nHost: a\r\nX-Slow: ",
        b"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Length: 99999\r\n\r\n",
        b"POST /nowhere HTTP/1.1\r\nHost: a\r\nContent-Length: 99999\r\n\r\n",
        b"GET /health HTTP/1.1\r\nHost: a\r\n\r\nGET /health HTTP/1.1\r\nX-Slow: ",
    ],
    ids=["silent", "head", "body", "refused body", "second request"],
)
def test_a_connection_that_trickles_or_is_silent_is_closed(tuned, opening):
    def is_closed():
        try:
            connection.sendall(b"x" if opening else b"")
            return connection.recv(9999, socket.MSG_DONTWAIT) == b""
        except BlockingIOError:
            return False
        except ConnectionError:
            return True

    with socket.create_connection(address(tuned)) as connection:
        connection.sendall(opening)
        wait_until(is_closed, 20)


def test_a_slow_answer_is_not_the_clients_fault_but_never_reading_is(tuned):
    with send(tuned, COMPLETIONS, **ENDLESS | {"n": 1}):
        wait_until(lambda: tuned.metric("num_requests_running") == 1)
        time.sleep(2 * PATIENCE)
        assert tuned.metric("num_requests_running") == 1
    body = {"prompt": "a" * 4000, "n": 1000, "echo": True, "max_tokens": 0}
    with send(tuned, COMPLETIONS, **body, return_token_ids=True) as stalled:
        assert stalled.recv(15) == b"HTTP/1.1 200 OK"
        ours, process = stalled.getsockname(), psutil.Process(tuned.process.pid)
        wait_until(lambda: ours not in [tuple(c.raddr) for c in process.net_connections()], 30)
    wait_for_idle(tuned)
