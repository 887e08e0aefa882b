"""The tiny models behind the released records, whose weights are the same bytes for ever.

A JSON file in `models/` has a config and the shapes of its tensors, which integer noise fills.
"""

import json
import zlib
from pathlib import Path

import ml_dtypes
from safetensors.numpy import save_file

from cpuinfer.model.weights.synthetic import noise
from tests.support.tiny import byte_tokenizer

MODELS = Path(__file__).with_name("models")


def tiny_checkpoint(name, parent):
    """The path of the committed GGUF file, or of a folder that is written in `parent`."""
    if name == "gguf":
        return MODELS / "wide-Q4_K_M-00001-of-00002.gguf"
    folder = parent / name
    folder.mkdir()
    described = json.loads((MODELS / f"{name}.json").read_text())
    tensors = {key: _tensor(key, tuple(shape)) for key, shape in described["shapes"].items()}
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(described["config"]))
    (folder / "tokenizer.json").write_text(json.dumps(byte_tokenizer()))
    return folder


def _tensor(name, shape):
    values = noise(zlib.crc32(name.encode()), shape) / 4
    if name.endswith("A_log"):
        values -= 2.5  # So that a recurrent state lasts for some tokens.
    elif len(shape) == 1:
        values += 1
    return values.astype(ml_dtypes.bfloat16)
