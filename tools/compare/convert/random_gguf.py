"""`random_gguf TYPE SOURCE TARGET`: a GGUF file of random weights, from a config alone.

Quantising billions of weights would take long. So llama.cpp quantises a few rows of each matrix, in
the type that it gives that matrix, and the whole one is drawn from their blocks.
"""

import json
import math
import sys
import tempfile
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from .to_gguf import FILE, finish_file, quantize, start_file

Shapes = dict[str, tuple[int, ...]]
_SAMPLE_ROWS = 256


def _llama_layer(config: dict[str, Any], _: int) -> Shapes:
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    keys = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
    return {
        **dict.fromkeys(("attn_norm.weight", "ffn_norm.weight"), (hidden,)),
        **dict.fromkeys(("attn_q.weight", "attn_output.weight"), (hidden, hidden)),
        **dict.fromkeys(("attn_k.weight", "attn_v.weight"), (keys, hidden)),
        **dict.fromkeys(("ffn_gate.weight", "ffn_up.weight"), (inner, hidden)),
        "ffn_down.weight": (hidden, inner),
    }


def _qwen_mlp(config: dict[str, Any]) -> Shapes:
    hidden, experts = config["hidden_size"], config.get("num_experts")
    inner = config["moe_intermediate_size" if experts else "intermediate_size"]
    mlp = {"gate": (inner, hidden), "up": (inner, hidden), "down": (hidden, inner)}
    if not experts:
        return {f"ffn_{part}.weight": shape for part, shape in mlp.items()}
    return {
        "ffn_gate_inp_shexp.weight": (hidden,),
        "ffn_gate_inp.weight": (experts, hidden),
        **{f"ffn_{part}_exps.weight": (experts, *shape) for part, shape in mlp.items()},
        **{f"ffn_{part}_shexp.weight": shape for part, shape in mlp.items()},
    }


def _qwen_layer(config: dict[str, Any], index: int) -> Shapes:
    hidden, is_head = config["hidden_size"], index == config["num_hidden_layers"]
    shapes = _qwen_mlp(config)
    shapes |= dict.fromkeys(("attn_norm.weight", "post_attention_norm.weight"), (hidden,))
    if is_head:
        shapes |= {f"nextn.{part}norm.weight": (hidden,) for part in ("e", "h", "shared_head_")}
        shapes["nextn.eh_proj.weight"] = (hidden, 2 * hidden)
    if index % 4 == 3 or is_head:
        size = config["head_dim"]
        queries, keys = config["num_attention_heads"] * size, config["num_key_value_heads"] * size
        return shapes | {
            "attn_q.weight": (2 * queries, hidden),
            **dict.fromkeys(("attn_k.weight", "attn_v.weight"), (keys, hidden)),
            **dict.fromkeys(("attn_q_norm.weight", "attn_k_norm.weight"), (size,)),
            "attn_output.weight": (hidden, queries),
        }
    size, heads = config["linear_key_head_dim"], config["linear_num_value_heads"]
    channels = (2 * config["linear_num_key_heads"] + heads) * size
    return shapes | {
        "attn_qkv.weight": (channels, hidden),
        "attn_gate.weight": (heads * size, hidden),
        "ssm_conv1d.weight": (channels, config["linear_conv_kernel_dim"]),
        **dict.fromkeys(("ssm_a", "ssm_dt.bias"), (heads,)),
        **dict.fromkeys(("ssm_alpha.weight", "ssm_beta.weight"), (heads, hidden)),
        "ssm_norm.weight": (size,),
        "ssm_out.weight": (hidden, heads * size),
    }


def _blocks(config: dict[str, Any]) -> int:
    return config["num_hidden_layers"] + config.get("mtp_num_hidden_layers", 0)


def _shapes(config: dict[str, Any]) -> Shapes:
    vocabulary = (config["vocab_size"], config["hidden_size"])
    shapes: Shapes = {"token_embd.weight": vocabulary, "output.weight": vocabulary}
    shapes["output_norm.weight"] = vocabulary[1:]
    layer = _llama_layer if config["model_type"] == "llama" else _qwen_layer
    for index in range(_blocks(config)):
        shapes |= {f"blk.{index}.{name}": shape for name, shape in layer(config, index).items()}
    return shapes


def _start(folder: Path, config: dict[str, Any]) -> gguf.GGUFWriter:
    if config["model_type"] == "llama":
        return start_file(folder, "llama", config)
    architecture = "qwen35moe" if "num_experts" in config else "qwen35"
    writer = start_file(folder, architecture, config | {"num_hidden_layers": _blocks(config)})
    writer.add_nextn_predict_layers(config.get("mtp_num_hidden_layers", 0))
    writer.add_rope_dimension_sections([11, 11, 10, 0])
    if "num_experts" in config:
        writer.add_expert_count(config["num_experts"])
        writer.add_expert_used_count(config["num_experts_per_tok"])
        writer.add_expert_feed_forward_length(config["moe_intermediate_size"])
        writer.add_expert_shared_feed_forward_length(config["moe_intermediate_size"])
    writer.add_ssm_conv_kernel(config["linear_conv_kernel_dim"])
    writer.add_ssm_state_size(config["linear_key_head_dim"])
    writer.add_ssm_group_count(config["linear_num_key_heads"])
    writer.add_ssm_time_step_rank(config["linear_num_value_heads"])
    writer.add_ssm_inner_size(config["linear_num_value_heads"] * config["linear_key_head_dim"])
    writer.add_full_attention_interval(4)
    return writer


def _values(random: np.random.Generator, name: str, shape: tuple[int, ...]) -> np.ndarray:
    """Embeddings outweigh what layers add, so that tokens differ and spread over the experts."""
    noise = random.standard_normal(shape, np.float32)
    if name.endswith("norm.weight"):
        return 1 + noise / 50
    if name == "token_embd.weight":
        return noise
    return -np.abs(noise) / 10 if name.endswith("ssm_a") else noise / 50


def write(dtype: str, config: dict[str, Any], target: Path, spare: Path) -> None:
    random, shapes = np.random.default_rng(0), _shapes(config)
    writer = _start(target, config)
    for name, shape in shapes.items():
        if len(shape) == 3:
            shape = (shape[0], 1, shape[2])
        elif len(shape) == 2 and "conv1d" not in name:
            shape = (min(shape[0], _SAMPLE_ROWS), shape[1])
        writer.add_tensor(name, _values(random, name, shape))
    finish_file(writer)
    quantize(dtype, target, spare)

    writer = _start(target, config)
    for sample in gguf.GGUFReader(spare / FILE).tensors:
        shape, kind = shapes[sample.name], sample.tensor_type
        inputs, size = gguf.GGML_QUANT_SIZES[kind]
        if inputs == 1:
            writer.add_tensor(sample.name, _values(random, sample.name, shape))
            continue
        blocks = sample.data.reshape(-1, size)
        drawn = blocks[random.integers(0, len(blocks), math.prod(shape) // inputs)]
        writer.add_tensor(sample.name, drawn.reshape(*shape[:-1], -1), raw_dtype=kind)
    finish_file(writer)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        described = json.loads(Path(sys.argv[2], "config.json").read_text())
        write(sys.argv[1], described, Path(sys.argv[3]), Path(folder))
