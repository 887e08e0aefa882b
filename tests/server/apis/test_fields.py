"""A field that would change the answer is obeyed or refused, in every API and at every depth."""

import json

import pytest

from cpuinfer.server import apis, limits
from cpuinfer.server.apis.messages.writer import _input
from cpuinfer.server.apis.sampling import SamplingBody
from tests.support.calling import CHAT, COMPLETIONS, post
from tests.support.sayer import GREETING

RESPONSES, MESSAGES, COUNT = "/v1/responses", "/v1/messages", "/v1/messages/count_tokens"
HELLO = {"role": "user", "content": GREETING}
TURNS = {CHAT: "messages", RESPONSES: "input", MESSAGES: "messages"}
BODIES = {
    **{path: {name: [HELLO]} for path, name in TURNS.items()},
    **{path: {"messages": [HELLO]} for path in (COUNT, "/tokenize")},
    COMPLETIONS: {"prompt": GREETING},
}
UNIQUE = {"type": "array", "items": {"type": "integer"}, "uniqueItems": True}
NEGATED = {"type": "string", "not": {"const": ""}}


def tokens(agent, path, **fields):
    body = BODIES[path] | {"seed": 1, "max_tokens": 24, "return_token_ids": True} | fields
    reply = post(agent, path, **body)
    first = reply.get("choices", [reply])[0]
    return reply.get("prompt_token_ids") or first["prompt_token_ids"], first["token_ids"]


def refusal(agent, path, **fields):
    reply = agent.http.post(path, json=BODIES[path] | fields)
    assert reply.status_code == 400, reply.text
    return reply.json()["error"]["message"]


def test_a_field_of_one_api_is_taken_or_refused_by_every_other():
    bodies = [r.body for r in apis.routes() if r.body and issubclass(r.body, SamplingBody)]
    changing = {name for body in bodies for name in body.model_fields}
    changing -= {"store", "metadata", "include", "response_fields", "return_progress"}
    assert len(bodies) == 6
    for body in bodies:
        assert changing - body.model_fields.keys() - body.UNSUPPORTED.keys() == set(), body


@pytest.mark.parametrize(
    "off",
    [
        {"think": False},
        {"enable_thinking": False},
        {"reasoning_effort": "none"},
        {"reasoning": {"enabled": False}},
        {"reasoning": {"effort": "none"}},
        {"thinking": {"type": "disabled"}, "reasoning_effort": "high"},
    ],
    ids=json.dumps,
)
def test_every_switch_turns_thinking_off_in_every_api(agent, off):
    expected = tokens(agent, CHAT, chat_template_kwargs={"enable_thinking": False})
    assert expected != tokens(agent, CHAT)
    assert [tokens(agent, path, **off) for path in TURNS] == [expected] * 3
    assert post(agent, "/tokenize", messages=[HELLO], **off)["tokens"] == expected[0]
    assert post(agent, COUNT, messages=[HELLO], **off)["input_tokens"] == len(expected[0])
    assert next(iter(off)) in refusal(agent, COMPLETIONS, **dict([next(iter(off.items()))]))


def test_a_model_that_its_template_does_not_stop_from_thinking_is_stopped(agent):
    unswitched = {"messages": [HELLO], "chat_template_kwargs": {"enable_thinking": True}}
    assert post(agent, CHAT, **unswitched)["choices"][0]["message"]["reasoning"] == "Greet."
    assert "reasoning" not in post(agent, CHAT, **unswitched, think=False)["choices"][0]["message"]


@pytest.mark.parametrize(
    "budget",
    [
        {"thinking_token_budget": 3},
        {"thinking_budget": 3},
        {"thinking_budget_tokens": 3},
        {"reasoning_budget": 3},
        {"reasoning_budget_tokens": 3, "thinking_token_budget": -1},
        {"reasoning": {"max_tokens": 3}, "thinking_token_budget": 5},
        {"thinking": {"type": "enabled", "budget_tokens": 3}},
    ],
    ids=json.dumps,
)
def test_every_budget_closes_the_thought_in_every_api(agent, budget):
    reply = post(agent, CHAT, messages=[HELLO], **budget)
    assert reply["choices"][0]["message"]["reasoning"] == "Gr"
    assert [tokens(agent, path, **budget) for path in TURNS] == [tokens(agent, CHAT, **budget)] * 3


@pytest.mark.parametrize("limit", [{"thinking_token_budget": 3}, {"think": False}], ids=json.dumps)
def test_ignore_eos_holds_beside_a_limit_on_thoughts(agent, limit):
    assert len(tokens(agent, CHAT, **limit, ignore_eos=True, max_tokens=80)[1]) == 80


@pytest.mark.parametrize("path", TURNS)
@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"max_completion_tokens": 2}, {"max_tokens": 2}),
        ({"max_output_tokens": 2}, {"max_tokens": 2}),
        ({"max_new_tokens": 2}, {"max_tokens": 2}),
        ({"num_predict": 2}, {"max_tokens": 2}),
        ({"stop_sequences": ["Hej"], "stop": "då"}, {"stop": "Hej"}),
        ({"stop_sequences": ["då"], "stop": "Hej"}, {"stop": "Hej"}),
        ({"do_sample": False, "temperature": 99}, {"temperature": 0}),
        ({"sampling_seed": 2, "seed": None, "temperature": 99}, {"seed": 2, "temperature": 99}),
    ],
    ids=json.dumps,
)
def test_another_apis_name_is_obeyed(agent, path, theirs, ours):
    assert tokens(agent, path, max_tokens=None if "max_tokens" in ours else 24, **theirs) == tokens(
        agent, path, **ours
    )


def test_sglangs_extra_key_keeps_the_cache_apart(agent):
    def cached(key):
        reply = post(agent, COMPLETIONS, prompt="secret " * 40, max_tokens=1, extra_key=key)
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"] > 0

    assert [cached(key) for key in "aab"] == [False, True, False]


@pytest.mark.parametrize("path", [*TURNS, COMPLETIONS])
@pytest.mark.parametrize(
    "fields",
    [
        {"images": ["aGk="]},
        {"format": "json"},
        {"options": {"num_ctx": 4096, "temperature": 0}},
        {"extra_body": {"top_k": 1}},
        {"plugins": [{"id": "web"}]},
        {"sampling_params": {"temperature": 0}},
        {"verbosity": "low"},
        {"reasoning_format": "none"},
        {"think": True, "enable_thinking": False},
    ],
    ids=json.dumps,
)
def test_what_is_not_built_is_refused_by_name(agent, path, fields):
    assert next(iter(fields)) in refusal(agent, path, **fields)


@pytest.mark.parametrize("path", [*TURNS, COUNT, "/tokenize"])
@pytest.mark.parametrize("fields", [{"images": ["aGk="]}, {"prefix": True}], ids=json.dumps)
def test_a_message_with_more_than_text_is_refused(agent, path, fields):
    turns = {TURNS.get(path, "messages"): [HELLO | fields]}
    assert next(iter(fields)) in refusal(agent, path, **turns)


def formatted(**json_schema):
    return {"response_format": {"type": "json_schema", "json_schema": json_schema}}


@pytest.mark.parametrize(
    ("path", "fields", "words"),
    [
        (CHAT, {"system": "Be brief."}, "system is not"),
        (CHAT, {"previous_response_id": "resp_1"}, "previous_response_id is not"),
        (CHAT, {"functions": [{"name": "a"}], "tools": [{"function": {"name": "b"}}]}, "combined"),
        (CHAT, {"function_call": {"name": "a"}}, "not among"),
        (CHAT, {"tools": [{"function": {"name": "a", "input_schema": NEGATED}}]}, "`parameters`"),
        (CHAT, formatted(properties={"a": {}}), "in `schema`"),
        (CHAT, {"response_format": {"type": "text", "schema": NEGATED}}, "type json_schema"),
        (CHAT, {"reasoning_effort": "low", "reasoning": {"effort": "high"}}, "contradicts"),
        (COMPLETIONS, {"tools": [{"function": {"name": "a"}}]}, "tools is not"),
        (RESPONSES, {"text": {"verbosity": "loud"}}, "text.verbosity"),
        (RESPONSES, {"text": {"format": {"type": "json_object", "schema": {}}}}, "schema is not"),
        (RESPONSES, {"reasoning": {"exclude": True}}, "exclude"),
        (RESPONSES, {"input": [HELLO | {"tool_calls": [{}]}]}, "input[0]: tool_calls is not"),
        (RESPONSES, {"continue_final_message": True}, "continue_final_message is not"),
        (MESSAGES, {"tools": [{"name": "a", "parameters": NEGATED}]}, "`input_schema`"),
        (MESSAGES, {"context_management": {"edits": [{"type": "compact_20260112"}]}}, "compact"),
        (MESSAGES, {"output_config": {"task_budget": {"total": 9}}}, "task_budget is not"),
        (MESSAGES, {"thread": {"type": "continue"}}, "thread is not"),
        (MESSAGES, {"parallel_tool_calls": False}, "parallel_tool_calls is not"),
        ("/tokenize", {"add_special_tokens": True}, "goes with prompt"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_misplaced_or_nested_field_is_refused(agent, path, fields, words):
    assert words in refusal(agent, path, **fields)


IDLE = {
    CHAT: {
        "messages": [HELLO | {"images": [], "cache_control": {"type": "ephemeral"}}],
        "options": {"num_ctx": 8192},
        "keep_alive": "5m",
        "cache_prompt": True,
        "format": "",
        "reasoning_format": "auto",
        "transforms": [],
        "usage": {"include": True},
        "store": True,
    },
    RESPONSES: {
        "reasoning": {"summary": "auto"},
        "include": ["reasoning.encrypted_content"],
        "text": {"verbosity": "medium"},
        "prompt_cache_key": "a",
        "truncation": "auto",
    },
    MESSAGES: {
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "metadata": {"user_id": "a"},
        "system": [],
        "service_tier": "auto",
    },
}


@pytest.mark.parametrize("path", IDLE)
def test_what_clients_send_unasked_changes_nothing(agent, path):
    assert tokens(agent, path, **IDLE[path]) == tokens(agent, path)


def test_ollamas_thinking_in_a_message_is_its_reasoning(agent):
    def prompt(name):
        called = {"role": "assistant", "content": "A", name: "Look."}
        return tokens(agent, CHAT, messages=[HELLO, called, {"role": "tool", "content": "B"}])[0]

    assert prompt("thinking") == prompt("reasoning") != prompt("unknown")


def test_a_system_message_leaves_the_prompt_when_it_says_so(agent):
    passing = {"role": "system", "content": "Once.", "clear_at": "next_user_message"}
    later = [{"role": "assistant", "content": "A"}, HELLO]

    def prompt(*turns):
        return tokens(agent, MESSAGES, messages=[HELLO, *turns])[0]

    assert prompt(passing) != prompt()
    assert prompt(passing, *later) == prompt(*later)


def test_a_tools_input_examples_are_shown(agent):
    examples, schema = [{"city": "Oslo"}], {"type": "object"}
    ours = {"name": "a", "input_schema": schema, "input_examples": examples}
    chats = {
        "type": "function",
        "function": {"name": "a", "parameters": schema | {"examples": examples}},
    }
    assert tokens(agent, MESSAGES, tools=[ours]) == tokens(agent, CHAT, tools=[chats])


@pytest.mark.parametrize(("keyword", "schema"), [("uniqueItems", UNIQUE), ("not", NEGATED)])
def test_a_schema_that_was_promised_is_enforced_or_refused(agent, keyword, schema):
    described = {"type": "json_schema", "schema": schema}
    arguments = {"type": "object", "properties": {"k": schema}}
    tool = {"name": "a", "strict": True}
    for path, fields in [
        (MESSAGES, {"output_config": {"format": described}}),
        (MESSAGES, {"output_format": described | {"strict": False}}),
        (MESSAGES, {"tools": [tool | {"input_schema": arguments}]}),
        (RESPONSES, {"text": {"format": described | {"strict": True}}}),
        (RESPONSES, {"tools": [tool | {"parameters": arguments}]}),
        (CHAT, formatted(schema=schema, strict=True)),
        (CHAT, {"response_format": described}),
        (CHAT, {"tools": [{"function": {"name": "a", "parameters": arguments}, "strict": True}]}),
        (COMPLETIONS, {"guided_json": schema}),
        (COMPLETIONS, {"json_schema": schema}),
        (COMPLETIONS, {"structured_outputs": {"json": schema}}),
    ]:
        message = refusal(agent, path, **fields)
        assert "cannot be enforced" in message and keyword in message.partition("enforced")[2]
    assert tokens(agent, CHAT, **formatted(schema=schema))


def called(*arguments):
    calls = [{"id": "a", "function": {"name": "f", "arguments": text}} for text in arguments]
    return {"messages": [HELLO, {"role": "assistant", "tool_calls": calls}]}


def arrays(count):
    return '{"a": [' + "[]," * count + "0]}"


def test_json_in_a_string_meets_the_limits_of_a_body(agent):
    most, crowded = f"{limits.JSON_CONTAINERS} arrays", arrays(limits.JSON_CONTAINERS)
    item = {"type": "function_call", "call_id": "a", "name": "f", "arguments": crowded}
    for path, fields, words in [
        (CHAT, called(arrays(5_500_000)), most),
        (CHAT, called('"', *[arrays(1000)] * 200), most),
        (CHAT, called("[" * 300 + "]" * 300), f"{limits.JSON_DEPTH} levels"),
        (CHAT, called("[" + "0," * limits.JSON_VALUES + "0]"), f"{limits.JSON_VALUES} JSON values"),
        (CHAT, {"messages": [{"role": "assistant", "function_call": item}]}, most),
        ("/tokenize", called(crowded), most),
        (RESPONSES, {"input": [HELLO, item]}, most),
        (COMPLETIONS, {"guided_json": crowded}, most),
        (MESSAGES, {"structured_outputs": {"json": crowded}}, most),
    ]:
        assert words in refusal(agent, path, **fields)


def test_brackets_in_an_arguments_text_are_not_counted(agent):
    text = json.dumps({"code": '"[' * (limits.JSON_CONTAINERS + 1)})
    assert post(agent, "/tokenize", **called(text))["count"] > limits.JSON_CONTAINERS


@pytest.mark.parametrize("arguments", ['{"path": a.txt}', '{"path": "a', "[1]", '{"a": NaN}'])
def test_messages_keeps_a_finished_calls_malformed_arguments(arguments):
    assert _input(arguments, cut=False) == {"INVALID_JSON": arguments}


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"guided_regex": "("}, "`guided_regex` cannot be enforced"),
        ({"guided_choice": []}, "guided_choice.choice: "),
        ({"function_call": {"name": "tool_choice"}}, "`function_call` names 'tool_choice', which"),
        ({"functions": [{"name": "a b"}]}, "functions[0].function.name: "),
    ],
)
def test_a_refusal_names_the_field_as_it_was_sent(agent, fields, words):
    reply = agent.http.post(CHAT, json={"messages": [{"role": "user", "content": "Hi"}], **fields})
    assert words in reply.json()["error"]["message"]
    assert reply.json()["error"]["param"] in fields
