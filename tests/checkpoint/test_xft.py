"""Folders as xFasterTransformer's converter writes them."""

import numpy as np
import pytest

from cpuinfer.checkpoint.open import open_checkpoint
from tests.checkpoint.checks import refused
from tests.checkpoint.reference import dequantized
from tests.checkpoint.xft_folder import write_xft


@pytest.mark.parametrize("dtype", ["fp16", "fp32"])
def test_a_converted_folder_holds_the_same_model(models, tmp_path, dtype):
    changes = {"weight_data_type": dtype, "rope_type": "linear", "scaling_factor": 4.0}
    converted = open_checkpoint(write_xft(models["llama-linear"], tmp_path, **changes))
    original = open_checkpoint(models["llama-linear"])
    assert (converted.spec, converted.eos_ids) == (original.spec, {2})
    assert (converted.stored_dtype, converted.notices) == (dtype, ())
    for pair in zip(converted.tensors.matrices(), original.tensors.matrices(), strict=True):
        assert np.array_equal(*map(dequantized, pair))


def test_older_folders_lack_some_keys(models, tmp_path):
    omitted = ("kv_head_num", "hidden_size", "layernorm_eps", "rope_theta", "scaling_factor")
    folder = write_xft(models["llama"], tmp_path, **dict.fromkeys((*omitted, "rope_type")))
    assert open_checkpoint(folder).spec == open_checkpoint(models["llama"]).spec


def test_several_end_ids_a_bom_and_crlf_are_read(models, tmp_path):
    ini = write_xft(models["llama"], tmp_path, end_id=[2, 9]) / "config.ini"
    ini.write_text(ini.read_text(), "utf-8-sig", newline="\r\n")
    assert open_checkpoint(tmp_path).eos_ids == {2, 9}


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"rope_type": "yarn"}, ("config.ini", "rope_type", "yarn")),
        ({"scaling_factor": 8.0}, ("config.ini", "scaling_factor", "Hugging Face folder")),
        ({"quant_qweight_data_type": "uint4"}, ("config.ini", "quant_qweight_data_type")),
        ({"activation_type": "mish"}, ("config.ini", "activation_type")),
        ({"head_num": None}, ("config.ini", "head_num", "missing")),
        ({"weight_data_type": "fp8"}, ("config.ini", "weight_data_type")),
        ({"inter_size": 80}, ("gate_proj.weight.0.bin", "11,264 bytes", "10,240")),
        ({"num_layer": 3}, ("model.layers.2.", "No such file")),
        ({"section": "qwen"}, ("qwen", "only [llama]")),
        ({"model_name": "a\nb"}, ("config.ini", "not a valid INI file")),
    ],
)
def test_what_cannot_be_served_is_named(models, tmp_path, changes, words):
    with refused(*words):
        open_checkpoint(write_xft(models["llama"], tmp_path, **changes))
