"""Write a few random layers at a released model's widths, for `cpuinfer bench FOLDER --profile`.

The vocabulary shrinks with the number of layers, so that the output head keeps its share. With
all of a release's layers, the checkpoint has its full size.
"""

import argparse
from pathlib import Path
from typing import Any, NamedTuple

from compare.random_weights import write_config_and_tokenizer, write_weights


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


def write(release: Release, layers: int, folder: Path) -> None:
    vocab = release.vocab_size * layers // release.layers
    config = release.config | {"num_hidden_layers": layers, "vocab_size": vocab}
    if config["model_type"] == "gemma4_text":
        config["vocab_size_per_layer_input"] = vocab
    write_config_and_tokenizer(config, folder)
    write_weights(config, folder)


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
