import json
from itertools import groupby

import openai
import pytest
from pydantic import BaseModel

from tests.support.calling import CHAT, post
from tests.support.output_formats import CALLS
from tests.support.output_formats import TOOLS as CHAT_TOOLS
from tests.support.sayer import ANSWER, GREETING, QUESTION, REMARK, REPLY, RESULTS, THOUGHT

PATH = "/v1/responses"
TOOLS = [{"type": "function", **tool["function"]} for tool in CHAT_TOOLS]
ASKED = {"model": "agent", "input": QUESTION, "tools": TOOLS}


def results(response):
    calls = [item for item in response.output if item.type == "function_call"]
    return [
        {"type": "function_call_output", "call_id": call.call_id, "output": text}
        for call, text in zip(calls, RESULTS, strict=True)
    ]


def prompt(agent, path=PATH, **body):
    return post(agent, path, max_tokens=1, return_token_ids=True, **body)["prompt_token_ids"]


def test_output_is_the_thought_the_text_and_the_calls(responses):
    response = responses.create(**ASKED, metadata={"run": "7"})
    thought, _, *calls = response.output
    assert (thought.content[0].text, response.output_text) == (THOUGHT, REMARK)
    assert [(call.name, json.loads(call.arguments)) for call in calls] == CALLS
    assert (response.status, response.metadata) == ("completed", {"run": "7"})
    assert [tool.name for tool in response.tools] == ["weather", "now"]
    assert response.usage.output_tokens_details.reasoning_tokens == len(f"\n{THOUGHT}\n")


@pytest.mark.parametrize(("asked", "text"), [({"input": GREETING}, REPLY), (ASKED, REMARK)])
def test_a_text_has_the_logprobs_of_its_own_tokens(responses, asked, text):
    asked = asked | {"model": "agent", "include": ["message.output_text.logprobs"]}
    whole = responses.create(**asked, top_logprobs=2).output[1].content[0].logprobs
    assert bytes(byte for entry in whole for byte in entry.bytes) == text.encode()
    assert {len(entry.top_logprobs) for entry in whole} == {2}
    assert all(entry.logprob == entry.top_logprobs[0].logprob <= 0 for entry in whole)
    events = list(responses.create(**asked, stream=True))
    for name in "response.output_text.delta", "response.output_text.done":
        streamed = [entry for event in events if event.type == name for entry in event.logprobs]
        assert [(e.token, e.logprob) for e in streamed] == [(e.token, e.logprob) for e in whole]
    assert len(events[-1].response.output[1].content[0].logprobs) == len(whole)
    assert responses.create(**asked | {"include": []}).output[1].content[0].logprobs == []


def test_three_ways_to_go_on_give_one_prompt(agent, responses):
    first = responses.create(**ASKED)
    question = {"role": "user", "content": [{"type": "input_text", "text": QUESTION}]}
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    ways = [
        {"input": results(first), "previous_response_id": first.id},
        {"input": [question, *first.output, *results(first)]},
        {"input": [question, *references, *results(first)]},
    ]
    replies = [
        responses.create(**ASKED | way, extra_body={"return_token_ids": True}) for way in ways
    ]
    assert [reply.output_text for reply in replies] == [ANSWER] * 3
    assert len({tuple(reply.prompt_token_ids) for reply in replies}) == 1
    assert replies[2].usage.input_tokens_details.cached_tokens > 0


def test_a_stream_has_openais_events_in_order(responses):
    with responses.stream(**ASKED, extra_body={"seed": 1}) as stream:
        events, final = list(stream), stream.get_final_response()

    def item(*inner):
        return ["output_item.added", *inner, "output_item.done"]

    def content(name):
        return item("content_part.added", f"{name}.delta", f"{name}.done", "content_part.done")

    call = item("function_call_arguments.delta", "function_call_arguments.done")
    items = [*content("reasoning_text"), *content("output_text"), *call, *call]
    names = [name.removeprefix("response.") for name, _ in groupby(e.type for e in events)]
    assert names == ["created", "in_progress", *items, "completed"]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    deltas = [event for event in events if event.type.endswith(".delta")]
    texts = ["".join(e.delta for e in deltas if e.item_id == item.id) for item in final.output]
    whole = responses.create(**ASKED, extra_body={"seed": 1})
    assert texts == [THOUGHT, REMARK, *(call.arguments for call in whole.output[2:])]
    done = [event.item for event in events if event.type == "response.output_item.done"]
    assert [i.to_dict() for i in done] == responses.retrieve(final.id).to_dict()["output"]


def test_text_format_gives_a_typed_answer(responses):
    class Sky(BaseModel):
        sky: str

    class Verdict(BaseModel):
        sure: bool

    first = responses.create(**ASKED)
    more = ASKED | {"input": results(first), "previous_response_id": first.id}
    assert responses.parse(**more, text_format=Sky).output_parsed == Sky(sky="snø")
    forced = responses.parse(**more, text_format=Verdict, tool_choice="none", temperature=0)
    assert isinstance(forced.output_parsed, Verdict)


@pytest.mark.parametrize(
    ("fields", "names"),
    [
        ({"tool_choice": "none"}, []),
        ({"parallel_tool_calls": False}, ["weather"]),
        ({"tool_choice": {"type": "function", "name": "now"}}, ["now"]),
        ({"tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": TOOLS[1:]}}, ["now"]),
    ],
)
def test_tool_choice_is_obeyed(responses, fields, names):
    output = responses.create(**ASKED, **fields, temperature=0).output
    assert [item.name for item in output if item.type == "function_call"] == names


def test_a_cut_answer_is_incomplete(responses):
    *_, closed, last = responses.create(input=GREETING, max_output_tokens=15, stream=True)
    assert (last.type, closed.item.status) == ("response.incomplete", "incomplete")
    assert last.response.incomplete_details.reason == "max_output_tokens"
    assert [item.status for item in last.response.output] == ["completed", "incomplete"]
    assert last.response.output_text == REPLY[:3]


def test_an_empty_answer_is_an_empty_message(responses):
    with responses.stream(model="agent", input="x" * 200) as stream:
        assert "response.output_item.done" in [event.type for event in stream]
        assert [item.content[0].text for item in stream.get_final_response().output] == [""]


def test_a_fault_in_a_stream_is_raised_and_fails_the_response(agent, responses, stuck):
    with pytest.raises(openai.APIError, match="token"):
        list(responses.create(input="x" * 200, stream=True, extra_body=stuck))
    text = agent.http.post(PATH, json={"input": "x" * 200, "stream": True, **stuck}).text
    name, data = text.splitlines()[-3:-1]
    failed = openai.types.responses.ResponseFailedEvent.model_validate_json(data[6:]).response
    assert (name, failed.status) == ("event: response.failed", "failed")
    assert agent.http.get(f"{PATH}/{failed.id}").status_code == 404


def test_instructions_join_the_system_message_and_are_not_inherited(agent):
    system, user = {"role": "developer", "content": "B"}, {"role": "user", "content": "x" * 200}
    parts = [{"type": "text", "text": text} for text in "AB"]
    chat = [{"role": "system", "content": parts}, user]
    asked = {"instructions": "A", "input": [system, user]}
    assert prompt(agent, **asked) == prompt(agent, CHAT, messages=chat)
    later = prompt(agent, previous_response_id=post(agent, PATH, **asked)["id"], input=[user])
    chat = [system, user, {"role": "assistant", "content": ""}, user]
    assert later == prompt(agent, CHAT, messages=chat)


def test_effort_sets_the_templates_switch(agent):
    chat = {"messages": [{"role": "user", "content": GREETING}], "reasoning_effort": "none"}
    plain = prompt(agent, input=GREETING, reasoning={"effort": "none"})
    assert prompt(agent, input=GREETING) != plain == prompt(agent, CHAT, **chat)


def test_a_response_is_kept_until_it_is_deleted(responses):
    kept, unkept = (responses.create(input=GREETING, store=store) for store in (True, False))
    later = responses.create(input="More", previous_response_id=kept.id)
    assert responses.retrieve(kept.id) == kept
    responses.delete(kept.id)
    for gone in kept, unkept:
        for use in responses.retrieve, responses.delete:
            with pytest.raises(openai.NotFoundError, match=gone.id):
                use(gone.id)
        with pytest.raises(openai.NotFoundError) as refusal:
            responses.create(input="More", previous_response_id=gone.id)
        assert refusal.value.param == "previous_response_id"
        with pytest.raises(openai.NotFoundError, match=gone.output[0].id):
            responses.create(input=[{"type": "item_reference", "id": gone.output[0].id}])
    last = responses.create(input="More", previous_response_id=later.id)
    assert last.usage.input_tokens > later.usage.input_tokens


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"tools": [TOOLS[0] | {"type": "fn"}]}, "tools[0]: the type 'fn' is not served"),
        ({"tools": [{"type": "function", "name": "a b"}]}, "tools[0].name"),
        ({"tool_choice": {"type": "file_search"}}, "'file_search' is not served"),
        ({"tool_choice": "required"}, "no `tools`"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "'input_image'"),
        ({"input": [{"type": "mcp_call"}]}, "input[0]: the type 'mcp_call'"),
        ({"input": [{"type": ["message"]}]}, "input[0]: the type"),
        ({"input": [{"type": "function_call", "name": "a"}]}, "input[0].call_id"),
        ({"input": [7]}, "input[0]: must be an object"),
        ({"input": [{"type": "reasoning"}] * 10001}, "at most 10000 items"),
        ({"input": []}, "at least one item"),
        ({"input": "x" * 3000}, "2048"),
        ({"input": "x" * 9_000_000}, "with store false"),
        ({"text": {"format": {"type": "json_schema", "schema": {"type": 7}}}}, "type"),
        ({"text": {"format": {"type": "json_schema", "schema": {"enum": []}}}}, "`text.format`"),
        ({"reasoning": {"effort": "great"}}, "`reasoning.effort` must be one of none"),
        ({"max_output_tokens": 0}, "max_output_tokens"),
        ({"top_logprobs": 21}, "top_logprobs"),
        ({"metadata": {"a": 1}}, "metadata.a"),
        ({"background": True}, "not supported"),
        ({"conversation": "conv_1"}, "not supported"),
        ({"n": 2}, "n: Input should be 1"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_the_field_and_the_cause(agent, fields, words):
    reply = agent.http.post(PATH, json={"input": GREETING, **fields})
    assert reply.status_code == 400
    assert words in reply.json()["error"]["message"]
    assert reply.json()["error"]["param"] in fields
