import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from cpuinfer.checkpoint.config.fields import ConfigFields
from cpuinfer.checkpoint.files.safetensors import read_headers
from cpuinfer.checkpoint.files.shards import INDEX, weight_files
from tests.checkpoint.checks import refused

FIRST, SECOND = "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"
TEXT, MORE_TEXT = "model.layers.0.mlp.up_proj.weight", "model.layers.1.mlp.up_proj.weight"
NEW = {"model_type": "new", "text_config": {"num_hidden_layers": 2, "num_nextn_predict_layers": 1}}


def write(folder, files, index=None):
    for file, names in files.items():
        save_file({name: np.zeros(1, np.float32) for name in names}, folder / file)
    places = index or {name: file for file, names in files.items() for name in names}
    (folder / INDEX).write_text(json.dumps({"weight_map": places}))


def chosen(folder, config=NEW):
    return [path.name for path in weight_files(folder, ConfigFields(config, "config.json"))]


@pytest.mark.parametrize(
    "spare",
    [
        "model.visual.blocks.0.attn.qkv.weight",
        "model.audio_tower.layers.0.norm.weight",
        "mtp.layers.0.mlp.up_proj.weight",
        "model.layers.2.eh_proj.weight",
    ],
)
def test_a_shard_that_text_does_not_need_may_be_absent(tmp_path, spare):
    write(tmp_path, {FIRST: [TEXT, MORE_TEXT], SECOND: [spare]})
    assert chosen(tmp_path) == [FIRST]
    (tmp_path / SECOND).unlink()
    assert chosen(tmp_path) == [FIRST]


def test_a_tensor_is_found_in_a_shard_that_the_index_gives_to_a_tower(tmp_path):
    index = {TEXT: FIRST, MORE_TEXT: FIRST, "visual.weight": SECOND}
    write(tmp_path, {FIRST: [TEXT], SECOND: [MORE_TEXT, "visual.weight"]}, index)
    assert chosen(tmp_path) == [FIRST, SECOND]


def test_of_a_tensor_in_two_shards_the_last_counts_as_in_transformers(tmp_path):
    write(tmp_path, {FIRST: [TEXT], SECOND: [TEXT, MORE_TEXT]}, {TEXT: FIRST, MORE_TEXT: SECOND})
    assert read_headers(tmp_path / name for name in chosen(tmp_path))[TEXT].path.name == SECOND


def test_the_index_of_an_earlier_sharding_is_passed_over_for_a_whole_series(tmp_path):
    earlier = "model-00001-of-00001.safetensors"
    write(tmp_path, {FIRST: [TEXT], SECOND: [MORE_TEXT]}, {TEXT: earlier, MORE_TEXT: earlier})
    assert chosen(tmp_path) == [FIRST, SECOND]
    (tmp_path / SECOND).unlink()
    with refused(earlier, "missing"):
        chosen(tmp_path)


def test_two_series_without_an_index_are_refused(tmp_path):
    write(tmp_path, {FIRST: [TEXT], "model-00001-of-00001.safetensors": [TEXT]})
    (tmp_path / INDEX).unlink()
    with refused("several safetensors files"):
        chosen(tmp_path)


@pytest.mark.parametrize("model_type", ["gemma3", "mistral3", "qwen2_vl"])
def test_every_family_leaves_its_tower_out(tmp_path, model_type):
    write(tmp_path, {FIRST: [TEXT], SECOND: ["vision_tower.weight"]})
    assert chosen(tmp_path, {"model_type": model_type}) == [FIRST]
