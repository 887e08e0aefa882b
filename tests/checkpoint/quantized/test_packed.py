"""Ready-made quantised checkpoints, against files that their makers' libraries packed."""

import numpy as np
import pytest
import torch

from cpuinfer.checkpoint.open import open_checkpoint
from tests.checkpoint.checks import edited_tensors, refused
from tests.checkpoint.packed.digest import weight_digest
from tests.checkpoint.reference import (
    PACKED,
    dequantized,
    packed_metadata,
    quantized_modules,
    write_config,
)

UP = "model.layers.0.mlp.up_proj"


def digests(folder):
    modules = quantized_modules(open_checkpoint(folder))
    return {module: weight_digest(dequantized(matrix)) for module, matrix in modules.items()}


def settings_of(name, **changes):
    return packed_metadata(name, "config")["quantization_config"] | changes


@pytest.mark.parametrize("name", PACKED)
def test_weights_equal_those_that_the_makers_library_reads_back(models, name):
    assert digests(models[name]) == packed_metadata(name, "digests")
    assert all("activations" in notice for notice in open_checkpoint(models[name]).notices)


@pytest.mark.parametrize("name", PACKED)
def test_any_range_of_rows_can_be_read(models, name):
    for matrix in quantized_modules(open_checkpoint(models[name])).values():
        whole, rows = dequantized(matrix), matrix.shape[0]
        for start, stop in ((0, 1), (3, 13), (8, 32), (rows // 2 - 1, rows)):
            assert np.array_equal(dequantized(matrix, start, stop), whole[start:stop])


def test_each_scheme_has_its_own_description(models):
    found = [open_checkpoint(models[name]).quantization for name in PACKED if name != "awq-mixtral"]
    assert len(set(found)) == len(found) == 9


@pytest.mark.parametrize(
    ("name", "file", "settings"),
    [
        ("awq", "quant_config.json", {"w_bit": 4, "q_group_size": 32, "version": "GEMM"}),
        ("gptq-int4", "quantize_config.json", {"bits": 4, "group_size": 32, "desc_act": False}),
    ],
)
def test_settings_may_be_in_a_file_of_their_own(variant, name, file, settings):
    folder = variant(name, quantization_config=None)
    (folder / "side").mkdir()
    write_config(folder / "side", settings)
    (folder / "side/config.json").rename(folder / file)
    assert digests(folder) == packed_metadata(name, "digests")


def test_the_second_gptq_format_stores_zero_points_as_they_are(variant):
    settings = settings_of("gptq-int4", checkpoint_format="gptq_v2")
    with edited_tensors(folder := variant("gptq-int4", quantization_config=settings)) as tensors:
        for key in [key for key in tensors if key.endswith("qzeros")]:
            tensors[key] += 0x11111111
    assert digests(folder) == packed_metadata("gptq-int4", "digests")


def test_the_zero_biases_that_autogptq_adds_give_no_notice(variant):
    with edited_tensors(folder := variant("gptq-int4")) as tensors:
        tensors[f"{UP}.bias"] = torch.zeros(96, dtype=torch.float16)
    assert open_checkpoint(folder).notices == ()


def weights_with(**changes):
    weights = {"num_bits": 4, "strategy": "group", "group_size": 32} | changes
    return {"config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}}}


@pytest.mark.parametrize(
    ("name", "changes", "named"),
    [
        ("awq", {"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ("awq", {"quant_method": "fbgemm_fp8"}, "fbgemm_fp8"),
        ("awq", {"quant_method": None}, "quant_method"),
        ("awq", {"version": "gemv"}, "gemv"),
        ("awq", {"bits": 3}, "bits = 3"),
        ("awq", {"zero_point": False}, "zero_point"),
        ("awq", {"group_size": 8}, "group_size = 8"),
        ("awq", {"group_size": 64}, "q_proj.qzeros"),
        ("gptq-int4", {"desc_act": True}, "desc_act"),
        ("gptq-int4", {"bits": 3}, "bits = 3"),
        ("gptq-int4", {"checkpoint_format": "marlin"}, "marlin"),
        ("gptq-int4", {"dynamic": {"+:.*mlp.*": {"bits": 8}}}, "dynamic"),
        ("compressed-int4", {"format": "mxfp4-pack-quantized"}, "mxfp4"),
        ("compressed-int4", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
        ("compressed-int4", {"transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
        ("compressed-int4", weights_with(actorder="group"), "actorder"),
        ("compressed-int4", weights_with(num_bits=2), "num_bits = 2"),
        ("compressed-int4", weights_with(type="float"), 'strategy = "group"'),
        ("compressed-int4", weights_with(type="float", num_bits=6), "num_bits = 6"),
        ("compressed-int4", weights_with(symmetric=False), "weight_zero_point"),
    ],
)
def test_any_other_scheme_is_refused_by_name(variant, name, changes, named):
    with refused(named):
        open_checkpoint(variant(name, quantization_config=settings_of(name, **changes)))


def test_act_order_is_refused_even_if_the_config_hides_it(variant):
    with edited_tensors(folder := variant("gptq-int4")) as tensors:
        tensors[f"{UP}.g_idx"] = tensors[f"{UP}.g_idx"].flip(0)
    with refused(f"{UP}.g_idx", "act-order"):
        open_checkpoint(folder).tensors.matrix("up", 0).read(0, 1)


@pytest.mark.parametrize("name", ["compressed-int8", "compressed-fp8", "awq"])
def test_codes_are_never_taken_for_weights_when_the_settings_are_lost(variant, name):
    with refused("q_proj.weight"):
        open_checkpoint(variant(name, quantization_config=None))


def test_the_quantization_flag_is_checked_against_the_checkpoint(models):
    for name, flag in (("awq", "AWQ"), ("gptq-int8", "gptq_marlin"), ("compressed-fp8", "fp8")):
        assert open_checkpoint(models[name], quantization=flag).quantization
    with refused("--quantization gptq", "awq"):
        open_checkpoint(models["awq"], quantization="gptq")
    with refused("--quantization fp8", "compressed-tensors"):
        open_checkpoint(models["compressed-int8"], quantization="fp8")
    with refused("--quantization awq", "not quantised", "--dtype"):
        open_checkpoint(models["llama"], quantization="awq")
