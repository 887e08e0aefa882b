"""Released fingerprints. One changes only with a version in `fingerprint.py`."""

import pytest

from cpuinfer import LLM
from cpuinfer.loading import fingerprint
from tests.released.tiny_models import tiny_checkpoint

EVERY_TEXT_SETTING = {
    "default_chat_template_kwargs": {"enable_thinking": False},
    "override_generation_config": {"temperature": 0.5, "top_k": 3},
    "tool_call_parser": "hermes",
}


def fingerprint_of(model, **settings):
    with LLM(model, quiet=True, **settings) as llm:
        return llm.fingerprint


@pytest.mark.parametrize(
    ("name", "released"),
    [
        ("qwen3.5", "fp_557b6bf3ff41f31827522afa"),
        ("granite4", "fp_1bbcce230246bbe411a6eba2"),
        ("gemma4", "fp_b1aef320fdc7d0b6e6c3d473"),
        ("gguf", "fp_f25cb77229f171561f9bf5a1"),
    ],
)
def test_a_model_keeps_its_fingerprint(name, released, tmp_path):
    assert fingerprint_of(tiny_checkpoint(name, tmp_path)) == released


@pytest.mark.parametrize(
    ("settings", "released"),
    [
        ({}, "fp_f9e10cb05f7851828e7568a6"),
        ({"dtype": "int8", "kv_cache_dtype": "int8"}, "fp_74c7d8ba785e88b8953d71cb"),
        (EVERY_TEXT_SETTING, "fp_a6992bc8288130ad125cf4d8"),
        ({"runner": "pooling"}, "fp_9cb3c6af80e8843167cd2c71"),
    ],
)
def test_settings_keep_their_fingerprint(tiny_model, settings, released):
    assert fingerprint_of(tiny_model, **settings) == released


@pytest.mark.parametrize("runner", ["generate", "pooling"])
@pytest.mark.parametrize("stage", ["PROMPT", "GRAMMAR", "PARSER", "ENCODER"])
def test_a_version_changes_only_the_fingerprints_that_use_it(
    tiny_model, monkeypatch, stage, runner
):
    before = fingerprint_of(tiny_model, runner=runner)
    monkeypatch.setattr(fingerprint, f"{stage}_VERSION", 1000)
    is_used = (stage == "ENCODER") == (runner == "pooling")
    assert (fingerprint_of(tiny_model, runner=runner) != before) == is_used


def test_the_fingerprint_is_the_hash_of_every_part():
    parts = dict.fromkeys(fingerprint.PARTS, "a")
    changed = {fingerprint.fingerprint_of(parts | {name: "b"}) for name in parts}
    assert len(changed - {fingerprint.fingerprint_of(parts)}) == len(parts)
