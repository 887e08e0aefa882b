"""Tools, calls and results reach the model whatever its template drops."""

import json

import pytest

from cpuinfer.text.calls.writer import write_calls
from cpuinfer.text.chat.template import load_template
from cpuinfer.text.output.plan import plan_reply
from tests.support.masks import parse
from tests.support.output_formats import CALLS, TEMPLATES, TOOLS, WRITTEN, calls_of

QUESTION = {"role": "user", "content": "Weather?"}
FUNCTIONS = [{"name": name, "arguments": arguments} for name, arguments in CALLS]
CALLED = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"id": str(i), "function": each} for i, each in enumerate(FUNCTIONS)],
}
RESULTS = [{"role": "tool", "tool_call_id": str(i), "content": f"result {i}"} for i in (0, 1)]
# As Gemma 2's: no system message, and no other roles than two that alternate.
ALTERNATING = """{% for m in messages %}
{% if m.role != ("user", "assistant")[loop.index0 % 2] %}{{ raise_exception("No") }}{% endif %}
[{{ m.role }}]{{ m.content }}{% endfor %}{{ "[assistant]" if add_generation_prompt }}"""


def loaded(calls):
    return [(name, json.loads(arguments)) for name, arguments in calls]


@pytest.mark.parametrize("family", sorted(path.stem for path in TEMPLATES.iterdir()))
@pytest.mark.parametrize("remark", ["", "Wait."])
def test_every_template_shows_tools_calls_and_results(speaker, family, remark):
    model = speaker(family)
    tools = [*TOOLS, {"type": "function", "function": {"name": "uncalled"}}]
    ids = model.template.encode([QUESTION, CALLED | {"content": remark}, *RESULTS], tools=tools)
    text = model.tokenizer.decode(ids)
    assert all(word in text for word in ("uncalled", "Tromsø", "result 0", "result 1"))


@pytest.mark.parametrize(
    ("source", "opening"),
    [(None, []), (None, [{"role": "system", "content": "Be brief."}]), (ALTERNATING, [])],
    ids=["own", "system", "alternating"],
)
def test_each_turn_extends_the_last_prompt_and_its_answer(smol, source, opening):
    template = load_template(smol, source)
    first = smol.decode(template.encode([*opening, QUESTION], tools=TOOLS))
    assert json.dumps(TOOLS[0]["function"]) in first and ("Be brief." in first) == bool(opening)
    content, calls = parse(plan_reply(template, tools=TOOLS), WRITTEN["qwen3"])
    assert (content, loaded(calls)) == (None, CALLS)
    second = template.encode([*opening, QUESTION, CALLED, *RESULTS, QUESTION], tools=TOOLS)
    assert smol.decode(second).startswith(first + WRITTEN["qwen3"])
    assert "<tool_response>\nresult 1\n</tool_response>\nWeather?" in smol.decode(second)


def test_granite_gets_its_calls_in_its_own_format(speaker):
    model = speaker("granite")
    ids = model.template.encode([QUESTION, CALLED, *RESULTS], tools=TOOLS)
    text = model.tokenizer.decode(ids)
    assert WRITTEN["granite"].replace("<tool_call>", "<|tool_call|>") in text
    assert ids.count(model.tokenizer.added["<|tool_call|>"]) == 2  # The template has one.
    assert "tool<|end_of_role|>result 0" in text


@pytest.mark.parametrize("family", WRITTEN)
def test_written_calls_parse_back_in_every_format(speaker, family):
    model, expected = speaker(family, effort="none"), calls_of(family)
    text = write_calls(model.template.call_format, FUNCTIONS[: len(expected)])
    closer = "</think>" if family == "deepseek_r1" else ""
    assert loaded(model.split(closer + text)[2]) == expected
