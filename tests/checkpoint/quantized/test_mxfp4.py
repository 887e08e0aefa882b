"""gpt-oss with its experts as they are released."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from cpuinfer.checkpoint.open import open_checkpoint
from cpuinfer.mpi.launcher import launcher_command
from tests.checkpoint import run_models
from tests.checkpoint.cases import TOKENS
from tests.checkpoint.cases.gpt_oss import GPT_OSS
from tests.checkpoint.checks import edited_tensors, refused
from tests.checkpoint.reference import logits_of, random_model
from tests.support.products import pack, read_back

# With every expert chosen, rounding the activations cannot flip a choice.
CONFIG = GPT_OSS | {"num_local_experts": 3}
QUANTIZED = {"quantization_config": {"quant_method": "mxfp4", "modules_to_not_convert": []}}
DOWN = "model.layers.1.mlp.experts.down_proj"


@pytest.fixture
def folder(variant):
    return variant("gpt-oss", **CONFIG, **QUANTIZED)


@pytest.fixture
def model(folder):
    """Writes random codes to the folder, and has them as transformers dequantises them."""
    model, random = random_model(CONFIG), np.random.default_rng(0)
    with edited_tensors(folder) as tensors:
        tensors |= model.state_dict()
        for name in [name for name in tensors if name.endswith("_proj")]:
            experts, inputs, outputs = tensors.pop(name).shape
            grid = (experts, outputs, inputs // 32)
            blocks = torch.from_numpy(random.integers(0, 256, (*grid, 16), np.uint8))
            scales = torch.from_numpy(random.integers(121, 124, grid, np.uint8))
            tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            weights = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
            model.get_parameter(name).data = weights
    return model


def test_weights_are_those_of_transformers_at_17_bytes_for_32(folder, model):
    checkpoint, experts = open_checkpoint(folder), model.model.layers[1].mlp.experts
    gate, up = (experts.gate_up_proj[..., first::2] for first in (0, 1))
    for role, stack in {"gate": gate, "up": up, "down": experts.down_proj}.items():
        weights = pack(checkpoint.tensors.matrix(f"expert_{role}", 1, 2))
        assert np.array_equal(read_back(weights), stack[2].detach().numpy().T)
        assert weights.data.nbytes * 32 == stack[2].numel() * 17
    assert not checkpoint.notices


def test_logits_agree_with_transformers_and_have_the_same_bits_on_1_and_3_ranks(
    folder, model, tiny_model, tmp_path
):
    job = {"model": str(folder), "tokenizer": str(tiny_model)}
    jobs, results, digests = tmp_path / "jobs.json", tmp_path / "results.json", []
    jobs.write_text(json.dumps({"tokens": TOKENS, "jobs": {"own": job}}))
    for launcher in ([], launcher_command(3)):
        command = [*launcher, sys.executable, Path(run_models.__file__), jobs, results]
        subprocess.run(command, check=True, timeout=500)
        digests += json.loads(results.read_text())["own"]
    assert len(digests) >= 4 and len(set(digests)) == 1
    expected = logits_of(model)
    error = np.abs(np.load(tmp_path / "own.npy") - expected).max() / expected.std()
    assert error < 0.1  # The experts' inputs are rounded to 8 bits.


@pytest.mark.usefixtures("model")
def test_scales_of_another_shape_are_refused_by_name(folder):
    with edited_tensors(folder) as tensors:
        tensors[f"{DOWN}_scales"] = tensors[f"{DOWN}_scales"][..., :2].contiguous()
    with refused(f"{DOWN}_scales", "shape"):
        open_checkpoint(folder)
