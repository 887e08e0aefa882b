"""Changing a setting changes the fingerprint, or changes no logit, or is refused."""

import zlib
from dataclasses import replace

import pytest

from cpuinfer.checkpoint.families import families
from cpuinfer.checkpoint.open import open_checkpoint
from cpuinfer.loading import fingerprint
from cpuinfer.loading.stable_form import stable_form
from cpuinfer.model.blocks.attention import Attention
from tests.checkpoint.cases import CASES, TOKENS
from tests.checkpoint.reference import PACKED, dequantized
from tests.support.config_changes import sweep
from tests.support.runners import all_logits, make_runner

_LOGITS = {}


def logit_parts(folder):
    """Without the rest of the fingerprint, such as the end tokens, which could hide a miss."""
    return fingerprint.Numerics.of(open_checkpoint(folder), [], "fp16", "fp16")


def logits(folder):
    """A model runs only if its spec or its matrices are new, which saves most of the time."""
    checkpoint = open_checkpoint(folder)
    matrices = (dequantized(matrix).tobytes() for matrix in checkpoint.tensors.matrices())
    key = (folder, checkpoint.spec, zlib.crc32(b"".join(matrices)))
    if key not in _LOGITS:
        runner = make_runner(checkpoint.spec, checkpoint.tensors)
        _LOGITS[key] = all_logits(runner, TOKENS).tobytes()
    return _LOGITS[key]


def richest_case(family):
    """The family's case with the most settings, so that few of them are idle."""
    configs = {name: case.config.get("text_config", case.config) for name, case in CASES.items()}
    names = [name for name, config in configs.items() if config["model_type"] == family]
    return max(names, key=lambda name: len(configs[name]))


@pytest.mark.parametrize("name", [*map(richest_case, families()), "llava-vision", *PACKED])
def test_no_setting_changes_logits_under_the_same_fingerprint(variant, name):
    counts, missed = sweep(variant(name), logit_parts, logits, seed=name)
    assert missed == []
    assert counts["noticed"] and counts["refused"] and counts["harmless"]


def test_a_fingerprint_that_leaves_out_biases_is_caught(variant, monkeypatch):
    def without_biases(spec):
        def plain(block):
            is_attention = isinstance(block, Attention)
            return replace(block, qkv_bias=False, output_bias=False) if is_attention else block

        return stable_form(replace(spec, layers=tuple(tuple(map(plain, x)) for x in spec.layers)))

    monkeypatch.setattr(fingerprint, "stable_form", without_biases)
    _, missed = sweep(variant("llama-biases"), logit_parts, logits, seed=0)
    assert missed == [("config.json", "attention_bias", False)]
