"""Write a few random layers at a released model's widths, for `cpuinfer bench FOLDER --profile`.

The vocabulary shrinks with the number of layers, so that the output head keeps its share. With
all of a release's layers, the checkpoint has its full size.
"""

import argparse
import json
import math
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from cpuinfer.checkpoint.config.checkpoint_config import parse_config
from cpuinfer.checkpoint.config.fields import ConfigFields
from cpuinfer.checkpoint.roles import module_rows
from cpuinfer.model.weights.tensors import MatrixSpec


class Release(NamedTuple):
    layers: int
    vocab_size: int
    written_layers: int  # Enough for each kind of layer.
    config: dict[str, Any]  # Where it differs from transformers' defaults.


RELEASES = {
    "llama3-8b": Release(32, 128256, 4, {
        "model_type": "llama", "hidden_size": 4096, "intermediate_size": 14336,
        "num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 8192,
        "head_dim": 128, "rms_norm_eps": 1e-5, "rope_theta": 500000.0,
    }),
    "gpt-oss-20b": Release(24, 201088, 4, {
        "model_type": "gpt_oss", "num_local_experts": 32,
        "quantization_config": {"quant_method": "mxfp4"},
    }),
    "qwen3.5-9b": Release(32, 248320, 4, {"model_type": "qwen3_5_text"}),
    "qwen3.5-35b-a3b": Release(40, 248320, 4, {"model_type": "qwen3_5_moe_text"}),
    "gemma-4-e4b": Release(42, 262144, 6, {
        "model_type": "gemma4_text", "hidden_size": 2560, "intermediate_size": 10240,
        "num_key_value_heads": 2, "final_logit_softcapping": 30.0,
    }),
    "deepseek-v2-lite": Release(27, 102400, 4, {
        "model_type": "deepseek_v2", "hidden_size": 2048, "intermediate_size": 10944,
        "num_attention_heads": 16, "num_key_value_heads": 16, "q_lora_rank": None,
        "first_k_dense_replace": 1, "moe_intermediate_size": 1408, "n_routed_experts": 64,
        "n_shared_experts": 2, "num_experts_per_tok": 6, "max_position_embeddings": 4096,
    }),
}  # fmt: skip
_POOL = 4_194_301  # A prime number of random values, so that rows differ although they repeat.


class Tensor(NamedTuple):
    dtype: str  # As safetensors names it.
    shape: tuple[int, ...]
    fill: str  # A key of `_pools`.


def _pools() -> dict[str, np.ndarray]:
    random = np.random.default_rng(0)
    normal = random.standard_normal(_POOL, np.float32)
    return {
        "weights": (normal / 50).astype(ml_dtypes.bfloat16),
        "gains": (1 + normal / 50).astype(ml_dtypes.bfloat16),
        "codes": random.integers(0, 256, _POOL, np.uint8),
        "exponents": random.integers(119, 121, _POOL, np.uint8),
    }


def _tensors(config: dict[str, Any]) -> Iterator[tuple[str, Tensor]]:
    """Each role, in the first place that its family names."""
    model = parse_config(ConfigFields(config, "config.json"), None)
    spec = model.model.spec
    for layer in (None, *range(len(spec.layers))):
        table = spec.tensors(layer)
        for role, wanted in table.items():
            if role == "head":
                yield "lm_head", Tensor("BF16", (spec.vocab_size, spec.hidden_size), "weights")
                continue
            place = model.names[role][0]
            module = "model." + place.module.replace("{layer}", str(layer))
            if not isinstance(wanted, MatrixSpec):
                yield module, Tensor("BF16", wanted.shape, "gains")
                continue
            stack = (wanted.experts,) * place.stacked
            shape = (module_rows(place, role, table), wanted.inputs)
            if wanted.bias:
                name = module + ("_bias" if stack else ".bias")
                yield name, Tensor("BF16", (*stack, shape[0]), "weights")
            if stack and "quantization_config" in config:
                grid = (*stack, shape[0], shape[1] // 32)
                yield module + "_blocks", Tensor("U8", (*grid, 16), "codes")
                yield module + "_scales", Tensor("U8", grid, "exponents")
                continue
            tensor = Tensor("BF16", (*stack, *shape[:: -1 if place.transposed else 1]), "weights")
            yield from ((module.format(expert=e), tensor) for e in range(max(1, wanted.experts)))


def _write_weights(tensors: dict[str, Tensor], path: Path) -> None:
    pools, header, offset = _pools(), {}, 0
    for name, (dtype, shape, fill) in tensors.items():
        span = [offset, offset := offset + math.prod(shape) * pools[fill].itemsize]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": span}
    text, start = json.dumps(header).encode(), 0
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for _, shape, fill in tensors.values():
            left = math.prod(shape)
            while left:
                piece = pools[fill][start : start + left]
                file.write(piece.view(np.uint8).data)
                start, left = (start + len(piece)) % _POOL, left - len(piece)


def _write_tokenizer(path: Path) -> None:
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: index for index, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    tokenizer.save(str(path))


def write(release: Release, layers: int, folder: Path) -> None:
    vocab = release.vocab_size * layers // release.layers
    config = release.config | {"num_hidden_layers": layers, "vocab_size": vocab}
    if config["model_type"] == "gemma4_text":
        config["vocab_size_per_layer_input"] = vocab
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    _write_tokenizer(folder / "tokenizer.json")
    _write_weights(dict(_tensors(config)), folder / "model.safetensors")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("release", choices=RELEASES)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--layers", type=int, help="How many to write. Default: 4 or 6.")
    arguments = parser.parse_args()
    release = RELEASES[arguments.release]
    write(release, arguments.layers or release.written_layers, arguments.folder)


if __name__ == "__main__":
    main()
