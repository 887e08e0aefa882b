"""Adapters and other additions that would be ignored are refused."""

import pytest
import torch

from cpuinfer import LLM
from cpuinfer.checkpoint.open import open_checkpoint
from tests.checkpoint.checks import edited_tensors, refused
from tests.checkpoint.gguf.tiny import edited
from tests.support.tiny import write_llama

UP = "model.layers.0.mlp.up_proj"


@pytest.mark.parametrize("with_base", [True, False])
@pytest.mark.parametrize("role", ["model", "draft_model", "embedding_model", "rerank_model"])
def test_a_folder_with_an_adapter_is_refused(tiny_model, tmp_path, with_base, role):
    if with_base:
        write_llama(tmp_path)
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    with refused(str(tmp_path), "PEFT adapter", "merge_and_unload"):
        LLM(**{"model": tiny_model, role: str(tmp_path)}, quiet=True)


def test_an_adapters_tensors_among_the_weights_are_refused(tmp_path):
    with edited_tensors(write_llama(tmp_path)) as tensors:
        tensors[f"{UP}.lora_A.default.weight"] = torch.ones(2, 96)
    with refused("adapter", f"{UP}.lora_A"):
        open_checkpoint(tmp_path)


def test_a_gguf_adapter_is_refused(tmp_path):
    edited("llama3", tmp_path / "m.gguf", {"general.type": "adapter"})
    with refused("m.gguf is a LoRA adapter", "llama-export-lora"):
        open_checkpoint(tmp_path / "m.gguf")


def test_tensors_that_only_a_checkpoints_own_code_could_use_are_refused(tmp_path):
    write_llama(tmp_path, auto_map={"AutoModelForCausalLM": "modeling.Custom"})
    assert not open_checkpoint(tmp_path).notices
    with edited_tensors(tmp_path) as tensors:
        tensors["model.layers.0.extra_norm.weight"] = torch.ones(96)
    with refused("auto_map", "extra_norm", "--hf-overrides"):
        open_checkpoint(tmp_path)
    assert "extra_norm" in open_checkpoint(tmp_path, overrides={"auto_map": None}).notices[0]
