"""What models and templates write besides the tidy form of each format."""

import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cpuinfer.engine.request import EngineRequest
from cpuinfer.sampling_params import SamplingParams
from cpuinfer.text.calls import formats
from cpuinfer.text.calls.literals import repair
from cpuinfer.text.chat.template import ChatTemplate
from cpuinfer.text.output.plan import plan_reply
from tests.support.masks import allowed_ids, split
from tests.support.output_formats import THINKING, TOOLS, WRITTEN, calls_of

STRICT = [tool | {"function": tool["function"] | {"strict": True}} for tool in TOOLS]
BERGEN = '{"city": "Bergen"}'
QWEN = "<tool_call>\n<function=weather>\n{}\n</function>\n</tool_call>".format
GLM = "<tool_call>weather{}</tool_call>".format
LFM2 = "<|tool_call_start|>[weather({})]<|tool_call_end|>".format
GEMMA = "<|tool_call>call:weather{{{}}}<tool_call|>".format
HERMES = '<tool_call>{{"name": "weather", "arguments": {}}}</tool_call>'.format
CITY = "<parameter=city>\nBergen\n</parameter>"


def read(model, text, **options):
    reasoning, content, calls = model.split(text, **options)
    return reasoning, content, [(name, json.loads(arguments)) for name, arguments in calls]


def weather(**arguments):
    return [("weather", {"city": "Bergen"} | arguments)]


@pytest.mark.parametrize(
    "header",
    [
        " to=functions.weather<|channel|>analysis<|message|>",
        "<|channel|>analysis to=functions.weather code<|message|>",
        "<|channel|>commentary <|constrain|>json to=functions.weather<|message|>",
        "<|channel|>commentary to=functions.weather<|channel|>commentary json<|message|>",
        "<|channel|>commentary to=weather <|constrain|> json<|message|>",
        "<|channel|>commentary to=functions.weather json",
    ],
)
def test_a_harmony_call_has_the_parts_of_its_header_in_any_order(speaker, header):
    before = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
    assert read(speaker("gpt_oss"), header + BERGEN) == ("", "", weather())
    assert read(speaker("gpt_oss"), before + header + BERGEN) == ("Hm.", "", weather())


@pytest.mark.parametrize(
    ("text", "reasoning", "content"),
    [
        ("<|channel|>final json<|message|>{}", "", "{}"),
        ("<|channel|>analysis code<|message|>a<|end|><|channel|>final<|message|>b", "a", "b"),
        ("<|channel|>commentary to=assistant<|channel|>final<|message|>Rain.", "", "Rain."),
        ("<|channel|>final It rains in Bergen today.", "", " It rains in Bergen today."),
        ("<|channel|>final<|message|>Set to=5 there.", "", "Set to=5 there."),
        ("<|channel|>analysis to=browser.open code<|message|>{}", "", ""),
        ("<|channel|>commentary to=functions.rm<|message|>{}", "", "to=functions.rm {}"),
    ],
)
def test_other_harmony_headers_begin_no_call(speaker, text, reasoning, content):
    assert read(speaker("gpt_oss"), text) == (reasoning, content, [])


def test_a_call_on_the_analysis_channel_spends_no_reasoning_budget(speaker):
    model = speaker("gpt_oss")
    ids = model.tokenizer.encode(" to=functions.weather<|channel|>analysis<|message|>" + BERGEN)
    constraint = model.constraint(thinking_budget=2).fork()
    for token in ids:
        assert token in allowed_ids(constraint)
        constraint.advance(token)
    parser = model.plan().parser(EngineRequest(model.prompt, SamplingParams(), 0), 0)
    parser.feed("", tokens=ids)
    assert parser.reasoning_tokens == 0


@pytest.mark.parametrize(
    ("family", "text", "arguments"),
    [
        ("qwen3_5", f"<function=weather>\n{CITY}\n</function>", {}),
        ("qwen3_5", f"<function=weather>\n{CITY}\n</function>\n</tool_call>", {}),
        ("qwen3_5", QWEN("<parameter=city>\nBergen\n<parameter=days>\n2"), {"days": 2}),
        ("qwen3_5", QWEN("<parameter=days>\n2\n<parameter=city>\nBergen"), {"days": 2}),
        ("qwen3_5", "<tool_call><function=weather><parameter=city>\nBergen", {}),
        ("qwen3_5", QWEN(f"{CITY}<parameter=tags>['a', null]</parameter>"), {"tags": ["a", None]}),
        ("glm", GLM("<arg_key>city</arg_key><arg_value>Bergen"), {}),
        (
            "glm",
            GLM("<arg_key>days</arg_key><arg_value>2<arg_key>city</arg_key><arg_value>Bergen"),
            {"days": 2},
        ),
        ("lfm2", LFM2("city='it's here', days=02"), {"city": "it's here", "days": 2}),
        ("lfm2", LFM2("city='f('a', 'b')'"), {"city": "f('a', 'b')"}),
        ("lfm2", LFM2('city="""a "b"\nc"""'), {"city": 'a "b"\nc'}),
        ("lfm2", LFM2("'Bergen', tags={'a', 'b'}"), {"tags": ["a", "b"]}),
        ("gemma4", '<|tool_call>:weather{city:<|"|>Bergen<|"|>}<tool_call|>', {}),
        ("gemma4", '<|tool_call>call:weather{city:<|"|>Bergen', {}),
        ("gemma4", GEMMA("city:Bergen,zip:5003"), {"zip": "5003"}),
        ("qwen3", HERMES("{'city': 'Bergen', exact: True,}"), {"exact": True}),
        ("qwen3", HERMES('{"city": "Bergen" "days": 2 "zip": }'), {"days": 2, "zip": None}),
        ("qwen3", HERMES('{"city": "a "b"\n\\c"}'), {"city": 'a "b"\n\\c'}),
        ("qwen3", HERMES('{"city": "Bergen", "tags": ["a"}'), {"tags": ["a"]}),
        ("qwen3", HERMES(BERGEN + "}"), {}),
        ("qwen3", HERMES(json.dumps(BERGEN[:-1])), {}),
        ("ministral", f"[TOOL_CALLS]weather[ARGS]{BERGEN[:-1]}", {}),
        ("mistral", f'[TOOL_CALLS][TOOL_CALLS][{{"name": "weather", "arguments": {BERGEN}}}]', {}),
    ],
)
def test_a_damaged_call_is_read_as_it_was_meant(speaker, family, text, arguments):
    assert read(speaker(family, "none"), text) == ("", "", weather(**arguments))


@pytest.mark.parametrize(
    "value", ["a\n<parameter=town>\nb", "<parameter=city>", "a\n</function>\n</tool_call>\nb"]
)
def test_a_value_may_hold_tags_that_do_not_end_it(speaker, value):
    text = QWEN(CITY.replace("Bergen", value))
    assert read(speaker("qwen3_5", "none"), text) == ("", "", weather(city=value))


def test_under_a_grammar_calls_are_read_as_the_grammar_reads_them(speaker):
    model, value = speaker("qwen3_5", "none"), "a\n<parameter=days>\nb"
    text = QWEN(CITY.replace("Bergen", value)).removeprefix("<tool_call>\n")
    constraint = model.constraint(tools=STRICT)
    assert model.may_say(constraint, text)
    assert read(model, text, tools=STRICT) == ("", "", weather(city=value))
    assert not model.may_say(constraint, text.replace("city", "town"))


@pytest.mark.parametrize(
    ("family", "text", "arguments"),
    [
        ("lfm2", LFM2("city='a\\nb\nc\\'d'"), {"city": "a\nb\nc'd"}),
        ("lfm2", LFM2("city='it's 'here''"), {"city": "it's 'here'"}),
        (
            "lfm2",
            LFM2("city='Bergen', exact=true, place={'x': 1}"),
            {"exact": True, "place": {"x": 1}},
        ),
        ("gemma4", GEMMA('city:<|"|>Bergen<|"|>,zip:None'), {"zip": None}),
        ("qwen3_5", QWEN(f"{CITY}\n<parameter=tags>\n['\"']\n</parameter>"), {"tags": ['"']}),
        (
            "mistral",
            f'[TOOL_CALLS][{{"name": "weather", "arguments": {BERGEN}, "id": "a1b2c3d4e"}}]',
            {},
        ),
        ("gpt_oss", f" to=functions.weather<|channel|>analysis code<|message|>{BERGEN}", {}),
    ],
)
def test_the_grammar_allows_a_templates_own_spelling(speaker, family, text, arguments):
    model, options = speaker(family, "none"), {"tools": STRICT, "tool_choice": "required"}
    assert model.may_say(model.constraint(**options), text)
    assert read(model, text, **options) == ("", "", weather(**arguments))


@pytest.mark.parametrize("family", THINKING)
def test_calls_that_end_the_output_end_open_reasoning(speaker, family):
    model, text = speaker(family), f"{THINKING[family][0]}Look.\n{WRITTEN[family]}"
    assert read(model, text) == ("Look.", "", calls_of(family))
    assert read(model, text + " Or not.")[1:] == ("", [])


@pytest.mark.parametrize(
    ("text", "reasoning", "content"),
    [
        ("Hi<|channel>thought\n<channel|>", "", "Hi"),
        ("Hi <|channel>thought\nHm.<channel|>there", "Hm.", "Hi there"),
        ("<|channel><|channel>thought\nHm.<channel|>Hi<channel|>", "Hm.", "Hi"),
        ("<|channel>Hm.<channel|>Hi", "Hm.", "Hi"),
    ],
)
def test_gemmas_channel_is_reasoning_wherever_it_opens(speaker, text, reasoning, content):
    assert read(speaker("gemma4"), text) == (reasoning, content, [])


def test_a_call_may_end_with_its_name(speaker):
    assert read(speaker("ministral"), "[TOOL_CALLS]now") == ("", "", [("now", {})])
    assert read(speaker("ministral"), "[TOOL_CALLS]now", cut=True)[2] == []


def test_content_on_both_sides_of_a_call_stays_apart(speaker):
    text = f"One moment.\n{HERMES(BERGEN)}\nDone."
    assert read(speaker("qwen3"), text) == ("", "One moment.\nDone.", weather())


def test_the_template_decides_the_format_before_the_vocabulary(speaker):
    def call_format(source):
        return ChatTemplate(speaker("lfm2").tokenizer, {"default": source}).output_format.calls

    assert call_format("<tool_call><function=") == formats.QWEN_XML
    assert call_format("{{ messages }}") == formats.LFM2


def test_nemotrons_list_of_calls_is_read_and_allowed(speaker):
    model = speaker("qwen3")
    template = ChatTemplate(model.tokenizer, {"default": "<TOOLCALL>"})
    text = f'<TOOLCALL>[{{"name": "weather", "arguments": {BERGEN}}}]</TOOLCALL>'
    plan = plan_reply(template, tools=STRICT)
    assert split(plan, "So:\n" + text) == ("", "So:", [("weather", BERGEN)])
    assert model.may_say(model.grammars.compile(plan.grammar()), text)


@settings(derandomize=True, deadline=None, max_examples=200, database=None)
@given(family=st.sampled_from(sorted(WRITTEN)), data=st.data())
def test_a_finished_calls_arguments_are_json_however_they_were_damaged(speaker, family, data):
    pieces = re.findall(r"<[^<>]+>|\[\w+\]|\w+|\W", WRITTEN[family])
    noise = st.sampled_from([*pieces, *"\\'\"\n\0\xa0(){}[],:=", "", "NaN", "\\u12"])
    for place, piece in data.draw(st.dictionaries(st.integers(4, len(pieces)), noise)).items():
        pieces[place : place + 1] = [piece]
    text = "".join(pieces[: data.draw(st.integers(4, 2 * len(pieces)))])
    for _, arguments in speaker(family, "none").split(text)[2]:
        json.loads(arguments, parse_constant=pytest.fail)


@settings(derandomize=True, deadline=None, max_examples=100, database=None)
@given(
    value=st.recursive(
        st.none() | st.floats(-1e30, 1e30) | st.text('a"\\,:}<é\n\x01😀', max_size=6),
        lambda inner: st.lists(inner) | st.dictionaries(st.text('a":', max_size=3), inner),
        max_leaves=8,
    ),
    indent=st.sampled_from([None, 1]),
    is_ascii=st.booleans(),
)
def test_valid_json_is_passed_on_unchanged(value, indent, is_ascii):
    text = json.dumps(value, indent=indent, ensure_ascii=is_ascii)
    assert repair(text, formats.JSON) == text
