"""What OpenAI's spec allows, and what other servers' clients send."""

import json
import re
from statistics import mean

import pytest

from tests.support.calling import CHAT, COMPLETIONS, HELLO, post, stream

BODIES = {COMPLETIONS: {"prompt": "Hi", "seed": 1}, CHAT: {"messages": HELLO, "seed": 1}}
SCHEMA = {"enum": ["yes", "no"]}
SWITCH = {"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"]}
FUNCTIONS = [{"name": "light", "parameters": SWITCH | {"additionalProperties": False}}]


def said(server, path, **fields):
    choices = post(server, path, **BODIES[path] | {"max_tokens": 30} | fields)["choices"]
    return [choice["message"]["content"] if path == CHAT else choice["text"] for choice in choices]


@pytest.mark.parametrize("path", BODIES)
@pytest.mark.parametrize(
    ("field", "value", "pattern"),
    [
        ("structured_outputs", {"regex": "[0-9]{3}"}, r"\d{3}"),
        ("structured_outputs", {"choice": ["ja", "nein"]}, "ja|nein"),
        ("guided_json", SCHEMA, '"(yes|no)"'),
        ("guided_json", json.dumps(SCHEMA), '"(yes|no)"'),
        ("guided_regex", "[0-9]{3}", r"\d{3}"),
        ("guided_choice", ["ja", "nein"], "ja|nein"),
        ("guided_grammar", 'start: "a" ("b" | "c")', "a[bc]"),
        ("grammar", 'root ::= "a" [bc]', "a[bc]"),
        ("json_schema", SCHEMA, '"(yes|no)"'),
        ("response_format", {"type": "json_object", "schema": SCHEMA}, '"(yes|no)"'),
    ],
)
def test_a_constraint_is_enforced_under_any_name(server, path, field, value, pattern):
    assert re.fullmatch(pattern, *said(server, path, **{field: value}))


@pytest.mark.parametrize("path", BODIES)
@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"repeat_penalty": 9, "repeat_last_n": -1}, {"repetition_penalty": 9}),
        (
            {"repeat_penalty": 9, "repeat_last_n": 64},
            {"repetition_penalty": 9, "repeat_last_n": 64},
        ),
        ({"n_predict": 3, "max_tokens": None}, {"max_tokens": 3}),
        ({"n_cmpl": 2}, {"n": 2}),
        ({"top_p": 0}, {"temperature": 0}),
    ],
)
def test_another_spelling_has_the_same_effect(server, path, theirs, ours):
    assert said(server, path, **theirs) == said(server, path, **ours) != said(server, path)


def test_fields_that_ask_for_nothing_change_nothing(server):
    idle = {"grammar": "", "stop": [""], "mirostat": 0, "typical_p": 1.0, "repeat_last_n": 64}
    idle |= {"best_of": 0, "store": False, "metadata": {"a": "b"}, "service_tier": "auto"}
    assert said(server, CHAT, **idle) == said(server, CHAT)


def test_max_tokens_may_be_nothing_or_the_rest_of_the_context(server):
    assert said(server, COMPLETIONS, max_tokens=0) == [""]
    stop = {"stop_token_ids": [*range(32, 127)], "min_tokens": 40}
    for path in BODIES:
        endless = said(server, path, max_tokens=-1, **stop)
        assert endless == said(server, path, max_tokens=30000, **stop)


def test_best_of_gives_the_likeliest_choices(server):
    body = BODIES[COMPLETIONS] | {"max_tokens": 5}
    every = post(server, COMPLETIONS, **body, n=20, logprobs=0)
    ranked = sorted(every["choices"], key=lambda c: -mean(c["logprobs"]["token_logprobs"]))
    best = post(server, COMPLETIONS, **body, n=2, best_of=20)
    assert best["choices"] == [ranked[i] | {"index": i, "logprobs": None} for i in (0, 1)]
    assert best["usage"] == every["usage"]


def test_the_older_functions_make_a_round_trip(server):
    body = BODIES[CHAT] | {"functions": FUNCTIONS, "function_call": {"name": "light"}}
    (choice,) = post(server, CHAT, **body)["choices"]
    call = choice["message"]["function_call"]
    assert (choice["finish_reason"], call["name"]) == ("function_call", "light")
    assert json.loads(call["arguments"]).keys() == {"on"}
    deltas = [chunk["choices"][0]["delta"] for chunk in stream(server, CHAT, **body)]
    assert (
        "".join(d["function_call"]["arguments"] for d in deltas if "function_call" in d)
        == call["arguments"]
    )

    messages = [*HELLO, choice["message"], {"role": "function", "name": "light", "content": "lit"}]
    ids = post(server, CHAT, messages=messages, max_tokens=1, return_token_ids=True)
    assert "lit" in post(server, "/detokenize", tokens=ids["prompt_token_ids"])["prompt"]
