import json
import subprocess
import sys

from cpuinfer import LLM, SamplingParams
from cpuinfer.text.template import REMINDER
from tests.support.calling import CHAT, post
from tests.support.dialects import PARAMETERS, write_tokenizer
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
SAMPLING = {"seed": 5, "temperature": 0.9, "top_p": 0.9, "ignore_eos": True}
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


def test_one_conversation_gives_the_same_tokens_by_every_way_in(tmp_path):
    """The weights are random, so the answer depends on the seed and on the whole prompt."""
    size = write_tokenizer(tmp_path, "qwen3")
    write_llama(tmp_path, vocab_size=size, max_position_embeddings=1024)
    write_tokenizer(tmp_path, "qwen3")
    bodies = {url: body | SAMPLING | {"return_token_ids": True} for url, body in BODIES.items()}
    with serving(tmp_path, "--tool-call-parser", "auto", "--reasoning-parser", "auto") as server:
        replies = [post(server, url, **body) for url, body in bodies.items()]
        shaped = [post(server, url, **body | FORMATS[url]) for url, body in bodies.items()]
        asked = BODIES["/v1/messages"] | FORMATS["/v1/messages"]
        counted = post(server, "/v1/messages/count_tokens", **asked)["input_tokens"]

    lines = [{"custom_id": url, "url": url, "body": body} for url, body in bodies.items()]
    lines.append({"custom_id": "bad", "url": "/v1/messages", "body": {}})
    asked, answered = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    asked.write_text("\n".join(map(json.dumps, lines)))
    words = "-m", "cpuinfer", "run-batch", tmp_path, "-i", asked, "-o", answered
    subprocess.run([sys.executable, *words], check=True)
    *batched, bad = (json.loads(t)["response"]["body"] for t in answered.read_text().splitlines())
    assert bad["error"]["type"] == "invalid_request_error"

    with LLM(tmp_path, tool_call_parser="auto", reasoning_parser="auto") as llm:
        params = SamplingParams(max_tokens=24, **SAMPLING)
        (result,) = llm.chat(CONVERSATION, params, tools=TOOLS)
        (typed,) = llm.chat(CONVERSATION, params, tools=TOOLS, response_format=FORMAT)
    assert f"Snow{REMINDER}" in typed.prompt and counted == len(typed.prompt_token_ids)
    assert [*map(tokens, shaped)] == [(typed.prompt_token_ids, typed.outputs[0].token_ids)] * 3
    expected = result.prompt_token_ids, result.outputs[0].token_ids
    assert len(set(expected[1])) > 12
    assert [*map(tokens, replies + batched)] == [expected] * 6
