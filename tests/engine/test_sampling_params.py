import math
from dataclasses import replace

import numpy as np
import pytest

from cpuinfer.errors import RequestError
from cpuinfer.sampling_params import SamplingParams

WRONG = {
    "n": [0, 1.0, True, None],
    "temperature": [-0.1, math.nan, math.inf, 10**400, "1", True],
    "top_p": [0, 1.01],
    "top_k": [-2, 1.5],
    "min_p": [-0.1, 1.1],
    "seed": [2**63, -(2**63) - 1, "1"],
    "presence_penalty": [2.1],
    "frequency_penalty": [-2.1],
    "repetition_penalty": [0, math.inf],
    "logit_bias": [[1], {"a": 1}, {"²": 1}, {-1: 1}, {1: math.nan}, {1: "2"}],
    "max_tokens": [-1, 1.5],
    "min_tokens": [-1, 17],
    "ignore_eos": ["false", 1],
    "stop": ["", [""], [1], 5, b"a", "\ud800"],
    "stop_token_ids": [5, "5", [-1], [1.0]],
    "include_stop_str_in_output": ["no"],
    "logprobs": [-1, 21, True],
    "prompt_logprobs": [21],
}


@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_value_is_refused_in_one_line_that_names_its_field(name):
    for value in WRONG[name]:
        with pytest.raises(RequestError, match=f"^{name} must be") as refusal:
            SamplingParams(**{name: value})
        assert refusal.value.param == name
        assert b"\n" not in str(refusal.value).encode()


@pytest.mark.parametrize(
    ("name", "given", "kept"),
    [
        ("stop", "end", ("end",)),
        ("stop", ["a", "b"], ("a", "b")),
        ("stop", None, ()),
        ("seed", -1, None),
        ("seed", 0, 0),
        ("seed", np.int64(-5), -5),
        ("top_k", -1, 0),
        ("top_k", 10**30, 2**31 - 1),
        ("temperature", 0, 0.0),
        ("temperature", 1e-320, 1e-320),
        ("logit_bias", {"3": 500, 4: -math.inf}, {3: 100.0, 4: -100.0}),
        ("stop_token_ids", [2, 1], (2, 1)),
        ("max_tokens", None, None),
    ],
)
def test_values_are_normalised_once_and_for_all(name, given, kept):
    params = SamplingParams(**{name: given})
    assert getattr(params, name) == kept and type(getattr(params, name)) is type(kept)
    assert replace(params) == params
