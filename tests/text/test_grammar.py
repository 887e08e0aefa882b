import json
import threading
from typing import Literal

import pydantic
import pytest

from cpuinfer.errors import CpuinferError, RequestError
from cpuinfer.text import matcher
from cpuinfer.text.grammar import Grammars
from cpuinfer.text.reply import plan_text
from tests.support.masks import accepts, allowed_ids, random_answer


class Pet(pydantic.BaseModel, extra="forbid"):
    kind: Literal["cat", "dög"]
    name: str = pydantic.Field(max_length=6, description="What it answers to")


class Home(pydantic.BaseModel):
    rooms: int = pydantic.Field(ge=-3, le=120)
    pets: list[Pet] = pydantic.Field(min_length=1, max_length=3)
    rented: bool | None


def response_grammar(response_format):
    return plan_text(response_format).grammar()


def of_schema(schema, strict=False):
    described = {"name": "x", "schema": schema, "strict": strict}
    return response_grammar({"type": "json_schema", "json_schema": described})


def nested(depth, inner):
    for _ in range(depth):
        inner = {"type": "array", "items": inner, "minItems": 1}
    return inner


def chain(length):
    links = {f"d{i}": nested(1, {"$ref": f"#/links/d{i + 1}"}) for i in range(length)}
    return {"links": links | {f"d{length}": {"type": "null"}}, "$ref": "#/links/d0"}


@pytest.fixture(scope="module")
def small(pieces):
    grammars = Grammars(pieces, [pieces.eos_id])
    yield grammars
    grammars.close()


@pytest.mark.parametrize("kind", ["bytes", "pieces"])
def test_any_path_through_the_masks_fits_the_schema(kind, smol, grammars, pieces, small):
    tokenizer, compiler = (smol, grammars) if kind == "bytes" else (pieces, small)
    constraint = compiler.compile(of_schema(Home.model_json_schema()))
    answers = [random_answer(constraint, tokenizer, seed) for seed in range(10)]
    for ids in answers:
        assert all(tokenizer.token_bytes(t) and t not in tokenizer.special_ids for t in ids)
        assert json.loads(tokenizer.decode(ids)).keys() == Home.model_fields.keys()
        Home.model_validate_json(tokenizer.decode(ids), strict=True)
    assert len(set(map(tuple, answers))) == 10
    assert random_answer(constraint, tokenizer, 0) == answers[0]


@pytest.mark.parametrize(
    ("text", "fits"),
    [
        ('{"a": [1, "é"]}', True),
        ('{\n    "a":{}\n}', True),
        ("[1]", False),
        ('{"a": 1', False),
        ("{" + " " * 40 + "}", False),
        ("{\n" + " " * 40 + "}", False),
        ("{\n\n\n}", False),
        ("{}" + "\n" * 3, False),
    ],
)
def test_json_object_is_an_object_with_bounded_whitespace(pieces, small, text, fits):
    constraint = small.compile(response_grammar({"type": "json_object"}))
    assert accepts(constraint, pieces, text) == fits


def test_a_schema_cannot_lift_the_bound_on_whitespace(pieces, small):
    schema = {"type": "array", "x-guidance": {"whitespace_pattern": " +"}}
    assert not accepts(small.compile(of_schema(schema)), pieces, "[" + " " * 40 + "]")


@pytest.mark.parametrize(
    ("schema", "text", "fits"),
    [
        ({"properties": {"a": {}}}, '{"a":1,"b":2}', False),
        ({"properties": {"a": {}}, "additionalProperties": True}, '{"a":1,"b":2}', True),
        ({"properties": {"a": {}}, "required": ["b"]}, '{"b":2}', True),
        (
            {"allOf": [{"properties": {k: {}}, "required": [k]} for k in "ab"]},
            '{"a":1,"b":2}',
            True,
        ),
        ({"properties": {"format": {"const": {"format": "x"}}}}, '{"format":{"format":"x"}}', True),
        ({"type": "string", "format": "path"}, '"a"', True),
        ({"type": "string", "format": "date"}, '"a"', False),
        ({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, "-12", True),
    ],
)
def test_loose_schemas_are_narrowed_but_stay_satisfiable(pieces, small, schema, text, fits):
    assert accepts(small.compile(of_schema(schema)), pieces, text) == fits


def test_every_eos_id_ends_a_finished_text(pieces):
    grammars = Grammars(pieces, [2, 399])
    constraint = grammars.compile(of_schema({"const": 1})).fork()
    (token, *_) = allowed_ids(constraint)
    constraint.advance(int(token))
    assert allowed_ids(constraint).tolist() == [2, 399]
    grammars.close()


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        (7, "json_schema.schema"),
        ({"type": "colour"}, "Invalid type"),
        ({"$ref": "#/missing"}, "does not exist"),
        ({"$ref": "#"}, "no text satisfies"),
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "string", "pattern": "(?=a)"}, "look-around"),
        ({"type": "integer", "minimum": 3, "maximum": 2}, "Unsatisfiable"),
        ({"const": float("nan")}, "not JSON"),
        ({"const": "\ud800"}, "surrogate"),
        ({"properties": {str(i): {} for i in range(2001)}}, "2000 properties"),
        (nested(64, {}), "64 levels"),
        (chain(5000), "too many `\\$ref`s"),
    ],
)
def test_a_bad_schema_is_refused_in_one_line(small, schema, cause):
    with pytest.raises(RequestError, match=cause) as refusal:
        small.compile(of_schema(schema, strict=True))
    assert refusal.value.param == "response_format"
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize("schema", [nested(63, {}), chain(4990)], ids=["nested", "chained"])
def test_the_deepest_schemas_compile_without_overflowing_the_stack(pieces, small, schema):
    first = allowed_ids(small.compile(of_schema(schema)).fork())
    assert {pieces.token_bytes(token)[:1] for token in first} == {b"["}


def test_a_slow_mask_holds_up_neither_the_caller_nor_other_choices(small, monkeypatch):
    constraint = small.compile(of_schema({"type": "array"}))
    slow, other = constraint.fork(), constraint.fork()
    token = int(allowed_ids(slow)[0])
    entered, release, compute = threading.Event(), threading.Event(), matcher._mask

    def first_is_stuck(place):
        if not entered.is_set():
            entered.set()
            release.wait(30)
        return compute(place)

    monkeypatch.setattr(matcher, "_mask", first_is_stuck)
    slow.advance(token)
    entered.wait(30)
    other.advance(token)
    expected = allowed_ids(other).tolist()
    assert slow.allowed() is None
    midway = slow.fork()
    release.set()
    assert allowed_ids(slow).tolist() == allowed_ids(midway).tolist() == expected


def test_a_fork_goes_on_from_its_parents_place_and_leaves_it_there(pieces, small):
    parent = small.compile(of_schema({"type": "array"})).fork()
    parent.advance(pieces.encode("\n[")[-1])
    before = allowed_ids(parent).tolist()
    assert accepts(parent, pieces, "1]") and accepts(parent, pieces, "]")
    assert allowed_ids(parent).tolist() == before


def test_a_token_outside_the_mask_fails_that_fork_alone(pieces, small):
    constraint = small.compile(of_schema({"type": "array"}))
    broken = constraint.fork()
    broken.advance(pieces.encode("Hello")[1])
    with pytest.raises(CpuinferError, match="cannot go on"):
        allowed_ids(broken)
    assert accepts(constraint, pieces, "[]")
