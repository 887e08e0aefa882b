"""Code completion, with the fields that llama.vim and llama.vscode send."""

import json

import pytest

from tests.support.calling import COMPLETIONS, post
from tests.support.output_formats import write_sayer, write_tokenizer
from tests.support.serving import serving

MARKERS = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|fim_pad|>"]
CODE = {"input_prefix": "def f():\n", "prompt": "  x", "input_suffix": "\nf()"}
EXTRA = [{"filename": "notes.py", "text": "# A long remark. " * 4, "time": [1, 2]}]
MIDDLE = " = 1\n  return x\n y = 2"
EDITOR = {
    **CODE,
    "id_slot": 0,
    "input_extra": EXTRA,
    "n_predict": 128,
    "n_indent": 2,
    "top_k": 40,
    "top_p": 0.9,
    "samplers": ["top_k", "top_p", "infill"],
    "stream": False,
    "cache_prompt": True,
    "t_max_prompt_ms": 500,
    "t_max_predict_ms": 1,
}


@pytest.fixture(scope="module")
def coder(tmp_path_factory):
    """After `CODE`, with or without `EXTRA`, it says `MIDDLE`, a padding token and more."""
    folder = tmp_path_factory.mktemp("coder")
    size = write_tokenizer(folder, "qwen3", MARKERS)
    said = [*MIDDLE.encode(), size - 1, *b"more"]
    length = len("".join(CODE.values())) + 3
    extra = len(f"--- notes.py\n{EXTRA[0]['text']}\n\n")
    write_sayer(folder, size, {length: said, length + extra: said})
    with serving(folder, "--served-model-name", "coder") as running:
        yield running
        assert "Traceback" not in running.log()


def test_a_suffix_and_infill_give_the_same_tokens_and_end_at_padding(coder):
    infill = post(coder, "/infill", **CODE, temperature=0, return_token_ids=True)
    assert (infill["content"], infill["stop_type"], infill["truncated"]) == (MIDDLE, "eos", False)
    body = {"prompt": "def f():\n  x", "suffix": "\nf()", "max_tokens": 99, "temperature": 0}
    (choice,) = post(coder, COMPLETIONS, **body, return_token_ids=True)["choices"]
    assert (choice["text"], choice["finish_reason"]) == (MIDDLE, "stop")
    assert choice["prompt_token_ids"] == infill["prompt_token_ids"]


def test_llama_vim_warms_the_cache_and_reads_flat_fields(coder):
    empty = dict.fromkeys(CODE, "") | {"n_predict": 0, "samplers": [], "response_fields": [""]}
    assert post(coder, "/infill", **EDITOR | empty, cache_salt="vim") == {}
    silent = post(coder, "/infill", **CODE, n_predict=0)
    assert (silent["content"], silent["tokens_predicted"]) == ("", 0)
    fields = ["content", "tokens_cached", "timings/prompt_n", "timings/predicted_ms", "timings/x"]
    reply = post(coder, "/infill", **EDITOR, stop=[], response_fields=fields, cache_salt="vim")
    assert reply.pop("timings/predicted_ms") >= 0
    assert reply == {"content": " = 1\n  return x\n", "tokens_cached": 80, "timings/prompt_n": 22}


def test_llama_vscode_gets_a_list_of_suggestions(coder):
    replies = post(coder, "/infill", **EDITOR, n_cmpl=3)
    assert [(each["index"], each["content"], each["stop_type"]) for each in replies] == [
        (index, " = 1\n  return x\n", "limit") for index in range(3)
    ]
    assert replies[0]["generation_settings"]["n_ctx"] == 2048


@pytest.mark.parametrize(
    ("stop", "content", "stop_type"),
    [([], " = 1\n  return x\n", "limit"), (["\n  r"], " = 1", "word")],
)
def test_a_stream_holds_back_what_a_stop_may_cut(coder, stop, content, stop_type):
    text = coder.http.post("/infill", json=EDITOR | {"stream": True, "stop": stop}).text
    *chunks, last = (json.loads(line[6:]) for line in text.split("\n\n") if line[:6] == "data: ")
    assert "".join(chunk["content"] for chunk in (*chunks, last)) == content
    assert {chunk["stop"] for chunk in chunks} == {False}
    assert (last["stop"], last["stop_type"]) == (True, stop_type)


def test_only_infill_cuts_a_long_file(coder):
    reply = post(coder, "/infill", input_prefix="a" * 5000, input_suffix="b", n_predict=9999)
    assert (reply["truncated"], reply["tokens_evaluated"]) == (True, 1536)
    refused = coder.http.post(COMPLETIONS, json={"prompt": "a" * 5000, "suffix": "b"})
    assert "maximum context length" in refused.json()["error"]["message"]


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        (COMPLETIONS, {"prompt": [1, 2], "suffix": "a"}, "suffix"),
        (COMPLETIONS, {"prompt": "a", "suffix": "a", "echo": True}, "suffix"),
        (COMPLETIONS, {"prompt": ["a"] * 2000, "suffix": "a" * 2000}, "prompt"),
        ("/infill", {"input_prefix": "a"}, "input_suffix"),
        ("/infill", CODE | {"input_extra": [{"filename": "a"}]}, "input_extra"),
        ("/infill", CODE | {"input_extra": EXTRA * 1025}, "input_extra"),
    ],
)
def test_a_bad_request_names_its_field(coder, path, body, param):
    reply = coder.http.post(path, json=body)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)


def test_a_model_without_fim_tokens_says_so(agent):
    for path, body in ("/infill", CODE), (COMPLETIONS, {"prompt": "a", "suffix": "b"}):
        reply = agent.http.post(path, json=body)
        assert reply.status_code == 400
        assert "fill-in-the-middle tokens" in reply.json()["error"]["message"]
    assert "insert" not in agent.http.get("/v1/models/agent").json()["capabilities"]


def test_samplers_turn_off_the_steps_that_they_leave_out(coder):
    def text(**fields):
        reply = post(coder, COMPLETIONS, prompt="a", seed=1, temperature=100, **fields)
        return reply["choices"][0]["text"]

    assert text(top_k=1, samplers=["temperature"]) == text() != text(top_k=1)
    assert text(top_k=1, samplers=["temperature", "top_k"]) == text(top_k=1, samplers=[])


def test_the_context_and_abilities_are_told(coder):
    (model,) = coder.http.get("/v1/models").json()["data"]
    assert model["meta"] == {"n_ctx": 2048, "n_ctx_train": 2048}
    assert model["capabilities"] == ["completion", "chat", "tools", "thinking", "insert"]
    props = coder.http.get("/props?model=coder").json()
    assert props["default_generation_settings"]["n_ctx"] == 2048
    assert props["chat_template_caps"]["supports_tools"] is True
    assert props["modalities"]["vision"] is False
    assert "<|im_start|>" in props["chat_template"]
