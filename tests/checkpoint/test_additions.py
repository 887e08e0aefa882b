"""Additions to a model that would be ignored are refused."""

import torch

from cpuinfer.checkpoint.open import open_checkpoint
from tests.checkpoint.checks import edited_tensors, refused
from tests.support.tiny import write_llama

UP = "model.layers.0.mlp.up_proj"


def test_an_adapters_tensors_among_the_weights_are_refused(tmp_path):
    with edited_tensors(write_llama(tmp_path)) as tensors:
        tensors[f"{UP}.lora_A.default.weight"] = torch.ones(2, 96)
    with refused("adapter", f"{UP}.lora_A"):
        open_checkpoint(tmp_path)


def test_tensors_that_only_a_checkpoints_own_code_could_use_are_refused(tmp_path):
    write_llama(tmp_path, auto_map={"AutoModelForCausalLM": "modeling.Custom"})
    assert not open_checkpoint(tmp_path).notices
    with edited_tensors(tmp_path) as tensors:
        tensors["model.layers.0.extra_norm.weight"] = torch.ones(96)
    with refused("auto_map", "extra_norm", "--hf-overrides"):
        open_checkpoint(tmp_path)
    assert "extra_norm" in open_checkpoint(tmp_path, overrides={"auto_map": None}).notices[0]
