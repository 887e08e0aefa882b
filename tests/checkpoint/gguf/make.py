"""`python -m tests.checkpoint.gguf.make [NAME...]` writes the tiny models in `files/`.

It imports `llama_cpp`, and `conversion` and `gguf` from a llama.cpp checkout.
"""

import json
import re
import sys
import tempfile
from pathlib import Path

import conversion
import gguf
import llama_cpp

from cpuinfer.text.tokenizer.byte_level import byte_alphabet
from tests.checkpoint.gguf.tiny import CONFIGS, FILES, SPLIT, WIDE, rounded_model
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


def convert(model, config, folder, **options):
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
    (folder / "config.json").write_text(json.dumps(settings))
    size = config.get("text_config", config)["vocab_size"]
    vocabulary = {"model": {"vocab": [""] * size}, "added_tokens": []}
    (folder / "tokenizer.json").write_text(json.dumps(vocabulary))  # Gemma's is counted.
    kind = conversion.get_model_class(settings["architectures"][0])
    made = kind(folder, gguf.LlamaFileType.ALL_F32, folder / "f.gguf", hparams=settings, **options)
    made = getattr(made, "impl", made)  # Mistral 3's class only picks another.
    made.set_vocab = lambda: write_vocabulary(made.gguf_writer, size)
    made.write()
    return min(folder.glob("*.gguf"))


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
    else:
        source = convert(rounded_model(name), CONFIGS[name], folder)
        quantize(source, FILES / f"{name}.gguf", llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_0, pure=True)


if __name__ == "__main__":
    for name in sys.argv[1:] or [*CONFIGS, "wide"]:
        with tempfile.TemporaryDirectory() as folder:
            make(name, Path(folder))
