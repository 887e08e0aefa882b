"""Every format's parser and grammar, on what its family writes."""

import datetime
import json
import re
import uuid
from typing import Literal

import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cpuinfer.engine.request import EngineRequest
from cpuinfer.errors import RequestError
from cpuinfer.sampling_params import SamplingParams
from tests.support.masks import random_answer
from tests.support.output_formats import ARGUMENTS, THINKING, TOOLS, WRITTEN, calls_of

STRICT = [tool | {"function": tool["function"] | {"strict": True}} for tool in TOOLS]
NOT_JSON = ["qwen3_5", "glm", "gemma4", "lfm2"]


def tool(parameters, **more):
    return [{"type": "function", "function": {"name": "f", "parameters": parameters, **more}}]


def after_reasoning(family, text):
    opening, closing, _ = THINKING.get(family, ("", "", ""))
    return f"{opening}Hm.{closing}{text}" if closing else text


def loaded(calls):
    return [(name, json.loads(arguments)) for name, arguments in calls]


@pytest.mark.parametrize("family", WRITTEN)
def test_calls_are_read_with_the_types_of_their_schema(speaker, family):
    _, content, calls = speaker(family).split(after_reasoning(family, WRITTEN[family]))
    assert (content, loaded(calls)) == ("", calls_of(family))


@pytest.mark.parametrize("family", WRITTEN)
@pytest.mark.parametrize(
    "options",
    [{"tool_choice": "required"}, {"response_format": {"type": "json_object"}}, {"tools": STRICT}],
    ids=["required", "or json", "strict"],
)
def test_the_grammar_allows_what_the_model_writes_and_holds_it_to_the_schema(
    speaker, family, options
):
    model, text = speaker(family), after_reasoning(family, WRITTEN[family])
    constraint = model.constraint(**options)
    assert model.may_say(constraint, text)
    is_an_answer = family == "llama3" and "response_format" in options
    assert model.may_say(constraint, text.replace("3", "3.5", 1)) == is_an_answer
    assert model.may_say(constraint, text.replace("city", "town")) == is_an_answer


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("granite", '<|tool_call|>[{"arguments": {"city": "A"}, "name": "weather"}]'),
        ("granite", '<tool_call>[\n {\n  "name": "weather",\n  "arguments": {"city": "A"}\n }\n]'),
        ("qwen3", '<tool_call>{"name":"weather","parameters":{"city":"A"}}</tool_call>'),
        (
            "llama3",
            '<|python_tag|>{"type": "function", "name": "weather", "parameters": {"city": "A"}}',
        ),
        (
            "glm",
            "</think>\n<tool_call>weather\n<arg_key>city</arg_key>\n<arg_value>A</arg_value>\n</tool_call>",
        ),
        ("lfm2", '<|tool_call_start|>[weather(city="A")]<|tool_call_end|>'),
        (
            "gpt_oss",
            '<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{"city":"A"}',
        ),
        ("gpt_oss", '<|channel|>analysis to=functions.weather<|message|>{"city":"A"}'),
    ],
)
def test_parser_and_grammar_agree_on_other_spellings(speaker, family, text):
    model = speaker(family)
    assert loaded(model.split(text)[2]) == [("weather", {"city": "A"})]
    assert model.may_say(model.constraint(tool_choice="required"), text)
    assert model.may_say(model.constraint(tools=STRICT), text)


@pytest.mark.parametrize("family", WRITTEN)
def test_beside_strict_tools_text_is_free(speaker, family):
    model, header = speaker(family), THINKING.get(family, [""])[-1]
    constraint = model.constraint(tools=STRICT)
    for content in "It is <b>warm</b>, é.", '{"name": "Ada"}':
        text = after_reasoning(family, header + content)
        assert model.may_say(constraint, text)
        assert model.split(text, tools=STRICT)[1:] == (content, [])
    assert model.constraint() is None


@pytest.mark.parametrize("family", WRITTEN)
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_the_most_tools_fit_one_grammar(speaker, family, choice):
    others = [
        {"function": {"name": f"weather_{i}", "parameters": {"properties": {f"p{i}": {}}}}}
        for i in range(510)
    ]
    constraint = speaker(family).constraint(tools=STRICT + others, tool_choice=choice)
    assert speaker(family).may_say(constraint, after_reasoning(family, WRITTEN[family]))


def test_a_loose_tool_beside_a_strict_one_stays_loose(speaker):
    model = speaker("qwen3")
    constraint = model.constraint(tools=[TOOLS[0], STRICT[1]])
    call = 'Well.\n<tool_call>\n{"name": "NAME", "arguments": {"town": 1}}\n</tool_call>'
    assert model.may_say(constraint, call.replace("NAME", "weather"))
    assert not model.may_say(constraint, call.replace("NAME", "now"))


def test_a_bare_strict_call_may_follow_blank_lines(speaker):
    model = speaker("llama3")
    assert model.may_say(model.constraint(tools=STRICT), "\n\n" + WRITTEN["llama3"])


def test_an_answer_in_json_may_begin_like_a_bare_call(speaker):
    model, text = speaker("llama3"), '{"name": "Ada <|python_tag", "age": 36}'
    options = {"response_format": {"type": "json_object"}}
    assert model.may_say(model.constraint(**options), text)
    assert model.split(text, **options) == ("", text, [])


class Leg(pydantic.BaseModel, extra="forbid"):
    mode: Literal["bus", "o'er", 7, None]
    hours: list[pydantic.conint(ge=1, le=9)] = pydantic.Field(min_length=1, max_length=2)


class Trip(pydantic.BaseModel, extra="forbid"):
    code: str = pydantic.Field(pattern=r"^[A-C]\d{2}$")
    note: pydantic.constr(max_length=3) | None = None
    day: datetime.date
    key: uuid.UUID | None = None
    paid: bool = False
    legs: list[Leg] = pydantic.Field([], max_length=2)
    first: Leg | None = None


@pytest.mark.parametrize("family", [*NOT_JSON, "gpt_oss", "deepseek_v31", "deepseek_r1"])
def test_any_path_through_the_grammar_is_a_call_that_fits_the_schema(speaker, family):
    model = speaker(family, "none")
    options = {"tools": tool(Trip.model_json_schema(), strict=True), "tool_choice": "required"}
    constraint, names = model.constraint(parallel_tool_calls=False, **options), set()
    for seed in range(8):
        text = model.tokenizer.decode(random_answer(constraint, model.tokenizer, seed))
        _, content, ((name, arguments),) = model.split(text, **options)
        assert (content, name) == ("", "f")
        names |= Trip.model_validate_json(arguments, strict=True).model_fields_set
    assert len(names) > 4


@pytest.mark.parametrize("family", NOT_JSON)
def test_what_a_format_cannot_enforce_is_an_error_only_under_strict(speaker, family):
    schema = {"properties": {"a": {}}, "dependentRequired": {"a": ["b"]}}
    assert speaker(family).constraint(tools=tool(schema), tool_choice="required")
    with pytest.raises(RequestError, match=r"tool `f`.*dependentRequired"):
        speaker(family).constraint(tools=tool(schema, strict=True))


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "007", "007"),
        ({"type": "string"}, "null", "null"),
        ({"type": "string"}, "  a\n\n", "  a\n\n"),
        ({"type": "string"}, "", ""),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "nullify", "nullify"),
        ({"type": ["string", "integer"]}, "12", 12),
        ({"type": ["string", "integer"]}, "true", "true"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"type": "number"}, " 1e3 ", 1000),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "integer"}, "many", "many"),
        ({"type": "array"}, "['a', None]", ["a", None]),
        ({"type": "array"}, '["\n</parameter>"]'.replace("\n", "\\n"), ["\n</parameter>"]),
        ({}, '{"a": 1}', {"a": 1}),
        ({}, "a b", "a b"),
    ],
)
def test_bare_text_takes_its_type_from_the_schema(speaker, schema, text, value):
    call = f"<tool_call><function=f><parameter=k>\n{text}\n</parameter></function></tool_call>"
    _, _, calls = speaker("qwen3_5", "none").split(call, tools=tool({"properties": {"k": schema}}))
    assert loaded(calls) == [("f", {"k": value})]


def test_python_literals_become_json(speaker):
    source = (
        r"""a='it\'s\n\u00e9\x41\d', b=(1, -2e3,), c={'k': None, "j": [False]}, d="\ud83d\ude00" """
    )
    _, _, calls = speaker("lfm2").split(f"<|tool_call_start|>[weather({source})]<|tool_call_end|>")
    expected = {"a": "it's\néA\\d", "b": [1, -2000], "c": {"k": None, "j": [False]}, "d": "😀"}
    assert loaded(calls) == [("weather", expected)]


@pytest.mark.parametrize("family", WRITTEN)
def test_a_call_that_is_cut_short_has_streamed_the_start_of_its_arguments(speaker, family):
    model, text = speaker(family), after_reasoning(family, WRITTEN[family])
    whole = json.dumps(ARGUMENTS, ensure_ascii=False)
    parser = model.plan().parser(EngineRequest(model.prompt, SamplingParams(), 0), 0)
    assert parser.feed(text[: text.index("sø")])[-1].text == '{"city": "Trom'
    for end in range(text.index("sø"), text.index("9008"), 7):
        _, content, ((_, arguments),) = model.split(text[:end], cut=True)
        assert content == ""
        with pytest.raises(json.JSONDecodeError):
            json.loads(arguments)
        assert whole.startswith(arguments.rpartition(":")[0])


@settings(derandomize=True, deadline=None, max_examples=250, database=None)
@given(family=st.sampled_from(sorted(WRITTEN)), cut=st.booleans(), data=st.data())
def test_any_damaged_answer_parses_alike_however_it_is_cut(speaker, family, cut, data):
    pieces = re.findall(r"<[^<>]+>|\[\w+\]|\w+|\W", after_reasoning(family, WRITTEN[family]))
    places = st.integers(0, len(pieces) - 1)
    for place, other in data.draw(st.lists(st.tuples(places, places), max_size=4)):
        pieces[place] = pieces[other] if other % 3 else ""
    _, _, calls = speaker(family).split("".join(pieces[: data.draw(places) + 20]), cut=cut)
    assert {name for name, _ in calls} <= {"weather", "now"}


def test_allowed_tools_narrows_the_calls(speaker):
    def choice(mode):
        tools = [{"type": "function", "function": {"name": "now"}}]
        return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}}

    model = speaker("qwen3")
    weather, now = WRITTEN["qwen3"].split("\n<tool_call>")
    assert model.split(f"{weather}<tool_call>{now}", tool_choice=choice("auto"))[1:] == (
        weather,
        [("now", "{}")],
    )
    constraint = model.constraint(tool_choice=choice("required"))
    assert model.may_say(constraint, f"<tool_call>{now}")
    assert not model.may_say(constraint, weather) and not model.may_say(constraint, "No.")


def test_call_ids_follow_the_seed_whether_it_was_drawn_or_given(speaker):
    def call_id(seed, given, choice=0):
        request = EngineRequest((1, 2), SamplingParams(seed=given), seed)
        return speaker("qwen3").plan().parser(request, choice).feed(WRITTEN["qwen3"])[0].id

    assert call_id(5, None) == call_id(5, 5)
    assert len({call_id(5, None), call_id(6, None), call_id(5, None, 1)}) == 3
