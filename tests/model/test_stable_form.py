"""A model's fingerprint outlives every change to the classes that describe it."""

import hashlib
import json
from dataclasses import dataclass, replace
from pathlib import Path

import pytest

from cpuinfer.checkpoint.description import describe
from cpuinfer.checkpoint.fields import Fields
from cpuinfer.model.blocks import attention
from cpuinfer.model.blocks.mlp import Mlp
from cpuinfer.model.spec import ModelSpec
from cpuinfer.model.stable_form import stable_form
from tests.checkpoint.cases import CASES

# A new case adds its line. A released line never changes.
FORMS = json.loads(Path(__file__).with_name("stable_forms.json").read_text())
ATTENTION = attention.Attention(2, 1, 16, scale=0.25, rope=None)
UNEVEN = ModelSpec(9, 8, ((ATTENTION, Mlp(4)), (replace(ATTENTION, heads=4), Mlp(4))), 1e-5)


@pytest.mark.parametrize("name", CASES)
def test_each_case_keeps_its_form(name):
    spec = describe(Fields(CASES[name].config, ""), CASES[name].max_model_len).blueprint.spec
    text = json.dumps(stable_form(spec), sort_keys=True)
    assert hashlib.sha256(text.encode()).hexdigest()[:16] == FORMS.get(name)


def test_a_new_field_enters_the_form_only_where_it_is_set():
    @dataclass(frozen=True)
    class Attention(attention.Attention):
        novelty: int = 0

    def form(**fields):
        first = (Attention(**vars(ATTENTION), **fields), Mlp(4))
        return stable_form(replace(UNEVEN, layers=(first, UNEVEN.layers[1])))

    assert stable_form(UNEVEN) == form() != form(novelty=1)


def test_layers_that_differ_in_their_heads_are_told_apart():
    assert stable_form(UNEVEN) != stable_form(replace(UNEVEN, layers=UNEVEN.layers[:1] * 2))
