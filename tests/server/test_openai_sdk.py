import asyncio
import json
from typing import Literal

import openai
import pydantic
import pytest

from tests.support.calling import CHAT, HELLO, post, stream

# The SDK marks /v1/completions as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

ASK = {"model": "tiny", "messages": HELLO, "seed": 7, "max_tokens": 24}


class Weather(pydantic.BaseModel):
    city: Literal["Paris", "Zürich"]
    days: int = pydantic.Field(ge=1, le=7)
    metric: bool


TOOLS = [openai.pydantic_function_tool(Weather, name="weather")]


@pytest.fixture
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="any", max_retries=0) as made:
        yield made


def test_models_are_listed_under_every_served_name(client):
    assert [(m.id, m.max_model_len) for m in client.models.list()] == [
        ("tiny", 32768),
        ("org/alias", 32768),
    ]
    assert client.models.retrieve("org/alias").id == "org/alias"
    with pytest.raises(openai.NotFoundError, match="The model `other` does not exist") as caught:
        client.completions.create(model="other", prompt="Hi")
    assert caught.value.param == "model"
    assert "has `tiny`, `org/alias`" in caught.value.message


def test_chat_continues_the_templated_prompt(server, client):
    reply = client.chat.completions.create(**ASK, extra_body={"return_token_ids": True})
    assert reply.prompt_token_ids == post(server, "/tokenize", messages=HELLO)["tokens"]
    same = client.completions.create(
        model="org/alias", prompt=reply.prompt_token_ids, seed=7, max_tokens=24
    )
    assert (reply.object, reply.choices[0].message.role) == ("chat.completion", "assistant")
    assert reply.choices[0].message.content == same.choices[0].text


def test_sync_async_and_streamed_answers_are_equal(server, client):
    async def ask():
        async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="any") as other:
            whole = await other.chat.completions.create(**ASK)
            chunks = await other.chat.completions.create(**ASK, stream=True)
            pieces = [chunk.choices[0].delta.content async for chunk in chunks]
        return whole.choices[0].message.content, "".join(pieces)

    text = client.chat.completions.create(**ASK).choices[0].message.content
    chunks = client.chat.completions.create(**ASK, stream=True)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == text != ""
    assert asyncio.run(ask()) == (text, text)


def test_only_each_choices_first_chunk_has_the_role(server):
    chunks = stream(server, CHAT, **ASK, n=2)
    assert {chunk["object"] for chunk in chunks} == {"chat.completion.chunk"}
    for index in (0, 1):
        first, *rest = [c["choices"][0] for c in chunks if c["choices"][0]["index"] == index]
        assert first["delta"]["role"] == "assistant"
        assert not any("role" in choice["delta"] for choice in rest)
        assert [bool(choice["finish_reason"]) for choice in rest[-2:]] == [False, True]


def test_logprobs_have_k_alternatives_and_raw_bytes(client):
    ask = ASK | {"logprobs": True, "top_logprobs": 3, "max_completion_tokens": 12}
    choice = client.chat.completions.create(**ask, extra_body={"ignore_eos": True}).choices[0]
    entries = choice.logprobs.content
    assert len(entries) == 12
    spelled = b"".join(bytes(entry.bytes) for entry in entries if len(entry.bytes) == 1)
    assert spelled.decode(errors="replace") == choice.message.content
    for entry in entries:
        best = [alternative.logprob for alternative in entry.top_logprobs]
        assert len(best) == 3
        assert best == sorted(best, reverse=True)
    chunks = client.chat.completions.create(**ask, stream=True, extra_body={"ignore_eos": True})
    streamed = [c.choices[0].logprobs for c in chunks]
    assert [entry for logprobs in streamed[1:] for entry in logprobs.content] == entries


def test_parse_returns_the_pydantic_model(client):
    ask = ASK | {"max_tokens": None, "response_format": Weather}
    choice = client.chat.completions.parse(**ask).choices[0]
    assert isinstance(choice.message.parsed, Weather)
    assert choice.finish_reason == "stop"
    assert client.chat.completions.parse(**ask).choices[0] == choice


@pytest.mark.parametrize("how", ["required", {"type": "function", "function": {"name": "weather"}}])
def test_a_tool_round_trip(server, client, how):
    ask = ASK | {"max_tokens": 400, "tools": TOOLS, "parallel_tool_calls": False}
    choice = client.chat.completions.create(**ask, tool_choice=how).choices[0]
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert call.function.name == "weather"
    expected = Weather(**json.loads(call.function.arguments))

    with client.chat.completions.stream(**ask, tool_choice=how) as events:
        (streamed,) = events.get_final_completion().choices[0].message.tool_calls
    assert (streamed.id, streamed.function.parsed_arguments) == (call.id, expected)

    result = {"role": "tool", "tool_call_id": call.id, "content": "21 degrees"}
    ask |= {"messages": [*HELLO, choice.message.model_dump(), result], "max_tokens": 4}
    answer = client.chat.completions.create(**ask, extra_body={"return_token_ids": True})
    assert answer.choices[0].message.tool_calls is None
    assert "21 degrees" in post(server, "/detokenize", tokens=answer.prompt_token_ids)["prompt"]


def test_a_final_message_can_be_continued(server):
    messages = [*HELLO, {"role": "assistant", "content": "Well,"}]
    body = {"messages": messages, "continue_final_message": True}
    ids = post(server, CHAT, **body, max_tokens=1, return_token_ids=True)["prompt_token_ids"]
    assert post(server, "/detokenize", tokens=ids)["prompt"].endswith("assistant\nWell,")


def test_too_long_a_conversation_is_refused_with_both_lengths(server, client):
    messages = [{"role": "user", "content": "x" * 40000}]
    count = post(server, "/tokenize", messages=messages)["count"]
    words = f"maximum context length is 32768 tokens.*prompt is too long.* {count} "
    with pytest.raises(openai.BadRequestError, match=words) as caught:
        client.chat.completions.create(model="tiny", messages=messages, stream=True)
    assert caught.value.param == "messages"
