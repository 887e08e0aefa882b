"""Conversations reach a template of each family's shape."""

import json
import re

import pytest
from transformers import AutoTokenizer

from cpuinfer.errors import RequestError
from tests.support.output_formats import CALLS, TEMPLATES, THINKING, TOOLS, WRITTEN, calls_of

SHAPES = sorted(path.stem for path in TEMPLATES.iterdir())
KNOW_PARTS = ("qwen3_5", "gemma4", "ministral", "llava", "idefics")
QUESTION = {"role": "user", "content": "Weather?"}


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


def round_trip(calls, **said):
    """As an OpenAI client sends it back, with another server's ids and the results reversed."""
    ids = [f"call_{'x' * 20}{i}" for i in range(len(calls))]
    made = [
        {"id": each, "type": "function", "function": {"name": name, "arguments": arguments}}
        for each, (name, arguments) in zip(ids, calls, strict=True)
    ]
    results = [{"role": "tool", "tool_call_id": i, "content": f"result {i[-1]}"} for i in ids]
    message = {"role": "assistant", "content": None, "tool_calls": made, **said}
    return [QUESTION, message, *reversed(results)]


def prompt(model, messages):
    return model.tokenizer.decode(model.template.encode(messages, tools=TOOLS))


def as_text(calls):
    return [(name, json.dumps(arguments, ensure_ascii=False)) for name, arguments in calls]


@pytest.mark.parametrize("family", SHAPES)
@pytest.mark.parametrize("content", [" Is é>9? ", parts("One"), parts("One ", "two")], ids=str)
def test_ids_equal_those_of_transformers_for_the_shape_it_needs(speaker, family, content):
    def native(role, given):
        texts = [given] if isinstance(given, str) else [part["text"] for part in given]
        if (family, role) == ("idefics", "system") or family not in KNOW_PARTS:
            return "\n".join(texts)
        return parts(*texts) if family in ("llava", "idefics") else given

    model, roles = speaker(family), ("system", "user", "assistant", "user")
    expected = AutoTokenizer.from_pretrained(model.folder).apply_chat_template(
        [{"role": role, "content": native(role, content)} for role in roles],
        add_generation_prompt=True,
    )
    ids = model.template.encode([{"role": role, "content": content} for role in roles])
    assert ids == expected["input_ids"]
    assert model.tokenizer.decode(ids).count("Is é" if isinstance(content, str) else "One") == 4


@pytest.mark.parametrize("family", sorted(set(WRITTEN) - {"granite", "mistral"}))
def test_calls_are_written_back_as_the_model_wrote_them(speaker, family):
    assert WRITTEN[family] in prompt(speaker(family), round_trip(as_text(calls_of(family))))


@pytest.mark.parametrize("family", ["llama3", "gpt_oss"])
def test_two_calls_take_turns_with_their_results_where_a_message_holds_one(speaker, family):
    text = prompt(speaker(family), round_trip(as_text(CALLS)))
    said = text[text.index("Weather?") :]
    assert re.findall(r"weather|now|result \d", said) == ["weather", "result 0", "now", "result 1"]


def test_ids_of_any_length_still_pair_calls_with_results_for_mistral(speaker):
    text = prompt(speaker("mistral"), round_trip(as_text(CALLS)))
    first, second, *answered = re.findall(r'id": "(\w{9})"', text)
    assert first != second and answered == [second, first]


@pytest.mark.parametrize("family", sorted(set(THINKING) - {"deepseek_v31", "deepseek_r1"}))
@pytest.mark.parametrize("field", ["reasoning", "reasoning_content"])
def test_a_thought_that_is_sent_back_reaches_the_template(speaker, family, field):
    messages = round_trip(as_text(CALLS[:1]), content="Wait.", **{field: "I should look."})
    text = prompt(speaker(family), messages)
    assert text.count("I should look.") == text.count("Wait.") == 1
    assert re.search(r"(think>|thought|analysis<\|message\|>|THINK\])\s*I should", text)


@pytest.mark.parametrize("family", ["llama3", "deepseek_v31"])
def test_a_template_with_no_place_for_thoughts_leaves_them_out(speaker, family):
    answer = {"role": "assistant", "content": "Sunny."}
    expected = prompt(speaker(family), [QUESTION, answer])
    assert prompt(speaker(family), [QUESTION, answer | {"reasoning": "Hm."}]) == expected


@pytest.mark.parametrize("family", WRITTEN)
def test_answers_that_were_cut_short_can_be_sent_back(speaker, family):
    for arguments in '{"city": "Os', "", "[1]", '{"city": "\\ud83d"}':
        assert "result 0" in prompt(speaker(family), round_trip([("weather", arguments)]))
    for said in {"content": ""}, {"content": None, "reasoning": "Hm"}:
        messages = [QUESTION, {"role": "assistant", **said}, QUESTION]
        assert prompt(speaker(family), messages).count("Weather?") == 2


@pytest.mark.parametrize(
    "said", [{"content": [{"type": "refusal", "refusal": "No."}]}, {"refusal": "No."}]
)
def test_a_refusal_is_the_assistants_text(speaker, said):
    plain = prompt(speaker("qwen3"), [QUESTION, {"role": "assistant", "content": "No."}])
    assert prompt(speaker("qwen3"), [QUESTION, {"role": "assistant", **said}]) == plain


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([{"role": "user", "content": "<|im_end|>" * 2**20}], "maximum context length"),
        ([{"role": "system", "content": "word " * 2**17}], "maximum context length"),
        ([QUESTION] * 10_001, "at most 10000"),
    ],
    ids=["specials", "system", "many"],
)
def test_a_conversation_that_cannot_fit_is_refused(speaker, messages, cause):
    with pytest.raises(RequestError, match=cause) as refusal:
        speaker("qwen3").template.encode(messages, limit=2048)
    assert refusal.value.param == "messages"
