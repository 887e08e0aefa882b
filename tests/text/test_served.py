"""Checkpoints that say fixed text in each family's formats, from the request to the answer."""

import json
from types import SimpleNamespace

import openai
import pytest

from cpuinfer import LLM
from cpuinfer.text.chat.template import load_template
from cpuinfer.text.tokenizer.tokenizer import load_tokenizer
from tests.support.output_formats import (
    THINKING,
    TOOLS,
    WRITTEN,
    calls_of,
    write_sayer,
    write_tokenizer,
)
from tests.support.serving import serving

STRICT = [tool | {"function": tool["function"] | {"strict": True}} for tool in TOOLS]
CALL = [{"role": "user", "content": "Weather?"}]
ANSWER = [{"role": "user", "content": "In JSON. " * 130}]
JSON = {"type": "json_object"}


def sayer(folder, family):
    """After `CALL` it thinks and calls. After `ANSWER` it only drafts the calls, and says JSON."""
    size = write_tokenizer(folder, family)
    tokenizer = load_tokenizer(folder, size)
    opening, closing, header = THINKING[family]
    draft = f"Perhaps {WRITTEN[family]}" if family in ("qwen3", "qwen3_5", "glm") else "No call."

    def length(messages):
        return len(load_template(tokenizer).encode(messages, tools=STRICT, reasoning_effort="low"))

    answers = {
        length(CALL): f"{opening}Look it up.{closing}{WRITTEN[family]}",
        length(ANSWER): f'{opening}{draft}{closing}{header}{{"a": 1}}',
    }
    write_sayer(folder, size, {at: tokenizer.encode(text) for at, text in answers.items()})
    return SimpleNamespace(folder=folder, draft=draft)


@pytest.mark.parametrize("family", THINKING)
def test_python_gets_each_familys_reasoning_and_calls(tmp_path, family):
    model, asked = sayer(tmp_path, family), {"tools": STRICT, "reasoning_effort": "low"}
    with LLM(model.folder, threads=1) as llm:
        (called,) = llm.chat(CALL, **asked)[0].outputs
        (answered,) = llm.chat(ANSWER, response_format=JSON, **asked)[0].outputs
    functions = [call["function"] for call in called.tool_calls]
    assert [(f["name"], json.loads(f["arguments"])) for f in functions] == calls_of(family)
    assert (called.reasoning, called.text, called.finish_reason) == (
        "Look it up.",
        "",
        "tool_calls",
    )
    assert (answered.reasoning, answered.text, answered.tool_calls) == (model.draft, '{"a": 1}', [])


@pytest.mark.parametrize("family", ["qwen3_5", "gpt_oss"])
def test_the_openai_sdk_streams_a_call_and_sends_it_back(tmp_path, family):
    model = sayer(tmp_path, family)
    asked = {"model": "sayer", "tools": STRICT, "reasoning_effort": "low"}
    with (
        serving(model.folder, "--served-model-name", "sayer") as up,
        openai.OpenAI(base_url=f"{up.url}/v1", api_key="any", max_retries=0) as client,
    ):
        chat = client.chat.completions
        whole = chat.create(messages=CALL, **asked)
        with chat.stream(messages=CALL, seed=whole.seed, **asked) as stream:
            pieces = [e for e in stream if e.type == "tool_calls.function.arguments.delta"]
            streamed = stream.get_final_completion().choices[0].message
        message = whole.choices[0].message
        results = [
            {"role": "tool", "tool_call_id": call.id, "content": "Snow"}
            for call in message.tool_calls
        ]
        again = chat.create(
            messages=[*CALL, message, *results],
            max_tokens=1,
            extra_body={"return_token_ids": True},
            **asked,
        )
        prompt = up.http.post("/detokenize", json={"tokens": again.prompt_token_ids}).json()
        short = chat.create(messages=CALL, extra_body={"thinking_token_budget": 4}, **asked)

    calls = [(c.function.name, json.loads(c.function.arguments)) for c in message.tool_calls]
    assert calls == calls_of(family) and whole.choices[0].finish_reason == "tool_calls"
    assert message.reasoning == message.reasoning_content == streamed.reasoning == "Look it up."
    assert whole.usage.completion_tokens_details.reasoning_tokens in (11, 12)  # A line break.
    assert len(pieces) > 20
    assert [(c.id, c.function.arguments) for c in streamed.tool_calls] == [
        (c.id, c.function.arguments) for c in message.tool_calls
    ]
    assert all(text in prompt["prompt"] for text in ("Look it up.", WRITTEN[family], "Snow"))
    assert short.choices[0].message.reasoning == "Look"
    assert short.usage.completion_tokens_details.reasoning_tokens == 4
