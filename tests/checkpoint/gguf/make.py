"""`python -m tests.checkpoint.gguf.make [NAME...]` writes the tiny models in `files/`.

It imports `llama_cpp`, and `conversion` and `gguf` from a llama.cpp checkout.
"""

import json
import re
import shutil
import sys
import tempfile
import zlib
from pathlib import Path

import conversion
import gguf
import llama_cpp
import torch
from conversion.base import ModelType, get_model_architecture

from cpuinfer.text.tokenizer.byte_level import byte_alphabet
from tests.checkpoint.checks import edited_tensors
from tests.checkpoint.gguf.tiny import (
    CONFIGS,
    FILES,
    FP8_QWEN4,
    SPLIT,
    WIDE,
    fp8_model,
    is_fp8,
    rounded_model,
)
from tests.checkpoint.reference import random_model

SPECIALS = ["<|im_start|>", "<|im_end|>", "<|endoftext|>"]
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def write_vocabulary(writer, size):
    tokens = [*SPECIALS, *byte_alphabet(), "th"]
    padding = [f"[PAD{token}]" for token in range(len(tokens), size)]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens + padding)
    writer.add_token_types([3] * len(SPECIALS) + [1] * 257 + [5] * len(padding))
    writer.add_token_merges(["t h"])
    writer.add_eos_token_id(2)
    writer.add_chat_template(TEMPLATE)


def convert(model, config, folder, edit=None, ftype=gguf.LlamaFileType.ALL_F32, **options):
    """By llama.cpp's converter, but for the vocabulary, since the model has none."""
    model.save_pretrained(folder)
    settings = json.loads((folder / "config.json").read_text())
    if config["model_type"] in ("granitemoehybrid", "gemma4_text"):  # As releases spell them.
        settings |= config
    if config["model_type"] == "nemotron_h" and "E" not in config["hybrid_override_pattern"]:
        settings["hybrid_override_pattern"] = config["hybrid_override_pattern"]
        settings = {
            k: v for k, v in settings.items() if not re.search("expert|moe|^(n|topk)_group$", k)
        }
    if settings.get("q_lora_rank", 0) is None:  # llama.cpp knows such models by their size.
        settings["q_lora_rank"] = 0
    if "linear_num_key_heads" in config:  # Releases have a last layer that predicts ahead.
        settings["mtp_num_hidden_layers"] = 1
        kinds = settings["layer_types"]  # Qwen4's, as releases spell them.
        settings["layer_types"] = [k if "linear" in k else "full_attention" for k in kinds]
    if edit:
        with edited_tensors(folder) as tensors:
            edit(settings, tensors)
    (folder / "config.json").write_text(json.dumps(settings))
    size = config.get("text_config", config)["vocab_size"]
    vocabulary = {"model": {"vocab": [""] * size}, "added_tokens": []}
    (folder / "tokenizer.json").write_text(json.dumps(vocabulary))  # Gemma's is counted.
    kind = conversion.get_model_class(get_model_architecture(settings, ModelType.TEXT))
    made = kind(folder, ftype, folder / "f.gguf", hparams=settings, **options)
    made = getattr(made, "impl", made)  # Mistral 3's class only picks another.
    made.set_vocab = lambda: write_vocabulary(made.gguf_writer, size)
    made.write()
    return min(folder.glob("*.gguf"))


def as_fp8_release(settings, tensors):
    """Quantises a `qwen4_moe` by tensor, adds an MTP layer, and names it as the converter wants."""
    settings["architectures"] = ["Qwen4ExpForCausalLM"]
    settings["quantization_config"] = {"quant_method": "modelopt", "quant_algo": "FP8"}
    for name, weight in list(tensors.items()):
        if name.startswith(("model.layers.1.", "model.hyper_connection_mixer.")):
            copy = name.replace("model.", "mtp.").replace("layers.1.", "layers.0.")
            tensors[copy] = weight.clone()
    for name in ("mtp.fc_embedding.weight", "mtp.fc_hidden.weight"):
        tensors[name] = torch.eye(settings["hidden_size"])
    for name, weight in list(tensors.items()):
        if is_fp8(name, weight):
            module = re.sub(r"(\.shard_\d+)?\.weight$", "", name)  # A table has one scale.
            scale = 2.0 ** -(4 + zlib.crc32(module.encode()) % 4)
            tensors[name] = (weight / scale).to(torch.float8_e4m3fn)
            tensors[f"{module}.weight_scale"] = torch.tensor(scale)
            if "q_proj" in name:
                tensors[f"{module}.input_scale"] = torch.tensor(0.5)


def quantize(source, target, ftype, **options):
    params = llama_cpp.llama_model_quantize_default_params()
    for key, value in {"ftype": ftype, "nthread": 1, **options}.items():
        setattr(params, key, value)
    if llama_cpp.llama_model_quantize(bytes(source), bytes(target), params):
        sys.exit(f"llama.cpp could not quantise {target.name}")


def make(name, folder):
    if name == "wide":
        source = convert(random_model(WIDE), WIDE, folder, split_max_tensors=7)
        stem = SPLIT.with_name("wide-Q4_K_M")
        quantize(source, stem, llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_K_M, keep_split=True)
    elif name == "qwen4-fp8":
        auto = gguf.LlamaFileType.GUESSED  # The default, which keeps FP8.
        source = convert(fp8_model(), FP8_QWEN4, folder, as_fp8_release, auto)
        shutil.copy(source, FILES / f"{name}.gguf")
    else:
        source = convert(rounded_model(name), CONFIGS[name], folder)
        quantize(source, FILES / f"{name}.gguf", llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_0, pure=True)


if __name__ == "__main__":
    for name in sys.argv[1:] or [*CONFIGS, "wide", "qwen4-fp8"]:
        with tempfile.TemporaryDirectory() as folder:
            make(name, Path(folder))
