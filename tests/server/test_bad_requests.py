import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from cpuinfer.server import limits
from tests.support.calling import CHAT, COMPLETIONS, HELLO, post, strict_json

GOOD = {
    COMPLETIONS: {"prompt": "Hi", "max_tokens": 2},
    CHAT: {"messages": HELLO, "max_tokens": 2},
    "/generate": {"prompt": "Hi", "max_tokens": 2},
    "/tokenize": {"prompt": "Hi"},
    "/detokenize": {"tokens": [5]},
}
IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}


def refusal(response, status=400):
    assert response.status_code == status, response.text
    assert response.headers["content-type"] == "application/json"
    error = strict_json(response.text)["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    assert error["code"] == status
    return error


def schema_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}


@pytest.mark.parametrize("path", [COMPLETIONS, CHAT, "/generate"])
@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("temperature", -1),
        ("temperature", "0.5"),
        ("top_p", -0.1),
        ("n", 0),
        ("n", True),
        ("n", limits.CHOICES + 1),
        ("best_of", 2),
        ("seed", 2**63),
        ("max_tokens", -2),
        ("max_tokens", 1.5),
        ("min_tokens", 3),
        ("logit_bias", {"99999": 1}),
        ("logit_bias", {"word": 1}),
        ("stop", [1]),
        ("stop", ["s"] * (limits.STOP_STRINGS + 1)),
        ("stop", ["s" * (limits.STOP_CHARACTERS + 1)]),
        ("stop_token_ids", [99999]),
        ("suffix", "end"),
        ("use_beam_search", True),
        ("guided_json", {"type": "nonsense"}),
        ("guided_regex", "("),
        ("grammar", "root ::= missing"),
        ("structured_outputs", {"regex": "a", "choice": ["b"]}),
        ("mirostat", 2),
        ("repeat_penalty", 0),
        ("stop_token_ids", [1] * (limits.STOP_TOKEN_IDS + 1)),
        ("cache_salt", "s" * (limits.SALT_CHARACTERS + 1)),
        ("prompt_logprobs", 0),
        ("response_format", {"type": "xml"}),
        ("response_format", {"type": "json_schema"}),
        ("response_format", schema_format({"type": "nonsense"})),
    ],
)
def test_a_bad_option_is_refused_by_name_before_a_stream_starts(server, path, field, value):
    error = refusal(server.http.post(path, json={**GOOD[path], "stream": True, field: value}))
    assert (error["type"], error["param"]) == ("BadRequestError", field)


@pytest.mark.parametrize(
    ("path", "field", "value"),
    [
        *((COMPLETIONS, "prompt", bad) for bad in (None, "", [], [[]], ["a", ""], [1, "a"], 7)),
        *((COMPLETIONS, "prompt", bad) for bad in ([-1], [99999], [2**70], [True])),
        (COMPLETIONS, "prompt", ["a"] * (limits.CHOICES + 1)),
        (COMPLETIONS, "logprobs", 21),
        (COMPLETIONS, "max_tokens", 32769),
        (CHAT, "messages", []),
        (CHAT, "messages", [{"role": "wizard", "content": "Hi"}]),
        (CHAT, "messages", [{"role": "user"}]),
        (CHAT, "messages", [{"role": "user", "content": [IMAGE]}]),
        (CHAT, "max_completion_tokens", 0),
        (CHAT, "max_tokens", 0),
        (CHAT, "top_logprobs", 2),
        (CHAT, "tool_choice", "required"),
        (CHAT, "tool_choice", {"type": "function", "function": {"name": "missing"}}),
        (CHAT, "chat_template", "{{ 1 }}"),
        ("/tokenize", "prompt", None),
        ("/detokenize", "tokens", [99999]),
    ],
)
def test_a_bad_field_is_refused_by_name(server, path, field, value):
    assert refusal(server.http.post(path, json={**GOOD[path], field: value}))["param"] == field


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "not valid JSON"),
        (b'{"prompt": "Hi",}', "not valid JSON"),
        (b'{"prompt": "Hi", "temperature": NaN}', "not valid JSON"),
        (b'{"prompt": "Hi", "temperature": 1e999}', "temperature"),
        (b'["Hi"]', "JSON object"),
        (b'{"prompt": "\xe9"}', "not valid UTF-8"),
        ('{"prompt": "Hi"}'.encode("utf-16"), "send it as UTF-8"),
        (b'{"prompt": "\\ud800"}', "lone surrogate"),
        (b'{"prompt": "Hi", "stop": "\\udc00"}', "lone surrogate"),
        (b'{"prompt": "Hi", "x": ' + b"[" * 10**5, f"{limits.JSON_DEPTH} levels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_body_is_refused_with_its_cause(server, data, cause):
    assert cause in refusal(server.http.post(COMPLETIONS, content=data))["message"]


def test_a_byte_order_mark_changes_nothing(server):
    body = json.dumps({"prompt": "Hé"}, ensure_ascii=False)
    marked = server.http.post("/tokenize", content=body.encode("utf-8-sig"))
    assert marked.json() == post(server, "/tokenize", prompt="Hé")


def test_requests_at_the_limits_are_served(server):
    nested = json.loads("[" * (limits.JSON_DEPTH - 1) + "]" * (limits.JSON_DEPTH - 1))
    stops = [f"{number:016}" for number in range(limits.STOP_STRINGS)]
    body = {"prompt": ["a", "b"], "n": limits.CHOICES // 2, "stop": stops, "x": nested}
    assert len(post(server, COMPLETIONS, **body, max_tokens=1)["choices"]) == limits.CHOICES


def test_a_small_request_cannot_ask_for_a_vast_reply(server):
    body = {"prompt": "a" * 100, "n": limits.CHOICES, "echo": True, "logprobs": 20}
    assert (
        str(limits.REPLY_LOGPROBS) in refusal(server.http.post(COMPLETIONS, json=body))["message"]
    )


@pytest.mark.parametrize(
    ("path", "fields", "cause"),
    [
        (CHAT, {"x": [[]] * limits.JSON_CONTAINERS}, f"{limits.JSON_CONTAINERS} arrays"),
        (CHAT, {"x": [0] * limits.JSON_VALUES}, f"{limits.JSON_VALUES} JSON values"),
        (CHAT, {"n": 128, "logprobs": True, "top_logprobs": 20, "max_tokens": 400}, "logprobs"),
        (CHAT, {"guided_regex": "a", "grammar": "b"}, "cannot be combined"),
        (CHAT, {"repeat_penalty": 1.1, "repeat_last_n": -2}, "repeat_last_n"),
        (COMPLETIONS, {"prompt": "1," * limits.JSON_VALUES}, "maximum context length"),
        (COMPLETIONS, {"prompt": [[1] * 30000] * 18}, f"{limits.PROMPT_TOKENS} tokens together"),
        (COMPLETIONS, {"prompt": [1] * 2049, "n": 2048, "echo": True}, f"{limits.REPLY_TOKENS}"),
        (CHAT, {"messages": HELLO * 300, "n": 2048, "return_token_ids": True}, "would repeat"),
        ("/generate", {"prompt": [1] * 65, "n": 2048, "stream": True}, f"{limits.LINE_TOKENS}"),
        ("/tokenize", {"prompt": "a " * limits.PROMPT_TOKENS}, f"{limits.PROMPT_TOKENS} tokens"),
        ("/tokenize", {"prompt": "a" * 2**21}, f"{limits.TOKENIZE_CHARACTERS} characters"),
        (COMPLETIONS, {"prompt": ["a" * 1025] * 2048}, f"{limits.PROMPT_CHARACTERS} characters"),
        (CHAT, {"x": dict.fromkeys(range(limits.JSON_KEYS))}, f"{limits.JSON_KEYS} keys"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_request_past_a_limit_is_told_which(server, path, fields, cause):
    assert cause in refusal(server.http.post(path, json=GOOD[path] | fields))["message"]


def test_brackets_in_text_are_not_counted_as_json(server):
    text = 'a\\"\\' + "[," * limits.JSON_VALUES
    assert post(server, COMPLETIONS, **GOOD[COMPLETIONS], x=["\\", text])["choices"]


def test_an_offer_of_http_2_is_declined_quietly_and_the_request_served(server):
    headers = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": ""}
    body = {"prompt": "Hi", "temperature": 0}
    expected = post(server, COMPLETIONS, **body)["choices"]
    for _ in range(2):  # The second uses the same connection.
        response = server.http.post(COMPLETIONS, json=body, headers=headers)
        assert response.json()["choices"] == expected
    assert "upgrade" not in server.log()
    assert "WebSocket" not in server.log()


def test_rules_that_leave_no_token_are_the_clients_fault(server):
    body = {"prompt": "Hi", "min_tokens": 9, "stop_token_ids": list(range(259))}
    assert "token" in refusal(server.http.post(COMPLETIONS, json=body))["message"]


def test_unknown_routes_and_methods_get_json_errors(server):
    error = refusal(server.http.get("/v1/nothing"), 404)
    assert (error["type"], error["message"]) == ("NotFoundError", "Not Found: GET /v1/nothing")
    response = server.http.get(COMPLETIONS)
    assert refusal(response, 405)
    assert response.headers["allow"] == "POST"


SCALARS = (
    st.none() | st.booleans() | st.integers(-2, 3) | st.floats() | st.text("a1 é\0", max_size=4)
)
VALUES = st.recursive(
    SCALARS | st.sampled_from([2**31, 2**63, -(10**30), 10**400, 5e-324, 1e308]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["type", "role", "content", "1", "function"]), inner)
    ),
    max_leaves=4,
)


@pytest.mark.parametrize("path", GOOD)
def test_no_value_in_any_field_gives_a_5xx(server, path):
    spec = server.http.get("/openapi.json").json()
    body = spec["paths"][path]["post"]["requestBody"]["content"]["application/json"]
    fields = spec["components"]["schemas"][body["schema"]["$ref"].split("/")[-1]]["properties"]
    names = sorted(fields.keys() - {"max_tokens", "max_completion_tokens"})

    @settings(
        max_examples=100, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck)
    )
    @given(st.dictionaries(st.sampled_from(names), VALUES, min_size=1, max_size=2))
    def check(changes):
        response = server.http.post(path, content=json.dumps(GOOD[path] | changes))
        assert response.status_code in (200, 400, 404), response.text

    check()
