from itertools import groupby

import anthropic
import pytest
from pydantic import BaseModel

from tests.support.calling import CHAT, post
from tests.support.output_formats import CALLS, PARAMETERS
from tests.support.sayer import ANSWER, GREETING, QUESTION, REMARK, REPLY, RESULTS, THOUGHT

PATH = "/v1/messages"
TOOLS = [{"name": "weather", "input_schema": PARAMETERS}, {"name": "now"}]


def user(content):
    return {"role": "user", "content": content}


HELLO = {"model": "agent", "max_tokens": 4096, "messages": [user(GREETING)]}
ASKED = HELLO | {"messages": [user(QUESTION)], "tools": TOOLS}


def with_results(first):
    results = [
        {"type": "tool_result", "tool_use_id": call.id, "content": text}
        for call, text in zip(first.content[2:], RESULTS, strict=True)
    ]
    called = {"role": "assistant", "content": first.content}
    return ASKED | {"messages": [user(QUESTION), called, user(results)]}


def test_a_tool_round_trip_with_thinking(messages):
    first = messages.create(**ASKED)
    thought, remark, *calls = first.content
    assert (thought.thinking, remark.text, first.stop_reason) == (THOUGHT, REMARK, "tool_use")
    assert [(call.name, call.input) for call in calls] == CALLS
    second = messages.create(**with_results(first))
    assert ([block.text for block in second.content], second.stop_reason) == ([ANSWER], "end_turn")
    counted = messages.count_tokens(
        **{k: with_results(first)[k] for k in ASKED if k != "max_tokens"}
    )
    usage = second.usage
    assert 0 < usage.cache_read_input_tokens == counted.input_tokens - usage.input_tokens


def test_a_stream_has_anthropics_events_in_order(messages):
    seeded = ASKED | {"extra_body": {"seed": 1}}
    events = list(messages.create(**seeded, stream=True))
    kinds = (e.delta.type if e.type == "content_block_delta" else e.type for e in events)

    def block(*deltas):
        return ["content_block_start", *deltas, "content_block_stop"]

    blocks = [*block("thinking_delta", "signature_delta"), *block("text_delta")]
    blocks += block("input_json_delta") * 2
    expected = ["message_start", *blocks, "message_delta", "message_stop"]
    assert [kind for kind, _ in groupby(kinds)] == expected
    with messages.stream(**seeded) as stream:
        streamed, whole = stream.get_final_message(), messages.create(**seeded)
    assert [b.model_dump(exclude_none=True) for b in streamed.content] == whole.to_dict()["content"]
    assert (streamed.stop_reason, streamed.usage) == (whole.stop_reason, whole.usage)


def test_an_output_format_gives_a_typed_answer(messages):
    class Verdict(BaseModel):
        sure: bool

    asked = HELLO | {"messages": [user("x" * 200)], "extra_body": {"temperature": 0}}
    assert isinstance(messages.parse(**asked, output_format=Verdict).parsed_output, Verdict)


@pytest.mark.parametrize(
    ("choice", "said"),
    [
        ({"type": "none"}, ["thinking", "text"]),
        ({"type": "auto", "disable_parallel_tool_use": True}, ["thinking", "text", "weather"]),
        ({"type": "tool", "name": "now"}, ["thinking", "now"]),
    ],
)
def test_tool_choice_is_obeyed(messages, choice, said):
    content = messages.create(**ASKED, tool_choice=choice, extra_body={"temperature": 0}).content
    assert [getattr(block, "name", block.type) for block in content] == said


def test_a_thinking_budget_closes_the_thought(messages):
    reply = messages.create(**HELLO, thinking={"type": "enabled", "budget_tokens": 3})
    assert (reply.content[0].thinking, reply.usage.output_tokens_details.thinking_tokens) == (
        "Gr",
        3,
    )


@pytest.mark.parametrize(
    ("fields", "reason", "sequence", "text"),
    [
        ({}, "end_turn", None, REPLY),
        ({"stop_sequences": ["<b>"]}, "stop_sequence", "<b>", "Hej "),
        ({"max_tokens": 15}, "max_tokens", None, "Hej"),
        ({"max_tokens": 0}, "max_tokens", None, ""),
        (
            {"messages": [user("x" * 2020)], "extra_body": {"ignore_eos": True}},
            "model_context_window_exceeded",
            None,
            "",
        ),
    ],
)
def test_the_stop_reason_says_why(messages, fields, reason, sequence, text):
    with messages.stream(**HELLO | fields) as stream:
        for reply in stream.get_final_message(), messages.create(**HELLO | fields):
            assert (reply.stop_reason, reply.stop_sequence) == (reason, sequence)
            assert reply.content[-1].text == text


def test_a_cut_call_has_its_arguments_so_far(messages):
    reply = messages.create(**ASKED | {"max_tokens": 94})
    assert (reply.stop_reason, reply.content[-1].input) == ("max_tokens", {"city": 'Tromsø "N"'})


def texts(*words):
    return [{"type": "text", "text": word} for word in words]


RESULT = {"type": "tool_result", "tool_use_id": "a", "content": texts("Snow")}
IMPOSSIBLE = {"type": "json_schema", "schema": {"enum": []}}
BEGUN = [user("A"), {"role": "assistant", "content": "B"}]


@pytest.mark.parametrize(
    ("fields", "chat"),
    [
        ({"system": "S"}, {"messages": [{"role": "system", "content": "S"}, user(GREETING)]}),
        ({"messages": [user("A"), user(texts("B"))]}, {"messages": [user(texts("A", "B"))]}),
        (
            {"messages": [user([*texts("A"), RESULT])]},
            {"messages": [{"role": "tool", "content": "Snow"}, user("A")]},
        ),
        (
            {"messages": [user([RESULT | {"is_error": True}])]},
            {"messages": [{"role": "tool", "content": "Error: Snow"}]},
        ),
        ({"messages": BEGUN}, {"messages": BEGUN, "continue_final_message": True}),
        ({"thinking": {"type": "disabled"}}, {"reasoning_effort": "none"}),
    ],
)
def test_a_request_has_the_prompt_of_its_chat(agent, fields, chat):
    shared = HELLO | {"max_tokens": 1, "return_token_ids": True}
    ours, chats = post(agent, PATH, **shared | fields), post(agent, CHAT, **shared | chat)
    assert ours["prompt_token_ids"] == chats["prompt_token_ids"]


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"tools": [TOOLS[0] | {"type": "fn"}]}, "tools[0]: the type 'fn' is not served"),
        ({"tools": [{"name": "a", "input_schema": {"type": "array"}}]}, "tools[0].input_schema"),
        ({"tool_choice": {"type": "any"}}, "no `tools`"),
        ({"messages": [user([{"type": "image"}])]}, "messages[0].content[0]: the type 'image'"),
        ({"messages": [user([RESULT | {"content": [{"type": "video"}]}])]}, "'video'"),
        ({"messages": [{"role": "assistant", "content": [RESULT]}]}, "cannot have a tool_result"),
        ({"output_config": {"format": IMPOSSIBLE}}, "`output_config.format` cannot"),
        ({"output_format": IMPOSSIBLE}, "`output_format` cannot"),
        ({"messages": []}, "messages"),
        ({"messages": [user("x" * 3000)]}, "2048"),
        ({"mcp_servers": [{"name": "a"}]}, "mcp_servers is not supported"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_its_cause(agent, fields, words):
    reply = agent.http.post(PATH, json=HELLO | fields)
    error = anthropic.types.ErrorResponse.model_validate(reply.json()).error
    assert (reply.status_code, error.type) == (400, "invalid_request_error")
    assert words in error.message


def test_errors_have_anthropics_types(agent, messages, stuck):
    with (
        anthropic.Anthropic(base_url=agent.url, api_key="wrong") as stranger,
        pytest.raises(anthropic.AuthenticationError, match="authentication_error"),
    ):
        stranger.messages.create(**HELLO)
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        messages.create(**HELLO | {"model": "other"})
    stream = messages.create(**HELLO, stream=True, extra_body=stuck)
    with pytest.raises(anthropic.APIStatusError, match="invalid_request_error"):
        list(stream)
