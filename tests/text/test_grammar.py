import json
import random
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from typing import Literal

import pydantic
import pytest

from cpuinfer.errors import CpuinferError, RequestError
from cpuinfer.text.grammars import matcher
from cpuinfer.text.grammars.compiler import Grammars
from cpuinfer.text.output.plan import plan_text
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


# Its lexer needs new states for every token.
HUNGRY = {"type": "string", "pattern": "^[a-z]*[a-m][a-z]{9}$", "maxLength": 100000}


def masks_until_failure(choice, tokens, guesses=()):
    """How many masks a choice gets along `tokens`, while wrong guesses are tried at each."""
    for count, token in enumerate(tokens):
        try:
            allowed_ids(choice)
        except CpuinferError:
            return count
        for wrong in guesses:
            with suppress(CpuinferError):
                guess = choice.fork()
                guess.advance(wrong)
                allowed_ids(guess)
        choice.advance(token)
    return len(tokens)


def test_where_a_choice_fails_depends_on_its_own_tokens_alone(pieces):
    def letters(seed):
        text = "".join(random.Random(seed).choices("ahnt", k=400))
        return [pieces.encode_midway(letter)[0] for letter in '"' + text]

    with closing(Grammars(pieces, [pieces.eos_id], lexer_states=300)) as grammars:
        alone = masks_until_failure(grammars.compile(of_schema(HUNGRY)).fork(), letters(0))
        shared = grammars.compile(of_schema(HUNGRY))
        first, second = shared.fork(), shared.fork()
        masks_until_failure(first, letters(1))
        assert masks_until_failure(second, letters(0), letters(2)[1:3]) == alone
    assert 100 < alone < 400  # Its first lexer is used up after a few masks.


def test_compiling_is_given_up_when_the_client_leaves_or_the_server_stops(pieces, monkeypatch):
    entered, release, gone = threading.Event(), threading.Event(), threading.Event()
    monkeypatch.setattr(matcher, "_mask", lambda _: entered.set() or release.wait(30))
    grammars = Grammars(pieces, [pieces.eos_id])
    for leave in gone.set, grammars.close:
        with ThreadPoolExecutor(1) as caller:
            job = caller.submit(grammars.compile, of_schema({}), gone)
            assert entered.wait(30)
            leave()
            with pytest.raises(CpuinferError, match="given up"):
                job.result(30)
        entered.clear(), gone.clear()
    release.set()


def test_a_compiler_at_work_does_not_hold_up_the_exit():
    program = (
        "import threading; from cpuinfer.text.grammars.matcher import DaemonPool;"
        "DaemonPool(1).submit(threading.Event().wait)"
    )
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120)


@pytest.mark.parametrize(
    ("asked", "cause"),
    [
        ({"regex": "(a"}, "unclosed group"),
        ({"regex": "a" * 100_001}, "at most 100000"),
        ({"choice": []}, "at least 1"),
        ({"grammar": "hello"}, "neither Lark"),
        ({"grammar": "start: missing"}, "unknown name"),
        ({"grammar": 'a ::= "a"\n' * 501}, "500 rules"),
        ({"grammar": "start: %json " + json.dumps({"required": [""] * 2001})}, "2000 properties"),
        ({"json": "{"}, "JSON schema"),
        ({"json": {}, "regex": "a"}, "only one"),
        ({"json": {}, "whitespace_pattern": " "}, "whitespace_pattern"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_constraint_is_refused_in_one_line(small, asked, cause):
    with pytest.raises(RequestError, match=cause) as refusal:
        plan_text(None, asked).constraint(small, ())
    assert refusal.value.param == "structured_outputs"
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize(
    ("formats", "fits", "other"),
    [
        ((None, {"regex": r"^\d+$", "disable_fallback": False}), "12", "\u0661"),
        ((None, {"regex": ""}), "", "a"),
        ((None, {"choice": ["a", "ab", ""]}), "a", "b"),
        ((None, {"grammar": 'start: "a" start | "b"'}), "aab", "aa"),
        ((None, {"json": '{"type": "null"}'}), "null", "{}"),
        ((None, {"json_object": True}), "{}", "1"),
        (({"type": "json_schema", "json_schema": {"name": "x"}}, None), '{"a":1}', "a"),
        (({"type": "json_object", "schema": {"const": 1}}, None), "1", "{}"),
    ],
)
def test_each_way_of_asking_for_a_format_is_enforced(pieces, small, formats, fits, other):
    constraint = plan_text(*formats).constraint(small, ())
    assert accepts(constraint, pieces, fits) and not accepts(constraint, pieces, other)


def test_a_large_grammar_serves_fewer_choices(small):
    plan = plan_text(None, {"choice": [f"label {i}" for i in range(1000)]})
    assert plan.constraint(small, (), choices=128)
    with pytest.raises(RequestError, match="serves at most"):
        plan.constraint(small, (), choices=2048)
