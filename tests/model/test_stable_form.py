"""A model's fingerprint outlives every change to the classes that describe it."""

import hashlib
import json
from dataclasses import field, fields, is_dataclass, make_dataclass, replace
from pathlib import Path

import pytest

from cpuinfer.checkpoint.config.checkpoint_config import parse_config
from cpuinfer.checkpoint.config.fields import ConfigFields
from cpuinfer.loading.stable_form import TAGS, default_of, numbered_fields, stable_form
from cpuinfer.model.blocks.attention import Attention
from cpuinfer.model.blocks.draft import JoinState, TargetKVAttention
from cpuinfer.model.spec import Block, Rope
from tests.checkpoint.cases import CASES

# A new case adds its line. A released line never changes.
FORMS = json.loads(Path(__file__).with_name("stable_forms.json").read_text())
ATTENTION = Attention(2, 1, 16, scale=0.25, rope=Rope((1.0, 0.5), 2.0), window=7)


def form_digest(name):
    spec = parse_config(ConfigFields(CASES[name].config, ""), CASES[name].max_model_len).model.spec
    return hashlib.sha256(json.dumps(stable_form(spec)).encode()).hexdigest()[:16]


@pytest.mark.parametrize("name", CASES)
def test_each_case_keeps_its_form(name):
    assert form_digest(name) == FORMS.get(name)


def test_every_block_has_a_tag_of_its_own():
    def descendants(kind):
        return [each for child in kind.__subclasses__() for each in (child, *descendants(child))]

    blocks = [kind for kind in descendants(Block) if kind.__module__.startswith("cpuinfer.")]
    untagged = {kind for kind in blocks if is_dataclass(kind) and kind not in TAGS}
    assert untagged == {JoinState, TargetKVAttention}  # A draft head decides no bit.
    assert len(set(TAGS.values())) == len(TAGS)


def test_other_names_and_a_new_field_at_its_default_give_the_same_form(monkeypatch):
    renamed = [(f"new_{f.name}", f.type, field(default=default_of(f))) for f in fields(Attention)]
    successor = make_dataclass("Successor", [*renamed, ("novelty", int, 0)])
    monkeypatch.setitem(TAGS, successor, TAGS[Attention])
    values = vars(ATTENTION).values()
    assert stable_form(successor(*values)) == stable_form(ATTENTION)
    assert stable_form(successor(*values, novelty=1)) != stable_form(ATTENTION)


def test_a_new_field_of_a_base_class_moves_none_of_a_subclass():
    def derived(*base_fields):
        base = make_dataclass("Base", [(name, int, 0) for name in base_fields])
        return make_dataclass("Derived", [("added", int, 0)], bases=(base,))(first=1, added=2)

    assert numbered_fields(derived("first")) == numbered_fields(derived("first", "novelty"))


def test_every_field_enters_the_form():
    changed = [replace(ATTENTION, **{f.name: "other"}) for f in fields(ATTENTION)]
    forms = {json.dumps(stable_form(block)) for block in (ATTENTION, *changed)}
    assert len(forms) == len(changed) + 1
