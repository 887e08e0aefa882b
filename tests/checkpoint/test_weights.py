"""Weight files: whole, damaged, missing, and in formats that are not read."""

import json
import shlex
import shutil
import sys

import numpy as np
import psutil
import pytest
import torch
from safetensors.numpy import save_file
from safetensors.torch import load_file

from cpuinfer.checkpoint.files.safetensors import read_headers
from cpuinfer.checkpoint.open import open_checkpoint
from tests.checkpoint.cases import CASES
from tests.checkpoint.checks import edited_tensors, refused
from tests.checkpoint.reference import dequantized

POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 123456\n"


@pytest.mark.parametrize("name", CASES)
def test_every_tensor_is_used_and_a_vision_tower_is_noticed(models, name):
    checkpoint = open_checkpoint(models[name], max_model_len=32)
    assert (checkpoint.notices, checkpoint.has_tower) == ((), "vision" in name)


def test_the_stored_dtype_is_that_of_the_tensors_whatever_the_config_says(variant):
    folders = [variant(name, torch_dtype="float64") for name in ("llama", "llama-biases", "qwen2")]
    assert [open_checkpoint(folder).stored_dtype for folder in folders] == ["fp32", "fp16", "bf16"]


def test_tied_embeddings_load_with_and_without_a_head(variant):
    folder = variant("llama3")
    assert open_checkpoint(folder).spec.tied
    with edited_tensors(folder) as tensors:
        assert "lm_head.weight" not in tensors
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    checkpoint = open_checkpoint(folder)
    assert checkpoint.spec.tied and not checkpoint.notices


def test_a_stored_head_that_differs_is_used_even_if_the_config_ties_it(variant):
    folder = variant("qwen2", tie_word_embeddings=True)
    checkpoint = open_checkpoint(folder)
    head = load_file(folder / "model.safetensors")["lm_head.weight"].float()
    assert not checkpoint.spec.tied and "not tied" in checkpoint.notices[0]
    assert np.array_equal(dequantized(checkpoint.tensors.matrix("head")), head)


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        ("qwen2", "lm_head.weight"),
        ("qwen2", "model.layers.1.self_attn.k_proj.bias"),
        ("qwen3", "model.layers.0.self_attn.q_norm.weight"),
        ("mixtral", "model.layers.1.block_sparse_moe.experts.3.w2.weight"),
    ],
)
def test_a_missing_tensor_is_named(variant, name, tensor):
    with edited_tensors(folder := variant(name)) as tensors:
        del tensors[tensor]
    with refused("no tensor", tensor):
        open_checkpoint(folder)


def test_a_tensor_of_another_shape_or_type_is_named(variant):
    with refused("gate_proj.weight", "[88, 64]", "[96, 64]"):
        open_checkpoint(variant("qwen2", intermediate_size=96))
    with edited_tensors(folder := variant("qwen2")) as tensors:
        tensors["lm_head.weight"] = tensors["lm_head.weight"].to(torch.int8)
    with refused("lm_head.weight", "int8"):
        open_checkpoint(folder)


def test_tensors_that_the_config_leaves_out_give_a_notice(variant):
    (notice,) = open_checkpoint(variant("llama", num_hidden_layers=1)).notices
    assert "9 of its tensors" in notice and "model.layers.1." in notice


def test_a_nan_in_a_norm_is_named(variant):
    with edited_tensors(folder := variant("qwen2")) as tensors:
        tensors["model.norm.weight"][5] = float("nan")
    with refused("model.norm.weight", "NaN"):
        open_checkpoint(folder).tensors.array("final_norm")


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda data: POINTER.encode(), ("Git LFS pointer", "git lfs pull")),
        (lambda data: data[:-1], ("cut off", "download it again")),
        (lambda data: data[:20], ("cut off", "download it again")),
        (lambda data: b"", ("cut off", "download it again")),
        (lambda data: b"<!DOCTYPE html>" + data, ("not a safetensors file",)),
        (lambda data: bytes(len(data)), ("not a safetensors file",)),
        (lambda data: data.replace(b'"data_offsets":[0', b'"data_offsets":[1'), ("damaged",)),
    ],
)
def test_a_damaged_shard_is_named_with_the_cure(variant, damage, words):
    folder = variant("llama")
    shard = sorted(folder.glob("*.safetensors"))[1]
    shard.write_bytes(damage(shard.read_bytes()))
    with refused(shard.name, *words):
        open_checkpoint(folder)


def test_a_missing_shard_is_named(variant):
    folder = variant("llama")
    (shard := sorted(folder.glob("*.safetensors"))[1]).unlink()
    with refused(shard.name, "missing"):
        open_checkpoint(folder)


def test_a_file_that_shrinks_while_loading_is_named(variant):
    checkpoint = open_checkpoint(variant("qwen2"))
    checkpoint.weight_files[0].write_bytes(b"")
    with refused("model.safetensors", "changed while"):
        dequantized(checkpoint.tensors.matrix("head"))


def test_an_index_cannot_name_files_outside_its_folder(variant):
    folder = variant("llama")
    index = {"weight_map": {"lm_head.weight": "../other.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    with refused("../other.safetensors", "not a file in its folder"):
        open_checkpoint(folder)


def test_a_lone_safetensors_file_may_have_any_name(variant):
    folder = variant("qwen2")
    renamed = (folder / "model.safetensors").rename(folder / "gptq_model-4bit.safetensors")
    assert open_checkpoint(folder).weight_files == (renamed,)


def test_a_folder_without_a_model_says_what_it_lacks(variant):
    folder = variant("qwen2")
    (folder / "model.safetensors").rename(folder / "model.gguf")
    with refused("no weights", "GGUF"):
        open_checkpoint(folder)
    (folder / "config.json").unlink()
    with refused("no config.json"):
        open_checkpoint(folder)


def test_pickles_are_refused_with_a_command_that_converts_them(
    models, tiny_model, tmp_path, monkeypatch
):
    folder = shutil.copytree(models["qwen2"], tmp_path / "my model")
    for path in tiny_model.glob("tokenizer*"):
        shutil.copy(path, folder)
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    with refused("pickled", "python -c") as caught:
        open_checkpoint(folder)
    _, _, program, *arguments = shlex.split(str(caught.value).partition("convert them: ")[2])
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["-c", *arguments])
    exec(program, {})
    converted, original = (open_checkpoint(f) for f in (tmp_path / "converted", models["qwen2"]))
    assert converted.spec == original.spec and (converted.folder / "tokenizer.json").exists()
    assert np.array_equal(*(dequantized(c.tensors.matrix("q", 1)) for c in (converted, original)))


@pytest.mark.parametrize("shape", [(700, 500), (40, 5000)])
def test_any_rows_and_columns_are_read(tmp_path, shape):
    array = np.arange(shape[0] * shape[1], dtype=np.float32).reshape(shape)
    save_file({"a": array[:3], "b": array}, tmp_path / "file")
    stored = read_headers([tmp_path / "file"])["b"]
    for start, stop in ((0, 1), (7, 7), (3, 40)):
        assert np.array_equal(stored.rows(start, stop), array[start:stop])
    for start, stop in ((0, 1), (7, 7), (3, 40), (1, shape[1])):
        assert np.array_equal(stored.transposed(start, stop), array.T[start:stop])


def test_reading_leaves_nothing_resident(tmp_path):
    save_file({"a": np.ones((4096, 4096), np.float32)}, tmp_path / "file")
    before = psutil.Process().memory_info().rss
    stored = read_headers([tmp_path / "file"])["a"]
    for start in range(0, 4096, 256):
        assert stored.rows(start, start + 256).all() and stored.columns(start, start + 256).all()
    assert psutil.Process().memory_info().rss - before < stored.nbytes // 4
