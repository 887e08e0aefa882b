"""`to_gguf DTYPE SOURCE TARGET`: a Llama checkpoint to fp16, or that file to another type."""

import json
import sys
from pathlib import Path
from typing import Any

import gguf
import llama_cpp

FILE = "model.gguf"


def _rope(config: dict[str, Any]) -> dict[str, Any]:
    return config.get("rope_parameters") or config.get("rope_scaling") or {}


def _head_size(config: dict[str, Any]) -> int:
    return config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]


def start_file(target: Path, architecture: str, config: dict[str, Any]) -> gguf.GGUFWriter:
    """Return a writer that has the keys which all architectures share."""
    heads, head_size = config["num_attention_heads"], _head_size(config)
    writer = gguf.GGUFWriter(target / FILE, architecture)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(
        config.get("intermediate_size") or config["moe_intermediate_size"]
    )
    writer.add_head_count(heads)
    writer.add_head_count_kv(config.get("num_key_value_heads") or heads)
    writer.add_key_length(head_size)
    writer.add_value_length(head_size)
    writer.add_rope_dimension_count(head_size if architecture == "llama" else head_size // 4)
    writer.add_rope_freq_base(_rope(config).get("rope_theta") or config.get("rope_theta", 10000))
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_tokenizer_model("none")  # Workers are given token ids.
    return writer


def convert(source: Path, target: Path) -> None:
    from safetensors import safe_open

    config = json.loads((source / "config.json").read_text(encoding="utf-8-sig"))
    rope = _rope(config)
    scaled = rope.get("rope_type", rope.get("type", "default")) != "default"
    if config.get("model_type") != "llama" or scaled or "quantization_config" in config:
        sys.exit("only unquantised Llama checkpoints without RoPE scaling are converted to GGUF")

    writer, head_size = start_file(target, "llama", config), _head_size(config)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for path in sorted(source.glob("*.safetensors")):
        with safe_open(path, "pt") as shard:
            for name in shard.keys():  # noqa: SIM118 - it is not iterable
                if name.endswith("inv_freq"):
                    continue
                tensor = shard.get_tensor(name)
                if ".q_proj." in name or ".k_proj." in name:
                    # transformers rotates a head's two halves, and llama.cpp its adjacent pairs.
                    halves = tensor.reshape(-1, 2, head_size // 2, *tensor.shape[1:])
                    tensor = halves.transpose(1, 2).reshape(tensor.shape)
                tensor = tensor.half() if tensor.ndim == 2 else tensor.float()
                new_name = names.get_name(name, try_suffixes=(".weight", ".bias"))
                if new_name is None:
                    sys.exit(f"GGUF has no name for the tensor {name}")
                writer.add_tensor(new_name, tensor.numpy())
    finish_file(writer)


def finish_file(writer: gguf.GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def quantize(dtype: str, source: Path, target: Path) -> None:
    params = llama_cpp.llama_model_quantize_default_params()
    nearest = {"bf16": "BF16", "int8": "Q8_0", "int4": "Q4_0"}
    params.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{nearest.get(dtype, dtype)}")
    # By default the output matrix keeps more bits, and so takes longer to read.
    params.pure = dtype in nearest
    if llama_cpp.llama_model_quantize(bytes(source / FILE), bytes(target / FILE), params):
        sys.exit(f"llama.cpp could not quantise {source / FILE}")


if __name__ == "__main__":
    if sys.argv[1] == "fp16":
        convert(Path(sys.argv[2]), Path(sys.argv[3]))
    else:
        quantize(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]))
