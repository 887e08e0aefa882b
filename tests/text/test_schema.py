"""Schemas as pydantic, zod and agents write them."""

from typing import Literal

import pydantic
import pytest

from cpuinfer.errors import RequestError

STRING = {"type": "string"}


def of(annotation):
    return pydantic.TypeAdapter(annotation).json_schema()


def properties(count, prefix="p"):
    return {"properties": {f"{prefix}{i}": {} for i in range(count)}}


@pytest.fixture
def model(speaker):
    return speaker("mistral")


def tools(*schemas, strict=False):
    functions = (
        {"name": f"f{i}", "parameters": s, "strict": strict} for i, s in enumerate(schemas)
    )
    return {"tools": [{"function": each} for each in functions], "tool_choice": "required"}


def allows(model, parameters, arguments, strict=False):
    call = f'[TOOL_CALLS][{{"name": "f0", "arguments": {arguments}}}]'
    return model.may_say(model.constraint(**tools(parameters, strict=strict)), call)


@pytest.mark.parametrize(
    ("schema", "fits", "other"),
    [
        ({"type": "object", "properties": {}}, '{"a": 1}', "1"),
        (
            {"type": "object", "propertyNames": STRING, "additionalProperties": STRING},
            '{"a": ""}',
            '{"a": 1}',
        ),
        (of(dict[Literal["a", "b"], int]), '{"b": 1}', '{"c": 1}'),
        ({"type": "object", "propertyNames": {"pattern": "^x"}}, '{"xy": 1}', '{"y": 1}'),
        ({"type": "array", "items": None, "maxItems": None, "uniqueItems": False}, "[1, 1]", "1"),
        ({"type": "string", "enum": None, "format": None, "required": True}, '"a"', "null"),
        ({"const": None, "default": None, "description": None}, "null", "1"),
    ],
)
@pytest.mark.parametrize("strict", [False, True])
def test_what_can_be_enforced_is(model, schema, fits, other, strict):
    parameters = {"type": "object", "properties": {"k": schema}}
    assert allows(model, parameters, f'{{"k": {fits}}}', strict)
    assert not allows(model, parameters, f'{{"k": {other}}}', strict)


@pytest.mark.parametrize(
    ("keyword", "schema", "fits"),
    [
        ("uniqueItems", of(set[int]), "[1, 2]"),
        ("propertyNames", {"type": "object", "propertyNames": {"maxLength": 3}}, '{"a": 1}'),
        ("pattern", STRING | {"pattern": r"^(?!\.)\w+$"}, '"a"'),
        ("patternProperties", {"type": "object", "patternProperties": {"a": {}, "b": {}}}, "{}"),
        ("oneOf", {"oneOf": [STRING, STRING | {"maxLength": 1}]}, '"ab"'),
        ("not", STRING | {"not": {"const": ""}}, '"a"'),
        (r"\$ref", STRING | {"$ref": "other.json"}, '"a"'),
    ],
)
def test_the_rest_is_an_error_only_under_strict_which_names_tool_and_keyword(
    model, keyword, schema, fits
):
    parameters = {"type": "object", "properties": {"k": schema}}
    assert allows(model, parameters, f'{{"k": {fits}}}')
    assert not allows(model, parameters, '{"k": true}')
    with pytest.raises(RequestError, match=f"The tool `f1` .*{keyword}") as refusal:
        model.constraint(**tools(properties(1), parameters, strict=True))
    assert refusal.value.param == "tools"


FAMILIES = ["qwen3", "qwen3_5", "gemma4", "lfm2"]  # One for each way of writing arguments.
LETTER = {"enum": ["a", "b"]}


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    ("keyword", "schema"),
    [
        ("not", STRING | {"not": {"const": ""}}),
        ("not", LETTER | {"not": {"const": "a"}}),
        ("not", {"type": "array", "items": {"type": "boolean", "not": {"const": True}}}),
        ("if", LETTER | {"if": {"const": "a"}, "then": False}),
        ("oneOf", {"oneOf": [LETTER, {"const": "a"}]}),
        ("uniqueItems", of(set[str])),
        ("minProperties", {"type": "object", "minProperties": 2}),
    ],
)
def test_a_strict_tool_is_refused_alike_in_every_format(speaker, family, keyword, schema):
    with pytest.raises(RequestError, match=f"The tool `f0` cannot be enforced: .*{keyword}"):
        speaker(family).constraint(**tools({"properties": {"k": schema}}, strict=True))


@pytest.mark.parametrize(
    ("keyword", "schema"),
    [
        ("minLength", {"enum": ["a", "bb"], "minLength": 2}),
        ("allOf", STRING | {"maxLength": 3, "allOf": [{"const": "a"}]}),
        ("anyOf", {"type": "integer", "anyOf": [{"const": "a"}, {"const": 1}]}),
    ],
)
def test_what_only_json_can_enforce_is_refused_between_tags(speaker, keyword, schema):
    asked = tools({"properties": {"k": schema}}, strict=True)
    assert speaker("qwen3").constraint(**asked)
    with pytest.raises(RequestError, match=keyword):
        speaker("qwen3_5").constraint(**asked)


def test_a_strict_tool_cannot_drop_a_property_that_is_required_and_forbidden(speaker):
    schema = {"type": "object", "required": ["a"], "additionalProperties": False}
    with pytest.raises(RequestError, match="required"):
        speaker("gemma4").constraint(**tools({"properties": {"k": schema}}, strict=True))


@pytest.mark.parametrize("family", FAMILIES)
def test_strict_tools_as_sdks_write_them_are_served_in_every_format(speaker, family):
    class Cat(pydantic.BaseModel):
        kind: Literal["cat"]

    class Dog(pydantic.BaseModel):
        kind: Literal["dog"]

    class Home(pydantic.BaseModel):
        pet: Cat | Dog = pydantic.Field(discriminator="kind")
        name: str | None = pydantic.Field(max_length=9)

    nullable = {"a": {"type": ["string", "null"], "maxLength": 5}}
    nullable["b"] = {"type": ["array", "null"], "items": STRING}
    assert speaker(family).constraint(**tools(of(Home), {"properties": nullable}, strict=True))


@pytest.mark.parametrize(
    ("parameters", "is_closed"),
    [
        (None, True),
        ({}, True),
        ({"type": "object", "properties": {}, "required": None}, True),
        ({"type": "object", "properties": {}, "additionalProperties": True}, False),
        ({"type": "object"}, False),
    ],
)
def test_only_a_tool_without_parameters_is_closed(model, parameters, is_closed):
    assert allows(model, parameters, "{}")
    assert allows(model, parameters, '{"a": 1}') != is_closed


@pytest.mark.parametrize(
    ("schemas", "cause"),
    [
        ([{"required": list(map(str, range(99_000)))}], "2000 properties"),
        ([properties(1500)] * 3, "many properties"),
        ([properties(1000) | {"anyOf": [{}] * 9}], "many properties"),
        ([{"enum": [{}] * 30_000}] * 4, "100000 values"),
        ([{"pattern": str(i)} for i in range(257)], "256 patterns"),
        ([{"patternProperties": {str(i): {} for i in range(30)}}], "256 patterns"),
        ([{"pattern": "a" * 20_001}], "20000 characters"),
        ([{"const": "a" * 2**20}], "1000000 characters"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_requests_schemas_are_limited_together(model, schemas, cause):
    with pytest.raises(RequestError, match=cause):
        model.constraint(**tools(*schemas))


def test_an_unknown_format_behind_a_reference_is_any_string(speaker):
    schema = {
        "properties": {"k": {"$ref": "#/components/schemas/Secret"}},
        "components": {"schemas": {"Secret": {"type": "string", "format": "password"}}},
    }
    assert speaker("qwen3_5").constraint(**tools(schema))
