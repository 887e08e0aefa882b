import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cpuinfer.engine.request import EngineRequest
from cpuinfer.errors import RequestError
from cpuinfer.sampling_params import SamplingParams
from cpuinfer.text.chat.template import ChatTemplate
from cpuinfer.text.grammars.compiler import Grammars
from cpuinfer.text.output.events import Call, Text
from cpuinfer.text.output.plan import plan_reply
from tests.support.masks import accepts, parse, random_answer

# What gives each family's template away.
SOURCES = {
    "hermes": "<tool_call>",
    "llama": "<|start_header_id|>ipython",
    "mistral": "[TOOL_CALLS]",
    "mistral args": "[TOOL_CALLS] [ARGS]",
    "granite": "<|start_of_role|> <|tool_call|>",
    "unknown": "{{ tools }}{{ messages }}",
}
WEATHER = {
    "properties": {"city": {"$ref": "#/$defs/city"}},
    "required": ["city"],
    "$defs": {"city": {"enum": ["Oslo", 'a"}</tool_call>']}},
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": WEATHER}},
    {"type": "function", "function": {"name": "now"}},
]
OSLO = ("weather", '{"city": "Oslo"}')
CALL = '{"name": "weather", "arguments": {"city": "Oslo"}}'
NOW = '{"name": "now", "arguments": {}}'
BOTH = [OSLO, ("now", "{}")]
REQUEST = EngineRequest((1, 2), SamplingParams(), 0)


@pytest.fixture(scope="module")
def plan(pieces):
    def make(family, **options):
        template = ChatTemplate(pieces, {"default": SOURCES[family]})
        return plan_reply(template, **{"tools": TOOLS, **options})

    return make


@pytest.fixture(scope="module")
def compiler(pieces):
    grammars = Grammars(pieces, [pieces.eos_id])
    yield grammars
    grammars.close()


@pytest.mark.parametrize(
    ("family", "text", "content", "calls"),
    [
        (
            "hermes",
            f"<tool_call>\n{CALL}\n</tool_call>\n<tool_call>{NOW}</tool_call>\n",
            None,
            BOTH,
        ),
        ("hermes", f"Let me see.\n<tool_call>\n{CALL}", "Let me see.", [OSLO]),
        ("hermes", f"<tool_call>{CALL}</tool_call>\nDone now.", "Done now.", [OSLO]),
        ("hermes", '<tool_call>{"arguments": {"city": "Oslo"}, "name": "weather"}', None, [OSLO]),
        ("hermes", '<tool_call>{"name": "now"}</tool_call>', None, [("now", "{}")]),
        ("hermes", '<tool_call>{"name": "now", "arguments": "{}"}', None, [("now", "{}")]),
        ("hermes", f"<tool_call>{CALL[:-1]}\n</tool_call><tool_call>{NOW}", None, BOTH),
        ("hermes", f"<tool_call>{CALL[:-5]}", None, [("weather", '{"city": "Os"}')]),
        ("llama", CALL.replace("arguments", "parameters"), None, [OSLO]),
        ("llama", f'<|python_tag|>{{"type": "function", {CALL[1:]}; {NOW}', None, BOTH),
        ("mistral", f'[TOOL_CALLS] [{CALL[:-1]}, "id": "abcdefghi"}}, {NOW}]', None, BOTH),
        ("mistral", "Well [TOOL_CALLS] no", "Well  no", []),
        ("mistral args", '[TOOL_CALLS]weather[ARGS]{"city": "Oslo"}[TOOL_CALLS]now{}', None, BOTH),
        ("mistral args", "Hm[TOOL_CALLS]now[CALL_ID]abc123456[ARGS]{}", "Hm", [("now", "{}")]),
        ("granite", f"<tool_call>[{CALL}]", None, [OSLO]),
        ("granite", f"<|tool_call|>[{CALL}, {NOW}]", None, BOTH),
    ],
)
def test_auto_finds_each_familys_calls(plan, family, text, content, calls):
    assert parse(plan(family), text) == (content, calls)


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("hermes", " a < b, <tool_ca \n"),
        ("hermes", "Use <tool_call> tags </tool_call>"),
        ("hermes", '<tool_call>{"name": "rm", "arguments": {}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "wea'),
        ("hermes", CALL),
        ("llama", '{"name": "Ada", "age": 36}'),
        ("llama", f"For example {CALL}"),
        ("unknown", f"<tool_call>{CALL}</tool_call>"),
    ],
)
def test_what_is_no_call_is_content_unchanged(plan, family, text):
    assert parse(plan(family), text) == (text, [])


def test_content_and_arguments_stream_as_they_come(plan):
    parser = plan("hermes").parser(REQUEST, 0)
    assert parser.feed("Hi <tool") == [Text("Hi")]
    assert parser.finish_reason("stop") == "stop"
    (first,) = parser.feed('_call>{"name": "weather", "arguments": {"ci')
    assert (first.index, first.name, first.text) == (0, "weather", '{"ci')
    assert parser.feed('ty": 1}}') == [Call(0, 'ty": 1}')]
    assert [parser.finish_reason(r) for r in ("stop", "length")] == ["tool_calls", "length"]


@settings(derandomize=True, deadline=None, max_examples=300, database=None)
@given(
    family=st.sampled_from(sorted(SOURCES)),
    parallel=st.booleans(),
    parts=st.lists(
        st.sampled_from(
            [
                *("<tool_call>", "</tool_call>", "[TOOL_CALLS]", "<|python_tag|>", "[ARGS]"),
                *(CALL, NOW[:-2], NOW[:15], "now", '"name":', '"\\ud800"', *'{}[]",;\\ <a'),
            ]
        ),
        max_size=14,
    ),
)
def test_any_text_parses_alike_however_it_is_cut(plan, family, parallel, parts):
    _, calls = parse(plan(family, parallel_tool_calls=parallel), "".join(parts))
    assert {name for name, _ in calls} <= {"weather", "now"}
    assert parallel or len(calls) <= 1


@pytest.mark.parametrize("family", SOURCES)
@pytest.mark.parametrize("mode", ["required", "single", "named"])
def test_any_path_through_a_forced_grammar_parses_to_valid_calls(
    plan, pieces, compiler, family, mode
):
    choice = (
        {"type": "function", "function": {"name": "weather"}} if mode == "named" else "required"
    )
    forced = plan(family, tool_choice=choice, parallel_tool_calls=mode != "single")
    constraint = compiler.compile(forced.grammar())
    valid = [("weather", {"city": city}) for city in WEATHER["$defs"]["city"]["enum"]]
    valid += [] if mode == "named" else [("now", {})]
    counts = set()
    for seed in range(8):
        ids = random_answer(constraint, pieces, seed)
        assert pieces.special_ids.intersection(ids) <= forced.markers
        content, calls = parse(forced, pieces.decode(ids))
        assert content is None
        assert all((name, json.loads(arguments)) in valid for name, arguments in calls)
        counts.add(len(calls))
    assert min(counts) >= 1
    assert (max(counts) > 1) == (mode == "required" and family != "llama")


def test_auto_with_a_response_format_allows_an_answer_or_a_call(plan, pieces, compiler):
    constraint = compiler.compile(plan("hermes", response_format={"type": "json_object"}).grammar())
    assert accepts(constraint, pieces, '{"a": 1}')
    assert accepts(constraint, pieces, f"<tool_call>\n{CALL}\n</tool_call>")
    assert not accepts(constraint, pieces, "Hello")


@pytest.mark.parametrize("options", [{"tool_choice": "none"}, {"tools": []}])
def test_without_tools_in_play_calls_are_text(plan, options):
    text = f"<tool_call>{CALL}</tool_call>"
    assert parse(plan("hermes", **options), text) == (text, [])


@pytest.mark.parametrize(
    ("options", "param"),
    [
        ({"tools": [], "tool_choice": "required"}, "tool_choice"),
        ({"tool_choice": {"type": "function", "function": {"name": "rm"}}}, "tool_choice"),
        ({"tool_choice": "any"}, "tool_choice"),
        ({"tools": TOOLS * 2}, "tools"),
        ({"tools": [{"type": "web_search"}]}, "tools"),
        ({"tools": [{"function": {"name": 'a" | "b'}}]}, "tools"),
        ({"tools": [{"function": {"name": "a", "parameters": {"type": "array"}}}]}, "tools"),
        ({"response_format": {"type": "xml"}}, "response_format"),
    ],
)
def test_bad_options_are_refused_by_name(plan, options, param):
    with pytest.raises(RequestError) as refusal:
        plan("hermes", **options)
    assert refusal.value.param == param
