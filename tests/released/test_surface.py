"""What is public, as `surface.json` lists it. It may grow, but never shrink."""

import inspect
import json
from pathlib import Path

import pytest

import cpuinfer
from cpuinfer import LLM, SamplingParams
from cpuinfer.cb_check.main import make_parser as cb_check_parser
from cpuinfer.cli.main import make_parser
from cpuinfer.config import EngineConfig
from tests.support.serving import serving

RELEASED = json.loads(Path(__file__).with_name("surface.json").read_text())


def test_the_names_are_exported():
    assert set(RELEASED["names"]) <= set(cpuinfer.__all__)
    assert all(getattr(cpuinfer, name).__name__ == name for name in RELEASED["names"])


@pytest.mark.parametrize(("name", "released"), RELEASED["methods"].items())
def test_a_method_takes_its_arguments_in_their_places(name, released):
    signature = inspect.signature(getattr(LLM, name))
    positional, keywords = (
        {word: word for word in released[k]} for k in ("positional", "keywords")
    )
    bound = signature.bind("self", *positional, **keywords)
    assert bound.arguments == {"self": "self", **positional, **keywords}
    signature.bind("self", *released["required"])


def test_sampling_params_keep_their_fields_and_defaults():
    released = RELEASED["sampling_params"]
    for params in (SamplingParams(), SamplingParams(**released)):
        held = {name: getattr(params, name) for name in released}
        assert json.loads(json.dumps(held, default=dict)) == released


def test_every_setting_takes_its_spellings():
    for name, values in RELEASED["settings"].items():
        for value in values:
            EngineConfig(**{name: value})
    for name in ("model", "dtype", "kv_cache_dtype"):  # The defaults that decide bits.
        assert getattr(EngineConfig(), name) == RELEASED["settings"][name][0]


def test_results_keep_their_attributes(tiny_model):
    with LLM(tiny_model, quiet=True) as llm:
        (request,) = llm.generate("a", SamplingParams(max_tokens=1, logprobs=0))
        (score,) = llm.score("a", "b")
        assert (llm.fingerprint[:3], llm.max_model_len) == ("fp_", 2048)
    (logprob,) = request.outputs[0].logprobs[0].values()
    results = {type(each).__name__: each for each in (request, request.outputs[0], logprob, score)}
    for kind, names in RELEASED["results"].items():
        assert [name for name in names if not hasattr(results[kind], name)] == []


@pytest.mark.parametrize(("command", "flags"), RELEASED["flags"].items(), ids=RELEASED["flags"])
def test_a_command_takes_its_flags(command, flags):
    parser = cb_check_parser() if command == "cb_check" else make_parser(command)
    parser.allow_abbrev = False
    assert [flag for flag in flags if parser.parse_known_args(flag.split())[1]] == []


def test_the_routes_take_their_fields(tiny_model):
    with serving(tiny_model) as server:
        spec = server.http.get("/openapi.json").json()
    for route, fields in RELEASED["routes"].items():
        method, path = route.split()
        operation = spec["paths"][path][method]
        if fields:
            reference = operation["requestBody"]["content"]["application/json"]["schema"]["$ref"]
            body = spec["components"]["schemas"][reference.rpartition("/")[2]]
            assert set(fields) <= body["properties"].keys(), route
