"""`quant_method: fp8`, against transformers' own quantiser and dequantiser."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

from cpuinfer import LLM
from cpuinfer.checkpoint.open import open_checkpoint
from tests.checkpoint.checks import edited_tensors, refused
from tests.checkpoint.reference import dequantized
from tests.support.tiny import write_llama

DOWN = "model.layers.0.mlp.down_proj"
# As in the config.json of Qwen3-FP8, DeepSeek-V3.1 and Ministral 3, with blocks that fit.
QWEN = {"activation_scheme": "dynamic", "fmt": "e4m3", "weight_block_size": [16, 32]}
DEEPSEEK = QWEN | {"scale_fmt": "ue8m0"}
MINISTRAL = {"activation_scheme": "static", "dequantize": False, "weight_block_size": None}


def stack_experts(tensors):
    """Two experts in place of each MLP, with gate and up in one tensor."""
    for mlp in ("model.layers.0.mlp", "model.layers.1.mlp"):
        gate, up, down = (tensors.pop(f"{mlp}.{r}_proj.weight") for r in ("gate", "up", "down"))
        tensors[f"{mlp}.gate.weight"] = gate[:2].copy()
        both = np.concatenate([gate, 4 * up])
        tensors[f"{mlp}.experts.gate_up_proj"] = np.stack([both, -2 * both[::-1]])
        tensors[f"{mlp}.experts.down_proj"] = np.stack([down, 3 * down[::-1]])


def write_pair(folder, settings, stacked=False):
    """An FP8 checkpoint, and one in fp32 of what transformers reads back from it."""
    shape = {"intermediate_size": 64}
    if stacked:
        shape |= {"model_type": "mixtral", "num_local_experts": 2, "edit": stack_experts}
    quantization = {"quant_method": "fp8", **settings}
    packed = write_llama(folder / "fp8", quantization_config=quantization, **shape)
    plain = write_llama(folder / "plain", **shape)
    maker = SimpleNamespace(quantization_config=FineGrainedFP8Config(**settings))
    with edited_tensors(packed) as tensors:
        read_back = dict(tensors)
        for name in [name for name in tensors if "_proj" in name]:
            made = Fp8Quantize(maker).convert({name: tensors[name]})
            read_back[name] = Fp8Dequantize(maker)._dequantize_one(*made.values(), torch.float32)
            tensors |= made
    save_file(read_back, plain / "model.safetensors")
    return packed, plain


def weights(folder):
    checkpoint = open_checkpoint(folder)
    assert all("activations" in notice for notice in checkpoint.notices)
    return [dequantized(matrix) for matrix in checkpoint.tensors.matrices()]


def assert_same_weights(one, other):
    for ours, theirs in zip(weights(one), weights(other), strict=True):
        np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize("stacked", [False, True], ids=["modules", "stacks"])
@pytest.mark.parametrize("settings", [QWEN, DEEPSEEK, MINISTRAL], ids=["block", "ue8m0", "tensor"])
def test_weights_equal_those_that_transformers_reads_back(tmp_path, settings, stacked):
    assert_same_weights(*write_pair(tmp_path, settings, stacked))


@pytest.mark.parametrize(
    ("settings", "suffix", "saved"),
    [
        (MINISTRAL, ".weight_scale_inv", lambda scale: scale.reshape(())),
        (MINISTRAL, ".weight_scale", lambda scale: scale.reshape(1)),
        (DEEPSEEK, ".scale", lambda scale: scale.view(torch.uint8)),
        (DEEPSEEK, ".weight_scale_inv", lambda scale: scale.float().bfloat16()),
    ],
)
def test_scales_may_be_saved_as_any_release_saves_them(tmp_path, settings, suffix, saved):
    packed, plain = write_pair(tmp_path, settings)
    with edited_tensors(packed) as tensors:
        tensors[DOWN + suffix] = saved(tensors.pop(f"{DOWN}.weight_scale_inv"))
        tensors[f"{DOWN}.activation_scale"] = torch.ones(())
    assert_same_weights(packed, plain)


def test_gate_and_up_in_one_stack_may_have_a_scale_each(tmp_path):
    packed, plain = write_pair(tmp_path, MINISTRAL, stacked=True)
    name = "model.layers.0.mlp.experts.gate_up_proj"
    with edited_tensors(packed) as tensors:
        tensors[f"{name}_scale_inv"] = tensors[f"{name}_scale_inv"] * torch.tensor([[1.0], [2.0]])
    with edited_tensors(plain) as tensors:
        tensors[name][:, 64:] *= 2
    assert_same_weights(packed, plain)


def test_blocks_at_the_edges_may_be_cut_short(tmp_path):
    packed, _ = write_pair(tmp_path, QWEN)
    scales = torch.arange(1.0, 7).reshape(3, 2)
    with edited_tensors(packed) as tensors:
        for name in [name for name in tensors if name.endswith("_scale_inv")]:
            tensors[name] = torch.ones(())
        tensors[f"{DOWN}.weight_scale_inv"] = scales
        codes = tensors[f"{DOWN}.weight"].float()
    overrides = {"quantization_config": {"weight_block_size": [40, 48]}}
    matrix = open_checkpoint(packed, overrides=overrides).tensors.matrix("down", 0)
    expected = codes * scales.repeat_interleave(40, 0).repeat_interleave(48, 1)[:96, :64]
    np.testing.assert_array_equal(dequantized(matrix, 35, 90), expected[35:90])


@pytest.mark.parametrize("stacked", [False, True], ids=["modules", "stacks"])
def test_it_scores_as_its_weights_do_unquantised(tmp_path, stacked):
    scores = []
    for folder in write_pair(tmp_path, DEEPSEEK, stacked):  # fp16 holds these weights exactly.
        with LLM(folder, quiet=True, dtype="fp16") as llm:
            scores.append(llm.score("The ferry left the island at six.")[0].logprobs)
    np.testing.assert_allclose(*scores, atol=0.02)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"fmt": "e5m2"}, "fmt"),
        ({"expert_dtype": "fp4"}, "expert_dtype"),
        ({"weight_block_size": [16, 8]}, "weight_block_size"),
        ({"weight_block_size": [16, 64]}, "q_proj.weight_scale_inv has shape"),
        ({"weight_block_size": None}, "q_proj.weight_scale_inv has shape"),
    ],
)
def test_what_would_be_misread_is_refused_by_name(tmp_path, changes, named):
    packed, _ = write_pair(tmp_path, QWEN)
    with refused(named):
        open_checkpoint(packed, overrides={"quantization_config": changes})


def test_codes_without_their_scales_are_refused(tmp_path):
    packed, _ = write_pair(tmp_path, QWEN)
    with edited_tensors(packed) as tensors:
        del tensors[f"{DOWN}.weight_scale_inv"]
    with refused(f"no tensor {DOWN}.weight_scale_inv"):
        open_checkpoint(packed)
