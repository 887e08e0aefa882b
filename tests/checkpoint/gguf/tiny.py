"""The tiny models in `files/`: cases, without the settings that GGUF has no place for."""

import re
from pathlib import Path

import gguf
import torch

from tests.checkpoint.cases import CASES
from tests.checkpoint.cases.latent import yarn
from tests.checkpoint.cases.plain import text
from tests.checkpoint.reference import random_model

FILES = Path(__file__).with_name("files")
# Rows of 256, which the K types need. It is Q4_K_M, in two files.
WIDE = text("llama", hidden_size=256, intermediate_size=64, head_dim=16, num_hidden_layers=1)
SPLIT = FILES / "wide-Q4_K_M-00001-of-00002.gguf"

_NO_WINDOW = {"use_sliding_window": False}
_DELTA = {"linear_key_head_dim": 16, "linear_value_head_dim": 32, "num_hidden_layers": 2}
_GRANITE4 = {"num_hidden_layers": 2, "layer_types": ["mamba", "attention"]}
_LATENT = {"kv_lora_rank": 64, "qk_nope_head_dim": 32, "n_shared_experts": 1}
_LATENT |= {"rope_scaling": yarn(every=1.3)["rope_scaling"]}  # GGUF has one of its two weights.
_QWEN4 = {**_DELTA, "hidden_size": 64, "hc_lowrank": 32, "indexer_n_heads": 4, "eos_token_id": 25}
_CHANGES = {
    "llama-biases": {"hidden_act": "silu"},
    "llama-linear": {},
    "llama3": {},
    "mixtral": {"sliding_window": None, "intermediate_size": 32},
    "qwen2-yarn": {},
    "qwen2-moe": {**_NO_WINDOW, "decoder_sparse_step": 1, "num_hidden_layers": 1},
    "qwen3": {"attention_bias": False},
    "qwen3-moe": {**_NO_WINDOW, "mlp_only_layers": [], "norm_topk_prob": True},
    "gemma": {"hidden_act": "gelu_pytorch_tanh"},
    "gemma2": {"query_pre_attn_scalar": 32},
    "gemma3": {
        "query_pre_attn_scalar": 16,
        "head_dim": 16,
        "num_hidden_layers": 6,
        "sliding_window_pattern": 6,
    },
    "phi3": {},
    "phi3-longrope": {},
    "granite": {},
    "granite-moe": {"intermediate_size": 32},
    "smollm3": {"num_hidden_layers": 4},
    "gpt2": {"n_embd": 64, "n_head": 4, "n_ctx": 128},
    "qwen3.5": {**_DELTA, "attention_bias": False},
    "qwen3.5-moe": _DELTA,
    "qwen3-next": {**_DELTA, "mlp_only_layers": [], "norm_topk_prob": True},
    "gpt-oss": {"swiglu_limit": 7.0, "intermediate_size": 32},
    "gemma4": {"hidden_size_per_layer_input": 32},
    "gemma4-moe": {},
    "lfm2": {"conv_bias": False},
    "lfm2-moe": {"routed_scaling_factor": 1.0},
    "granite4": {**_GRANITE4, "intermediate_size": 32},
    "granite4-dense": {**_GRANITE4, "position_embedding_type": "nope", "mamba_proj_bias": False}
    | {"num_experts_per_tok": 0},
    "glm4": {},
    "glm4-moe": {"n_routed_experts": 8},
    "ministral3": {"sliding_window": None},
    "nemotron": {"hybrid_override_pattern": "ME*", "num_hidden_layers": 3},
    "nemotron-latent-stacked": {"hybrid_override_pattern": "ME*", "num_hidden_layers": 3},
    "glm": {"head_dim": 16, "attention_bias": True, "seq_length": 128},
    "lfm3": {"attention_bias": False, "num_hidden_layers": 3}
    | {"layer_types": ["sliding_attention", "conv", "full_attention"]},
    "deepseek-v2": _LATENT,
    "deepseek-v3": {**_LATENT, "attention_bias": False, "q_lora_rank": 32},
    "glm4-moe-lite": {**_LATENT, "mlp_layer_types": ["dense", "sparse"], "rope_scaling": None}
    | {"num_attention_heads": 3, "num_key_value_heads": 3},
    "qwen4-moe": {**_QWEN4, "model_type": "qwen4_exp_text", "ple_layer_ids": [1]}
    | {"ple_embed_dim": 128, "heads_per_ngram": 2, "num_experts": 3},
    "qwen2-vision": {},
    "qwen3-vision": {},
}
CONFIGS = {name: CASES[name].config | changes for name, changes in _CHANGES.items()}
CONFIGS["nemotron-dense"] = CONFIGS["nemotron"] | {"hybrid_override_pattern": "M*-"}
for _config in CONFIGS.values():
    if _config.get("intermediate_size") == 88:  # Whole blocks make smaller files.
        _config["intermediate_size"] = 32
    if "moe_intermediate_size" in _config:
        _config["moe_intermediate_size"] = 32

FP8_QWEN4 = CONFIGS["qwen4-moe"] | {"model_type": "qwen4_moe_text", "hc_lowrank": 4}


def rounded_model(name):
    """With weights that Q4_0 holds exactly, so that they are the file's dequantised weights."""
    model, kind = random_model(CONFIGS[name]), gguf.GGMLQuantizationType.Q4_0
    for key, parameter in model.named_parameters():
        turned = ".c_" in key or (name == "gpt-oss" and ".experts." in key)
        if parameter.ndim < 2 or key.endswith("bias"):
            continue
        parts = [parameter.data.mT if turned else parameter.data]
        if "kv_b_proj" in key:  # The converter transposes each head's keys.
            heads = parameter.data.unflatten(0, (model.config.num_attention_heads, -1))
            plain = model.config.qk_nope_head_dim
            parts = [heads[:, :plain].mT, heads[:, plain:]]
        for rows in parts:
            if rows.shape[-1] % 32 == 0:
                blocks = gguf.quantize(rows.contiguous().numpy(), kind)
                rows.copy_(torch.from_numpy(gguf.dequantize(blocks, kind)))
    return model


def is_fp8(name, weight):
    """Which weights of `fp8_model` are in FP8: its n-gram table, and most matrices."""
    return weight.ndim > 1 and re.search(
        r"_attn\.\w+_proj|experts?\.|ngram_embedding\.|lm_head", name
    )


def fp8_model():
    """A `qwen4_moe` whose weights FP8 holds exactly, with any scale from 2^-4 to 2^-7."""
    model = random_model(FP8_QWEN4)
    for name, parameter in model.named_parameters():
        if is_fp8(name, parameter):
            parameter.data = (parameter.data * 16).to(torch.float8_e4m3fn).float() / 16
    return model


def write_metadata(path, values, tensors=()):
    """Any GGUF file, by the gguf library. `tensors` are a reader's."""
    writer = gguf.GGUFWriter(path, values["general.architecture"])
    for key, value in values.items():
        if value is not None and key != "general.architecture":
            kind = gguf.GGUFValueType.get_type(value)
            each = kind.UINT64 if key.endswith("multipliers") else None
            writer.add_key_value(key, value, kind.UINT32 if kind == kind.INT32 else kind, each)
    for tensor in tensors:
        # As int8, blocks may be of a type that the library does not know.
        shape = tensor.shape[::-1].tolist() if tensor.data.dtype == "int8" else None
        writer.add_tensor(tensor.name, tensor.data, shape, tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def edited(name, path, changes, tensors=list):
    """A copy of a file. None removes a key, and `tensors` changes their list."""
    reader = gguf.GGUFReader(FILES / f"{name}.gguf")
    values = {key: f.contents() for key, f in reader.fields.items() if not key.startswith("GGUF.")}
    return write_metadata(path, values | changes, tensors(reader.tensors))
