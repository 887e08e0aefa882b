import random
import shutil
import struct

import gguf
import numpy as np
import pytest

from cpuinfer.checkpoint.open import open_checkpoint
from cpuinfer.errors import CpuinferError
from cpuinfer.text.tokenizer.tokenizer import load_tokenizer
from tests.checkpoint.checks import refused
from tests.checkpoint.gguf.tiny import FILES, SPLIT, edited

WHOLE = (FILES / "llama3.gguf").read_bytes()


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"", "is not a GGUF file"),
        (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (b"GGUF\1\0\0\0", "version 1"),
        (b"GGUF\0\0\0\3", "big-endian"),
        (WHOLE[:1000], "is cut off"),
        (WHOLE[:-100], "is cut off"),
        (b"GGUF" + struct.pack("<IQQ", 3, 2**63, 0), "775,808 tensors"),
        (b"GGUF" + struct.pack("<IQQQ", 3, 0, 1, 2**62), "claims over"),
        (b"GGUF" + struct.pack("<IQQQcIIQ", 3, 0, 1, 1, b"k", 9, 8, 2**40), "values in a list"),
    ],
    ids=range(9),
)
def test_a_malformed_file_is_refused_with_its_cause(data, words, tmp_path):
    (tmp_path / "m.gguf").write_bytes(data)
    with refused("m.gguf", words):
        open_checkpoint(tmp_path / "m.gguf")


def with_extra(name, kind="F32", data=None):
    data = np.ones(4, np.float32) if data is None else data
    kind = gguf.GGMLQuantizationType[kind]
    return lambda own: [*own, own[0]._replace(name=name, tensor_type=kind, data=data)]


@pytest.mark.parametrize(
    ("changes", "tensors", "words"),
    [
        ({"general.architecture": "rwkv7"}, list, ("rwkv7", "supported: llama")),
        ({"llama.block_count": None}, list, ("llama.block_count", "missing")),
        ({"llama.embedding_length": 128}, list, ("token_embd.weight", "[300, 64]", "[300, 128]")),
        ({"llama.attention.causal": False}, list, ("llama.attention.causal",)),
        ({}, lambda own: own[:-1], ("has no tensor blk.1.",)),
        ({}, with_extra("blk.0.attn_q_norm.weight"), ("attn_q_norm.weight is not supported",)),
        ({}, with_extra("x", "TQ2_0", np.zeros((1, 66), np.uint8)), ("x has type TQ2_0",)),
        ({}, with_extra("blk.0.attn_q.scale"), ("attn_q.scale is not supported",)),
        ({"prism.hadamard.version": 1}, list, ("prism.hadamard.version", "not supported")),
    ],
)
def test_what_cannot_be_run_as_it_is_meant_is_refused(changes, tensors, words, tmp_path):
    with refused(*words):
        open_checkpoint(edited("llama3", tmp_path / "m.gguf", changes, tensors))


_HUGE = {"deepseek2.attention.head_count": 10_000, "deepseek2.attention.key_length_mla": 2**20}


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("deepseek-v2", _HUGE, "attn_q.weight has shape"),
        ("deepseek-v3", {"deepseek2.expert_gating_func": 4}, "expert_gating_func"),
        ("qwen4-moe", {"qwen4exp.ple.head_offsets": [0]}, "head_offsets must be a list of 4"),
        ("qwen4-moe", {"qwen4exp.embedding_length_per_layer_input": 64}, "per_layer_token_embd"),
    ],
)
def test_metadata_that_does_not_fit_its_architecture_is_refused(name, changes, words, tmp_path):
    with refused(words):
        open_checkpoint(edited(name, tmp_path / "m.gguf", changes))


def test_a_missing_or_renamed_part_is_named(tmp_path):
    shutil.copy(SPLIT, tmp_path)
    with refused("00002-of-00002.gguf", "No such file"):
        open_checkpoint(tmp_path / SPLIT.name)
    with refused("m.gguf is part 1 of 2"):
        open_checkpoint((tmp_path / SPLIT.name).rename(tmp_path / "m.gguf"))
    (tmp_path / "imatrix.gguf").touch()
    with refused("name one of its GGUF files, such as m.gguf"):
        open_checkpoint(tmp_path)


@pytest.mark.parametrize(
    "name",
    [
        "llama3",
        "qwen3.5-moe",
        "gemma4",
        "granite4",
        "deepseek-v3",
        "qwen4-moe",
        "vocabulary-pieces",
    ],
)
def test_a_fuzzed_header_opens_or_is_refused_in_one_line(name, tmp_path):
    rng, path, refusals = random.Random(name), tmp_path / "m.gguf", 0
    whole, reader = (FILES / f"{name}.gguf").read_bytes(), gguf.GGUFReader(FILES / f"{name}.gguf")
    fields = [*reader.fields.values(), *(tensor.field for tensor in reader.tensors[:20])]
    for _ in range(150):
        field, data = rng.choice(fields), bytearray(whole)
        sizes = [part.nbytes for part in field.parts]
        at = field.offset + sum(sizes[: rng.choice([len(sizes) - 1, rng.randrange(len(sizes))])])
        value = rng.choice([0, 1, 3, 6, 9, 2**20, 2**31 - 1, 2**32 - 1, rng.getrandbits(32)])
        data[at : at + 4] = value.to_bytes(4, "little")
        path.write_bytes(data)
        try:
            if reader.tensors:
                open_checkpoint(path)
            load_tokenizer(path, 2000).encode("the cat")
        except CpuinferError as error:
            assert "\n" not in str(error)
            refusals += 1
    assert 30 < refusals < 150
