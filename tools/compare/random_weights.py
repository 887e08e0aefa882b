"""Writes a checkpoint of random weights for any family's config."""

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


def write_weights(config: dict[str, Any], folder: Path) -> None:
    tensors, pools, offset = dict(_tensors(config)), _pools(), 0
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    for name, (dtype, shape, fill) in tensors.items():
        end = offset + math.prod(shape) * pools[fill].itemsize
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [offset, end]}
        offset = end
    text, start = json.dumps(header).encode(), 0
    with (folder / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for _, shape, fill in tensors.values():
            left = math.prod(shape)
            while left:
                piece = pools[fill][start : start + left]
                file.write(piece.view(np.uint8).data)
                start, left = (start + len(piece)) % _POOL, left - len(piece)


def write_config_and_tokenizer(config: dict[str, Any], folder: Path) -> None:
    """The tokenizer has a token for each byte. Benchmarks give ids, so the rest need no text."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: index for index, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
