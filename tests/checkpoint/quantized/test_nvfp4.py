"""NVFP4 as ModelOpt and compressed-tensors save it."""

import numpy as np
import pytest
import torch

from cpuinfer.checkpoint.open import open_checkpoint
from cpuinfer.config import EngineConfig
from cpuinfer.loading.start import start
from cpuinfer.mpi.world import World
from tests.checkpoint import run_models
from tests.checkpoint.cases import CASES, TOKENS
from tests.checkpoint.checks import edited_tensors, refused
from tests.checkpoint.reference import logits_of, random_model
from tests.support.products import pack, read_back

# The MLP's 96 inputs do not fill blocks of 64.
CONFIG = CASES["llama3"].config | {"intermediate_size": 96}
FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
WEIGHTS = {"num_bits": 4, "type": "float", "group_size": 16, "strategy": "tensor_group"}
MODELOPT = {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16}
COMPRESSED = {"quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized"}
COMPRESSED |= {"config_groups": {"group_0": {"weights": WEIGHTS, "input_activations": WEIGHTS}}}
UP = "model.layers.1.mlp.up_proj"


def write(variant, settings, fp8=()):
    """Returns a folder of random codes, and the model with their values."""
    folder, model = variant("llama3", **CONFIG, quantization_config=settings), random_model(CONFIG)
    random = np.random.default_rng(0)
    with edited_tensors(folder) as tensors:
        tensors |= {name: model.state_dict()[name] for name in tensors}
        for name in [name for name in tensors if name.endswith("_proj.weight")]:
            module, (outputs, inputs) = name.removesuffix("weight"), tensors.pop(name).shape
            codes = torch.from_numpy(random.integers(0, 16, (outputs, inputs), np.uint8))
            scales = torch.tensor(random.uniform(100, 448, (outputs, inputs // 16)))
            scales, factor = (
                scales.to(torch.float8_e4m3fn),
                torch.tensor(random.uniform(1, 3) / 1e4),
            )
            weights = FP4[codes.long()] * scales.float().repeat_interleave(16, 1) * factor
            saved = {"weight": codes[:, 0::2] | codes[:, 1::2] << 4, "weight_scale": scales}
            if module.split(".")[-2] in fp8:
                saved = {"weight": (weights * 64).to(torch.float8_e4m3fn)}
                saved["weight_scale"], weights = torch.tensor(1 / 64), saved["weight"].float() / 64
            elif settings["quant_method"] == "modelopt":
                saved |= {"weight_scale_2": factor, "input_scale": torch.tensor(3.0)}
            else:
                saved["weight_packed"] = saved.pop("weight")
                saved |= {
                    "weight_global_scale": 1 / factor[None],
                    "input_global_scale": torch.ones(1),
                }
            tensors |= {module + suffix: tensor for suffix, tensor in saved.items()}
            model.get_parameter(name).data = weights
    return folder, model


@pytest.mark.parametrize(
    ("settings", "fp8"),
    [(MODELOPT, ()), (COMPRESSED, ()), (MODELOPT | {"quant_algo": "MIXED_PRECISION"}, ["k_proj"])],
)
def test_weights_and_logits_agree_with_the_files_values(settings, fp8, variant, tiny_model):
    folder, model = write(variant, settings, fp8)
    checkpoint, mlp = open_checkpoint(folder), model.model.layers[1].mlp
    up, down = (pack(checkpoint.tensors.matrix(role, 1)) for role in ("up", "down"))
    assert np.allclose(read_back(up), mlp.up_proj.weight.data, rtol=3e-7, atol=0)
    assert np.allclose(read_back(down), mlp.down_proj.weight.data, rtol=0, atol=2e-7)
    assert up.data.nbytes == 96 * (36 + 4)
    assert not any("no use for" in notice for notice in checkpoint.notices)
    config = EngineConfig(str(folder), tokenizer=str(tiny_model), kv_cache_tokens=512, threads=1)
    with start(config, World.solo(), quiet=True) as loaded:
        found = run_models.logits_in_chunks(loaded.runner, TOKENS, [23, 1, 7])
    expected = logits_of(model)
    assert np.median(np.abs(found - expected).max(-1)) / expected.std() < 0.15


@pytest.mark.parametrize(
    ("settings", "suffix", "change", "words"),
    [
        (MODELOPT, "weight_scale", lambda scales: scales[:, :2].contiguous(), "shape"),
        (MODELOPT, "weight_scale", lambda scales: (-scales.float()).to(scales.dtype), "negative"),
        (
            MODELOPT,
            "weight_scale",
            lambda scales: (scales.float() * np.nan).to(scales.dtype),
            "NaN",
        ),
        (MODELOPT, "weight_scale_2", lambda scale: scale * np.inf, "infinity"),
        (COMPRESSED, "weight_global_scale", lambda scale: scale * 0, "zero"),
    ],
)
def test_damaged_scales_are_refused_by_name(settings, suffix, change, words, variant):
    folder, _ = write(variant, settings)
    with edited_tensors(folder) as tensors:
        tensors[f"{UP}.{suffix}"] = change(tensors[f"{UP}.{suffix}"])
    with refused(f"{UP}.{suffix}", words):
        pack(open_checkpoint(folder).tensors.matrix("up", 1))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"quant_algo": "NVFP4_AWQ"}, "NVFP4_AWQ"),
        ({"group_size": 32}, "group_size = 32"),
        ({"quantized_layers": {UP: {"quant_algo": "MXFP8"}}}, "MXFP8"),
    ],
)
def test_modelopts_other_algorithms_are_refused_by_name(changes, words, variant):
    with refused(words, "not supported"):
        open_checkpoint(variant("llama3", quantization_config=MODELOPT | changes))
