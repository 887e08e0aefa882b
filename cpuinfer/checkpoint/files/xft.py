"""Reads the Llama folders that xFasterTransformer's converter writes: config.ini and raw arrays."""

import configparser
import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from cpuinfer.checkpoint.config.checkpoint_config import (
    CheckpointConfig,
    parse_config,
    read_eos_ids,
)
from cpuinfer.checkpoint.config.fields import ConfigFields
from cpuinfer.checkpoint.config.model_config import read_activation, read_layer_count
from cpuinfer.checkpoint.config.names import GATE_UP, QKV, TensorName, TensorNames, in_layer
from cpuinfer.checkpoint.families import llama
from cpuinfer.checkpoint.files.stored import FLOATS, DiskArray
from cpuinfer.checkpoint.files.text import read_text, refuse_pointer
from cpuinfer.checkpoint.files.versions import FileVersion
from cpuinfer.checkpoint.roles import module_rows
from cpuinfer.errors import CpuinferError
from cpuinfer.model.spec import ModelSpec
from cpuinfer.model.weights.tensors import ArraySpec

_NAMES: TensorNames = {
    **llama.NAMES,
    "embedding": (TensorName("wte"),),
    **dict.fromkeys(QKV, in_layer("attention.query_key_value", QKV, transposed=True)),
    "o": in_layer("attention.dense", transposed=True),
    **{role: in_layer(f"mlp.{role}_proj", transposed=True) for role in (*GATE_UP, "down")},
    "final_norm": (TensorName("final_layernorm"),),
}


def read_xft(
    folder: Path, max_model_len: int | None
) -> tuple[CheckpointConfig, dict[str, DiskArray]]:
    ini = _read_ini(folder / "config.ini")
    ini.refuse("quant_qweight_data_type")
    ini.choice("layernorm_type", "pre_layernorm", default="pre_layernorm")
    ini.choice("has_post_decoder_layernorm", 1, default=1)
    dtype = FLOATS[ini.choice("weight_data_type", *FLOATS)]
    parsed = parse_config(replace(ini, values=_as_config(ini)), max_model_len)
    tensors = {
        name: _checked(DiskArray(file, FileVersion.of(folder / file), 0, shape, dtype))
        for name, file, shape in _files(parsed.model.spec)
    }
    if bias := min(folder.glob("model.layers.*.bias*.bin"), default=None):
        raise CpuinferError(f"{bias} is a bias, which is not supported in these folders")
    eos_ids = read_eos_ids(ini, "end_id")
    parsed = parsed._replace(architecture="LlamaForCausalLM", names=_NAMES, eos_ids=eos_ids)
    return parsed, tensors


def _read_ini(path: Path) -> ConfigFields:
    parser = configparser.ConfigParser(interpolation=None)
    try:
        parser.read_string(read_text(path), path.name)
    except configparser.Error as error:
        raise CpuinferError(
            f"{path} is not a valid INI file: {' '.join(str(error).split())}"
        ) from None
    if parser.sections() != ["llama"]:
        raise CpuinferError(
            f"{path} describes {parser.sections()}; of xFasterTransformer's folders only [llama] "
            "is supported, so give the Hugging Face folder that it was converted from"
        )
    return ConfigFields({key: _value(text) for key, text in parser["llama"].items()}, str(path))


def _value(text: str) -> Any:
    """Parses a value. The converter writes Python's `str` of numbers, lists, None and words."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None if text == "None" else text


def _as_config(ini: ConfigFields) -> dict[str, Any]:
    heads, head_size = ini.integer("head_num"), ini.integer("size_per_head")
    ini = ini.with_defaults({"activation_type": "silu"})
    read_activation(ini, "activation_type")
    rope = {"rope_theta": ini.number("rope_theta", 10000)}
    factor = ini.number("scaling_factor", 1)
    if ini.get("rope_type") is not None:
        rope |= {"rope_type": ini.choice("rope_type", "linear", "dynamic"), "factor": factor}
    elif factor != 1:  # Llama 3.1 and later end up so.
        cure = "the converter dropped the other RoPE settings; give the Hugging Face folder"
        raise ini.unsupported("scaling_factor", cure)
    return {
        "model_type": "llama",
        "vocab_size": ini.integer("vocab_size"),
        "hidden_size": ini.integer("hidden_size", heads * head_size),
        "intermediate_size": ini.integer("inter_size"),
        "num_hidden_layers": read_layer_count(ini, "num_layer"),
        "num_attention_heads": heads,
        "num_key_value_heads": ini.integer("kv_head_num", heads),
        "head_dim": head_size,
        "hidden_act": ini.get("activation_type"),
        "max_position_embeddings": ini.integer("max_pos_seq_len", 2048, minimum=2),
        "rms_norm_eps": ini.number("layernorm_eps", ini.number("rms_norm_eps", 1e-6)),
        "rope_parameters": rope,
    }


def _files(spec: ModelSpec) -> Iterator[tuple[str, str, tuple[int, ...]]]:
    """Yields each array's name in `_NAMES`, its file, and its shape, which no file records."""
    yield "lm_head.weight", "model.lm_head.weight.bin", (spec.vocab_size, spec.hidden_size)
    yield "model.wte.weight", "model.wte.bin", (spec.vocab_size, spec.hidden_size)
    for layer in (None, *range(len(spec.layers))):
        table = spec.tensors(layer)
        for role, tensor in table.items():
            if role not in ("embedding", "head"):
                source = _NAMES[role][0]
                name = f"model.{source.module.format(layer=layer)}.weight"
                if isinstance(tensor, ArraySpec):
                    yield name, f"{name}.bin", tensor.shape
                else:
                    yield name, f"{name}.0.bin", (tensor.inputs, module_rows(source, role, table))


def _checked(stored: DiskArray) -> DiskArray:
    with stored.file.open() as file:
        refuse_pointer(stored.path, file.read(64))
    if stored.file.size != stored.nbytes:
        raise CpuinferError(
            f"{stored.path} has {stored.file.size:,} bytes, but config.ini implies "
            f"{stored.nbytes:,} ({list(stored.shape)} of {stored.dtype.name}); "
            "convert the model again"
        )
    return stored
