"""ModelOpt's FP8, with its settings wherever its releases keep them."""

import json

import pytest
import torch

from cpuinfer.checkpoint.open import open_checkpoint
from tests.checkpoint.checks import assert_same_model, edited_tensors, refused
from tests.support.tiny import write_llama

SIDE_FILE = "hf_quant_config.json"
MIXED = {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"lm_head": {"quant_algo": "FP8"}}}


def by_tensor(outputs, inputs):
    return torch.tensor(0.25), 0.25


def by_output(outputs, inputs):
    scales = 0.5 ** (torch.arange(outputs) % 5)
    return scales, scales[:, None]


def by_block(outputs, inputs):
    grid = -(-outputs // 128), -(-inputs // 128)
    scales = 0.5 ** torch.arange(1, 1 + grid[0] * grid[1]).reshape(grid)
    each = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[:outputs, :inputs]
    return scales[:, None, :, None].clone(), each


def write_pair(folder, make_scales=by_tensor, **config):
    """A quantised checkpoint, and one in fp32 of the weights that it stands for."""
    packed = write_llama(folder / "packed", intermediate_size=256, **config)
    plain = write_llama(folder / "plain", intermediate_size=256)
    with edited_tensors(packed) as tensors, edited_tensors(plain) as weights:
        for name in [name for name in tensors if name.endswith("_proj.weight")]:
            scales, each = make_scales(*tensors[name].shape)
            tensors[name] = (tensors[name] / each).to(torch.float8_e4m3fn)
            tensors[f"{name}_scale"] = scales
            tensors[name.replace("weight", "input_scale")] = torch.ones(())
            weights[name] = tensors[name].float() * each
        tensors["model.layers.0.self_attn.k_proj.k_scale"] = torch.ones(())
    return packed, plain


@pytest.mark.parametrize(
    ("settings", "make_scales"),
    [
        ({"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}, by_tensor),
        ({"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}, by_output),
        ({"quant_algo": "FP8_PB_WO"}, by_block),
        (MIXED, by_tensor),
    ],
)
def test_weights_are_codes_times_scales(tmp_path, settings, make_scales):
    packed, plain = write_pair(tmp_path, make_scales)
    (packed / SIDE_FILE).write_text(json.dumps({"quantization": settings}))
    checkpoint = open_checkpoint(packed, quantization="modelopt")
    assert_same_model(checkpoint, open_checkpoint(plain))
    assert all("activations" in notice for notice in checkpoint.notices)
    (packed / SIDE_FILE).write_text("{}")
    with refused(SIDE_FILE, "changed"):
        checkpoint.check_unchanged()


@pytest.mark.parametrize("method", [{}, {"quant_method": "modelopt"}])
def test_the_settings_may_be_in_the_config(tmp_path, method):
    packed, plain = write_pair(tmp_path, quantization_config={"quant_algo": "FP8", **method})
    assert_same_model(open_checkpoint(packed), open_checkpoint(plain))


def test_a_checkpoint_with_only_kv_scales_is_not_quantised(tmp_path):
    folder = write_llama(tmp_path / "m")
    settings = {"quant_algo": None, "kv_cache_quant_algo": "FP8"}
    (folder / SIDE_FILE).write_text(json.dumps({"quantization": settings}))
    assert open_checkpoint(folder).quantization is None


@pytest.mark.parametrize(
    "settings",
    [{"quant_algo": "W4A8_AWQ"}, MIXED | {"quantized_layers": {"a": {"quant_algo": "W4A8_AWQ"}}}],
)
def test_an_algorithm_that_rescales_inputs_is_refused_by_name(tmp_path, settings):
    with refused("quant_algo", "W4A8_AWQ"):
        open_checkpoint(write_llama(tmp_path / "m", quantization_config=settings))
