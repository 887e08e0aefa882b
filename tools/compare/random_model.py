"""A few layers of a large model with random weights, for its widths without its download."""

import os
import shutil
from pathlib import Path
from typing import Any

from cpuinfer.terminal import notice

from .random_weights import write_config_and_tokenizer, write_weights

_QWEN3_5 = {
    "num_attention_heads": 16,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "max_position_embeddings": 32768,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
}
CONFIGS: dict[str, dict[str, Any]] = {
    # An eighth of its layers and of its vocabulary, so that the head keeps its share of a step.
    "random-llama3-8b": {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "num_hidden_layers": 4,
        "vocab_size": 16384,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "max_position_embeddings": 16384,
        "rms_norm_eps": 1e-5,
        "rope_theta": 500000.0,
        "tie_word_embeddings": False,
        "torch_dtype": "bfloat16",
    },
    # A tenth of Qwen3.5-35B-A3B: three delta nets and one attention. It exists only as GGUF files.
    "random-qwen3.5-35b-a3b": {
        "model_type": "qwen3_5_moe_text",
        "num_hidden_layers": 4,
        "vocab_size": 24832,
        "hidden_size": 2048,
        "num_key_value_heads": 2,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        **_QWEN3_5,
    },
    # All of Qwen3.5-9B's text, with its draft head. It too exists only as GGUF files.
    "random-qwen3.5-9b": {
        "model_type": "qwen3_5_text",
        "num_hidden_layers": 32,
        "mtp_num_hidden_layers": 1,
        "vocab_size": 248320,
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "num_key_value_heads": 4,
        **_QWEN3_5,
    },
}


def built(config: dict[str, Any], folder: Path) -> Path:
    """`folder`, with this config, a tokenizer, and a Llama's weights. It is whole if it exists."""
    if not folder.exists():
        notice(f"Writing random weights to {folder}")
        partial = folder.with_name(f"{folder.name}.{os.getpid()}")
        try:
            write_config_and_tokenizer(config, partial)
            if config["model_type"] == "llama":
                write_weights(config, partial)
            partial.rename(folder)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
    return folder
