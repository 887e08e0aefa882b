"""What the configs and files of mixtures, and of OPT, may hold."""

import math

import pytest
import torch

from cpuinfer.checkpoint.open import open_checkpoint
from tests.checkpoint.cases.gpt_oss import GPT_OSS
from tests.checkpoint.cases.mixtures import GLM4_MOE
from tests.checkpoint.cases.opt import OPT
from tests.checkpoint.checks import assert_same_model, edited_tensors, refused
from tests.checkpoint.test_configs import read


@pytest.mark.parametrize(
    ("config", "key", "value"),
    [
        (GLM4_MOE, "n_group", 3),
        (GLM4_MOE, "n_group", 20),
        (GLM4_MOE, "topk_group", 5),
        (GLM4_MOE, "num_experts_per_tok", 11),
        (GLM4_MOE, "scoring_func", "softmax"),
        (GLM4_MOE, "topk_method", "greedy"),
        (GPT_OSS, "swiglu_limit", 0),
        (OPT, "do_layer_norm_before", False),
        (OPT, "word_embed_proj_dim", 32),
        (OPT, "_remove_final_layer_norm", True),
        (OPT, "layer_norm_elementwise_affine", False),
    ],
)
def test_a_setting_that_cannot_be_served_is_refused_by_name(config, key, value):
    with refused("config.json", key):
        read(config | {key: value})


def test_a_layer_that_predicts_ahead_is_skipped_without_a_notice(variant):
    folders = [variant("glm4-moe", num_nextn_predict_layers=count) for count in (0, 1)]
    for folder in folders:
        with edited_tensors(folder) as tensors:
            tensors["model.layers.2.eh_proj.weight"] = tensors["lm_head.weight"].clone()
    unexpected, expected = (open_checkpoint(folder).notices for folder in folders)
    assert "eh_proj" in unexpected[0] and not expected


def in_fp8(weight):
    """Returns codes, scales for blocks of 16 x 16, and the weight that they stand for."""
    grid = (*weight.shape[:-2], *(-(-size // 16) for size in weight.shape[-2:]))
    scales = 0.5 ** (torch.arange(math.prod(grid)) % 5).reshape(grid)
    each = scales.repeat_interleave(16, -2).repeat_interleave(16, -1)
    each = each[..., : weight.shape[-2], : weight.shape[-1]]
    codes = (weight / each).to(torch.float8_e4m3fn)
    return codes, scales, codes.float() * each


FP8_BLOCKS = {"quant_method": "fp8", "weight_block_size": [16, 16]}


def test_a_quantised_gemma4_has_a_module_for_each_expert(variant):
    plain, split = variant("gemma4-moe"), variant("gemma4-moe", quantization_config=FP8_BLOCKS)
    with edited_tensors(plain) as stacks, edited_tensors(split) as modules:
        for name in [name for name in stacks if ".experts." in name]:
            stacks[name] = stacks[name].float()
            del modules[name]
            parent, _, last = name.rpartition(".")
            parts = last.removesuffix("_proj").split("_")
            for expert, matrix in enumerate(stacks[name]):
                for part, rows in zip(parts, matrix.chunk(len(parts)), strict=True):
                    weight = f"{parent}.{expert}.{part}_proj.weight"
                    modules[weight], modules[f"{weight}_scale_inv"], rows[:] = in_fp8(rows)
    assert_same_model(open_checkpoint(split), open_checkpoint(plain))


@pytest.mark.parametrize("quantization", [None, FP8_BLOCKS])
def test_qwen3_vls_experts_may_have_their_inputs_first(variant, quantization):
    name = "qwen3-moe-vision"
    plain, release = variant(name), variant(name, quantization_config=quantization)
    with edited_tensors(plain) as usual, edited_tensors(release) as transposed:
        for stack in [key for key in usual if ".experts." in key]:
            codes, scales, usual[stack] = in_fp8(usual[stack])
            transposed[stack] = (codes if quantization else usual[stack]).mT.contiguous()
            if quantization:
                transposed[f"{stack}_scale_inv"] = scales.mT.contiguous()
        assert usual[stack].shape != transposed[stack].shape
    assert_same_model(open_checkpoint(release), open_checkpoint(plain))
