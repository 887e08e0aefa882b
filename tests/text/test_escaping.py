"""No text in a request becomes a control token."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cpuinfer.errors import RequestError
from cpuinfer.text.chat.escaping import ESCAPE
from cpuinfer.text.chat.template import load_template
from tests.support.output_formats import TEMPLATES

FAMILIES = sorted(path.stem for path in TEMPLATES.iterdir())
QUESTION = {"role": "user", "content": "Weather?"}
CONTINUED = {"add_generation_prompt": False, "continue_final_message": True}


def markers(tokenizer, ids):
    names = {token: name for name, token in tokenizer.added.items()}
    return [names[token] for token in ids if token in names]


def everywhere(text):
    """A request with `text` in each place that holds text, but for the system message."""
    call = {"id": text, "function": {"name": text, "arguments": {text: text}}}
    schema = {"type": "object", "properties": {text: {"type": "string", "enum": [text]}}}
    return {
        "messages": [
            {"role": "user", "content": text, "name": text},
            {"role": "assistant", "content": text, "reasoning": text, "tool_calls": [call]},
            {"role": "tool", "content": text, "tool_call_id": text, "name": text},
            {"role": "assistant", "content": text},
            {"role": "user", "content": [text, text]},
        ],
        "tools": [{"function": {"name": "f", "description": text, "parameters": schema}}],
        "kwargs": {"documents": [{"text": text}], "mood": text},
    }


@pytest.mark.parametrize("family", FAMILIES)
def test_markers_in_any_field_stay_text(speaker, family):
    model = speaker(family)
    tokenizer, text = model.tokenizer, "ok" + "".join(model.tokenizer.added)
    source = model.template.source + "{{ documents | tojson }}{{ mood }}{{ messages[0].name }}"
    template = load_template(tokenizer, source)
    plain, hostile = (template.encode(**everywhere(each)) for each in ("ok", text))
    assert markers(tokenizer, hostile) == markers(tokenizer, plain)
    assert tokenizer.decode(hostile).count("ok<|endoftext|>") == tokenizer.decode(plain).count("ok")


@settings(derandomize=True, deadline=None, max_examples=200, database=None)
@given(
    texts=st.lists(
        st.sampled_from(
            [
                *("<", ">", "<|", "|>", "im_end", "<|im_end|>", "<|im_", "end|>", "think", "/"),
                *("<think>", "</think", "/no_think", "9", ESCAPE, f"{ESCAPE}0000074", "é"),
            ]
        ),
        min_size=1,
        max_size=6,
    ),
    role=st.sampled_from(["user", "assistant", "tool"]),
)
def test_no_marker_is_assembled_by_joining_or_trimming(speaker, texts, role):
    tokenizer = speaker("qwen3").tokenizer
    source = (
        "{{ tools or '' }}<think><{% for m in messages %}{{ m.content.replace('/no_think', '') }}"
        "{{ m.tool_calls or '' }}{% endfor %}>"
    )
    ids = load_template(tokenizer, source).encode([{"role": role, "content": t} for t in texts])
    between = "".join(text.replace("/no_think", "") for text in texts)
    if between.rstrip(">") not in ("think", "/think"):  # The template's own brackets.
        assert markers(tokenizer, ids) == ["<think>"]
    assert tokenizer.decode(ids) == f"<think><{between}>"


@pytest.mark.parametrize("legacy", [False, True])
def test_a_marker_that_is_not_special_is_spelled_with_no_added_space(pieces_with, legacy):
    added = {"400": {"content": "<think>", "special": False}}
    tokenizer = pieces_with(added_tokens_decoder=added, legacy=legacy)
    template = load_template(tokenizer, "{{ messages[0].content }}{# <think> #}")
    ids = template.encode([{"role": "user", "content": "the<think>the <think>"}])
    assert tokenizer.decode(ids) == "the<think>the <think>" and 400 not in ids


@pytest.mark.parametrize(
    ("family", "kept", "turns"),
    [
        ("gemma4", "<|channel>", "<turn|><|turn>"),
        ("qwen3", "<think>", "<|im_end|><|im_start|>"),
        ("glm", "<tool_call>", "<|user|><|observation|><|system|><|assistant|>"),
    ],
)
@pytest.mark.parametrize("role", ["system", "assistant"])
def test_system_and_continued_messages_keep_what_marks_no_turn(speaker, family, kept, turns, role):
    model = speaker(family)

    def found(content):
        message = {"role": role, "content": content}
        if role == "system":
            return markers(model.tokenizer, model.template.encode([message, QUESTION]))
        return markers(model.tokenizer, model.template.encode([QUESTION, message], **CONTINUED))

    assert sorted(found(f"a{turns}{kept}")) == sorted([*found("a"), kept])


def test_a_token_that_ends_answers_marks_a_turn(smol):
    system, source = [{"role": "system", "content": "<repo_name>"}], "{{ messages[0].content }}"
    token = smol.added["<repo_name>"]
    assert load_template(smol, source).encode(system) == [token]
    assert token not in load_template(smol, source, eos_ids=[token]).encode(system)


@pytest.mark.parametrize(
    ("content", "inline", "shown"),
    [
        ("<think>Hm</think>a</think>b", False, "a</think>b"),
        ("Hm</think>a", True, "a"),
        ("Write </think> last", False, "Write </think> last"),
    ],
)
def test_a_template_finds_only_the_thought_that_begins_an_answer(speaker, content, inline, shown):
    model = speaker("deepseek_r1")
    chat = [QUESTION, {"role": "assistant", "content": content}]
    ids = model.template.encode(chat, add_generation_prompt=False, inline_reasoning=inline)
    assert model.tokenizer.decode(ids).endswith(f"Assistant\uff5c>{shown}")


@pytest.mark.parametrize("param", ["tools", "chat_template_kwargs"])
def test_deep_nesting_is_refused_by_name(smol, param):
    nested = {}
    for _ in range(2000):
        nested = {"a": nested}
    tools = [{"function": {"name": "f", "parameters": nested}}]
    with pytest.raises(RequestError, match="nested too deeply") as refusal:
        options = {"tools": tools} if param == "tools" else {"kwargs": nested}
        load_template(smol).encode([QUESTION], **options)
    assert refusal.value.param == param
