"""Files with the IQ, few-bit and NVFP4 types, as embeddings, experts and tables on disk."""

import json
import subprocess
import sys
from itertools import cycle

import gguf
import numpy as np
import pytest

from cpuinfer.checkpoint.open import open_checkpoint
from cpuinfer.kernels.matmul.gguf.layouts import BLOCK_FORMATS
from cpuinfer.model.weights.synthetic import noise, random_blocks
from cpuinfer.mpi.launcher import launcher_command
from tests.checkpoint import run_models
from tests.checkpoint.cases import TOKENS
from tests.checkpoint.checks import refused
from tests.checkpoint.gguf.test_models import error_of, logits
from tests.checkpoint.gguf.tiny import edited
from tests.support.blocks import dequantized

TYPES = [
    "IQ3_S",
    "NVFP4",
    "IQ2_XS",
    "IQ1_M",
    "Q2_0",
    "IQ3_XXS",
    "Q1_0",
    "IQ2_S",
    "IQ2_XXS",
    "IQ1_S",
]
IDS = {kind.name: kind for kind in gguf.GGMLQuantizationType} | {"Q2_0": 42, "PQ2_0": 142}
# With every expert chosen, rounding the activations cannot flip a choice.
MIXTRAL = {"embedding_length": 256, "feed_forward_length": 256, "expert_used_count": 4}
MIXTRAL = {f"llama.{key}": size for key, size in (MIXTRAL | {"rope.dimension_count": 64}).items()}


def stored(tensor, kind, shape, seed, ids=IDS):
    """Random blocks in place of a tensor: as a file has them, and as floats."""
    rows = random_blocks(seed, (np.prod(shape[:-1]), shape[-1]), BLOCK_FORMATS[kind])
    scales = []
    if kind == "NVFP4":  # A scale for each expert, or one.
        each = (1 + noise(seed, shape[:-2] or (1,)) / 2) / 8192
        rows[:, -4:] = each.repeat(shape[-2])[:, None].view(np.uint8)
        scales = [
            tensor._replace(name=tensor.name.replace("weight", end), data=each, tensor_type=0)
            for end in ("scale", "input_scale")
        ]
    floats = tensor._replace(data=dequantized(kind, rows).reshape(shape), tensor_type=0)
    data = (rows[:, :-4] if scales else rows).copy().view(np.int8)
    blocks = tensor._replace(data=data, tensor_type=ids[kind], shape=np.array(shape[::-1]))
    return [blocks, *scales], floats


def wide_mixtral(folder, kinds, ids=IDS):
    """Returns a file whose matrices have these types in turn, and one with the same in F32."""
    folder.mkdir(exist_ok=True)
    kinds, floats = cycle(kinds), []

    def widened(tensors):
        for seed, tensor in enumerate(tensors):
            shape = [{64: 256, 32: 256}.get(size, size) for size in tensor.shape[::-1].tolist()]
            if "attn_k" in tensor.name or "attn_v" in tensor.name:
                shape[0] = 128
            if tensor.tensor_type == 0:
                values = noise(seed, tuple(shape)) / 4 + (len(shape) == 1)
                floats.append(tensor._replace(data=values))
                yield floats[-1]
            else:
                parts, plain = stored(tensor, next(kinds), tuple(shape), seed, ids)
                floats.append(plain)
                yield from parts

    path = edited("mixtral", folder / "q.gguf", MIXTRAL, widened)
    return path, edited("mixtral", folder / "f.gguf", MIXTRAL, lambda _: floats)


def test_a_mix_of_types_agrees_with_its_floats_and_has_the_same_bits_on_3_ranks(tmp_path):
    # The first two are the head and the embedding. NVFP4 comes again as a stack of experts.
    path, plain = wide_mixtral(tmp_path, [*TYPES[:6], "NVFP4", *TYPES[6:]])
    assert open_checkpoint(path).quantization == "GGUF " + ", ".join(sorted(TYPES))
    found = logits(path)
    assert error_of(found, logits(plain)) < 0.1
    jobs = {"tokens": TOKENS, "jobs": {"mix": {"model": str(path)}}}
    (tmp_path / "jobs.json").write_text(json.dumps(jobs))
    program = [sys.executable, run_models.__file__, tmp_path / "jobs.json", tmp_path / "out.json"]
    subprocess.run([*launcher_command(3), *program], timeout=500, check=True)
    assert len(set(json.loads((tmp_path / "out.json").read_text())["mix"])) == 1
    assert np.array_equal(np.load(tmp_path / "mix.npy"), found)


@pytest.mark.parametrize("kind", ["IQ2_XS", "NVFP4", "Q1_0"])
def test_a_table_on_disk_gives_the_bits_of_its_floats(kind, tmp_path):
    changes = {"gemma4.embedding_length_per_layer_input": 256}

    def with_table(quantized):
        def widened(tensors):
            for seed, tensor in enumerate(tensors):
                shape = tuple({160: 1280, 32: 256}.get(n, n) for n in tensor.shape[::-1].tolist())
                if tensor.name == "per_layer_token_embd.weight":
                    parts, plain = stored(tensor, kind, shape, seed)
                    yield from parts if quantized else [plain]
                elif (
                    "per_layer" in tensor.name
                    or ".inp_gate" in tensor.name
                    or ".proj" in tensor.name
                ):
                    yield tensor._replace(data=noise(seed, shape), tensor_type=0)
                else:
                    yield tensor

        return edited("gemma4", tmp_path / f"{quantized}.gguf", changes, widened)

    assert np.array_equal(logits(with_table(True)), logits(with_table(False)))


def test_groups_of_128_under_q2_0s_id_are_read_as_pq2_0(tmp_path):
    old, _ = wide_mixtral(tmp_path / "old", ["PQ2_0"], IDS | {"PQ2_0": 42})
    new, plain = wide_mixtral(tmp_path / "new", ["PQ2_0"])
    assert open_checkpoint(old).quantization == "GGUF PQ2_0"
    assert np.array_equal(logits(old), logits(new))
    assert error_of(logits(old), logits(plain)) < 0.1
    old.write_bytes(old.read_bytes()[:-100])
    with refused("q.gguf", "cut off"):
        open_checkpoint(old)


def test_gemma_4s_router_alone_applies_the_scales_of_its_experts(tmp_path):
    def with_nvfp4(tensors):
        for tensor in tensors:
            if tensor.name.endswith("ffn_down_exps.weight"):
                yield stored(tensor, "NVFP4", (5, 64, 64), 0)[0][0]
            elif "gate_up_exps" in tensor.name:
                yield tensor._replace(data=noise(0, (5, 128, 64)), tensor_type=0)
            else:
                yield tensor

    changes = {"gemma4.expert_feed_forward_length": 64}
    tensors = open_checkpoint(
        edited("gemma4-moe", tmp_path / "m.gguf", changes, with_nvfp4)
    ).tensors
    assert tensors.array("expert_scales", 0)[3] != 1
    assert (tensors.matrix("expert_down", 0, 3).read(0, 1)[:, -4:].view(np.float32) == 1).all()
