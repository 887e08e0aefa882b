"""Lays out a tiny Llama as xFasterTransformer's converter does."""

import json

import numpy as np
from safetensors.torch import load_file


def write_xft(source, folder, section="llama", **changes):
    """A change to None leaves that key out."""
    config = json.loads((source / "config.json").read_text())
    settings = {
        "model_name": "100% tiny",
        "head_num": config["num_attention_heads"],
        "kv_head_num": config["num_key_value_heads"],
        "hidden_size": config["hidden_size"],
        "size_per_head": config["head_dim"],
        "inter_size": config["intermediate_size"],
        "max_pos_seq_len": config["max_position_embeddings"],
        "num_layer": config["num_hidden_layers"],
        "layernorm_eps": config["rms_norm_eps"],
        "layernorm_type": "pre_layernorm",
        "activation_type": "silu",
        "rope_theta": 10000.0,
        "scaling_factor": 1.0,
        "rope_type": "null",
        "has_post_decoder_layernorm": 1,
        "vocab_size": config["vocab_size"],
        "start_id": 1,
        "end_id": 2,
        "weight_data_type": "fp16",
    } | changes
    lines = [f"{key} = {value}\n" for key, value in settings.items() if value is not None]
    folder.mkdir(exist_ok=True)
    (folder / "config.ini").write_text(f"[{section}]\n" + "".join(lines))

    dtype = np.float32 if settings["weight_data_type"] == "fp32" else np.float16
    weights = {
        name.removeprefix("model.").removesuffix(".weight"): tensor.float().numpy().astype(dtype)
        for path in source.glob("*.safetensors")
        for name, tensor in load_file(path).items()
    }
    arrays = {
        "wte": weights["embed_tokens"],
        "lm_head.weight": weights["lm_head"],
        "final_layernorm.weight": weights["norm"],
    }
    for layer in (f"layers.{index}." for index in range(config["num_hidden_layers"])):
        fused = np.concatenate([weights[f"{layer}self_attn.{role}_proj"] for role in "qkv"])
        arrays[f"{layer}attention.query_key_value.weight.0"] = fused.T
        arrays[f"{layer}attention.dense.weight.0"] = weights[f"{layer}self_attn.o_proj"].T
        for module in ("input_layernorm", "post_attention_layernorm"):
            arrays[f"{layer}{module}.weight"] = weights[layer + module]
        for module in ("mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"):
            arrays[f"{layer}{module}.weight.0"] = weights[layer + module].T
    for name, array in arrays.items():
        array.tofile(folder / f"model.{name}.bin")
    return folder
