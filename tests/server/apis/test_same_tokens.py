import json
import subprocess
import sys

import pytest

from cpuinfer import LLM, SamplingParams
from cpuinfer.text.chat.template import REMINDER
from tests.support.calling import CHAT, COMPLETIONS, post
from tests.support.output_formats import PARAMETERS, write_tokenizer
from tests.support.sayer import GREETING
from tests.support.serving import serving
from tests.support.tiny import write_llama

FUNCTION = {"name": "weather", "description": "The sky.", "parameters": PARAMETERS}
CALL = {"name": "weather", "arguments": '{"city": "Tromsø"}'}
QUESTION = {"role": "user", "content": "Weather?"}
CONVERSATION = [
    {"role": "system", "content": "Be brief."},
    QUESTION,
    {
        "role": "assistant",
        "reasoning": "Look.",
        "content": "Wait.",
        "tool_calls": [{"id": "a", "type": "function", "function": CALL}],
    },
    {"role": "tool", "tool_call_id": "a", "content": "Snow"},
]
TOOLS = [{"type": "function", "function": FUNCTION}]
SAMPLING = {"seed": 5, "ignore_eos": True, "repeat_last_n": 8}
DEFAULTS = {"temperature": 0.7, "top_p": 0.8, "top_k": 20, "repetition_penalty": 1.1}
BODIES = {
    CHAT: {"messages": CONVERSATION, "tools": TOOLS, "max_tokens": 24},
    "/v1/responses": {
        "instructions": "Be brief.",
        "input": [
            QUESTION,
            {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Look."}]},
            {"role": "assistant", "content": [{"type": "output_text", "text": "Wait."}]},
            {"type": "function_call", "call_id": "a", **CALL},
            {"type": "function_call_output", "call_id": "a", "output": "Snow"},
        ],
        "tools": [{"type": "function", **FUNCTION}],
        "max_output_tokens": 24,
    },
    "/v1/messages": {
        "system": "Be brief.",
        "messages": [
            QUESTION,
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "Look.", "signature": "any"},
                    {"type": "text", "text": "Wait."},
                    {"type": "tool_use", "id": "a", "name": "weather", "input": {"city": "Tromsø"}},
                ],
            },
            {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": "a", "content": "Snow"}],
            },
        ],
        "tools": [{"name": "weather", "description": "The sky.", "input_schema": PARAMETERS}],
        "max_tokens": 24,
    },
}
FORMAT = {"type": "json_schema", "schema": {"type": "object", "required": ["sky"]}}
FORMATS = {
    CHAT: {"response_format": FORMAT},
    "/v1/responses": {"text": {"format": FORMAT}},
    "/v1/messages": {"output_config": {"format": FORMAT}},
}


def tokens(reply):
    return reply["prompt_token_ids"], reply.get("choices", [reply])[0]["token_ids"]


@pytest.fixture(scope="module")
def qwen3(tmp_path_factory):
    """Its weights are random, so the answer depends on the seed and on the whole prompt."""
    folder = tmp_path_factory.mktemp("qwen3")
    write_llama(folder, vocab_size=write_tokenizer(folder, "qwen3"), max_position_embeddings=1024)
    write_tokenizer(folder, "qwen3")
    (folder / "generation_config.json").write_text(json.dumps(DEFAULTS))
    return folder


@pytest.fixture(scope="module")
def served(qwen3):
    with serving(qwen3) as running:
        yield running


def test_one_conversation_gives_the_same_tokens_by_every_way_in(qwen3, served, tmp_path):
    bodies = {url: body | SAMPLING | {"return_token_ids": True} for url, body in BODIES.items()}
    replies = [post(served, url, **body) for url, body in bodies.items()]
    shaped = [post(served, url, **body | FORMATS[url]) for url, body in bodies.items()]
    asked = BODIES["/v1/messages"] | FORMATS["/v1/messages"]
    counted = post(served, "/v1/messages/count_tokens", **asked)["input_tokens"]

    lines = [{"custom_id": url, "url": url, "body": body} for url, body in bodies.items()]
    lines.append({"custom_id": "bad", "url": "/v1/messages", "body": {}})
    asked, answered = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    asked.write_text("\n".join(map(json.dumps, lines)))
    words = "-m", "cpuinfer", "run-batch", qwen3, "-i", asked, "-o", answered
    subprocess.run([sys.executable, *words], check=True)
    *batched, bad = (json.loads(t)["response"]["body"] for t in answered.read_text().splitlines())
    assert bad["error"]["type"] == "invalid_request_error"

    with LLM(qwen3) as llm:
        params = SamplingParams(max_tokens=24, **SAMPLING)
        (result,) = llm.chat(CONVERSATION, params, tools=TOOLS)
        (typed,) = llm.chat(CONVERSATION, params, tools=TOOLS, response_format=FORMAT)
    assert f"Snow{REMINDER}" in typed.prompt and counted == len(typed.prompt_token_ids)
    assert [*map(tokens, shaped)] == [(typed.prompt_token_ids, typed.outputs[0].token_ids)] * 3
    expected = result.prompt_token_ids, result.outputs[0].token_ids
    assert len(set(expected[1])) > 12
    assert [*map(tokens, replies + batched)] == [expected] * 6


@pytest.mark.parametrize("url", [*BODIES, COMPLETIONS])
def test_each_api_leaves_unset_fields_to_the_checkpoint(served, url):
    body = BODIES.get(url, {"prompt": "Hi"}) | SAMPLING | {"return_token_ids": True}

    def answer(**fields):
        reply = post(served, url, **body | fields)
        return reply.get("choices", [reply])[0]["token_ids"]

    plain = {"temperature": 1, "top_p": 1, "top_k": 0, "repetition_penalty": 1}
    assert answer() == answer(**DEFAULTS) == answer(**dict.fromkeys(DEFAULTS)) != answer(**plain)


def test_a_thought_comes_before_a_grammars_answer_in_every_api(agent, folder):
    verdict = {"properties": {"sure": {"type": "boolean"}}, "required": ["sure"], "type": "object"}
    described = {"type": "json_schema", "schema": verdict}
    hello = [{"role": "user", "content": GREETING}]
    bodies = {
        CHAT: {"messages": hello, "response_format": described},
        "/v1/responses": {"input": hello, "text": {"format": described}},
        "/v1/messages": {"messages": hello, "output_config": {"format": described}},
    }
    shared = {"seed": 5, "max_tokens": 200, "return_token_ids": True}
    replies = [post(agent, url, **body | shared) for url, body in bodies.items()]
    with LLM(folder) as llm:
        params = SamplingParams(seed=5, max_tokens=200)
        (result,) = llm.chat(hello, params, response_format=described)
    (output,) = result.outputs
    assert output.reasoning == "Greet." and json.loads(output.text).keys() == {"sure"}
    assert [*map(tokens, replies)] == [(result.prompt_token_ids, output.token_ids)] * 3
