"""`python -m tests.heads.make_gguf` writes the tiny GGUF files that have draft heads.

It needs what `tests.checkpoint.gguf.make` needs.
"""

import shutil
import tempfile
from pathlib import Path

import conversion
import gguf

from tests.checkpoint.gguf.make import convert
from tests.checkpoint.gguf.tiny import FILES
from tests.heads.checkpoints import ASSISTANT, TARGETS, assistant_model, with_prediction_layer


def write(name, model, config, edit=None):
    with tempfile.TemporaryDirectory() as folder:
        made = convert(model, config, Path(folder), edit, gguf.LlamaFileType.MOSTLY_Q8_0)
        shutil.copy(made, FILES / f"heads/{name}.gguf")


def write_target(name, suffix=""):
    model, head, _ = with_prediction_layer(name)

    def add_head(settings, tensors):
        tensors |= head
        if "qwen" not in name:
            settings["num_nextn_predict_layers"] = 1
            for key in [key for key in head if ".experts." in key]:
                tensors |= _one_by_one(key, tensors.pop(key))
        if "qwen4" in name:
            settings["architectures"] = ["Qwen4ExpForCausalLM"]

    write(name + suffix, model, TARGETS[name], add_head)


def _one_by_one(name, stack):
    """A module for each expert, as releases have them."""
    block, _, parts = name.rpartition(".")
    parts = parts.removesuffix("_proj").split("_")
    return {
        f"{block}.{expert}.{part}_proj.weight": matrix.clone()
        for expert, matrices in enumerate(stack)
        for part, matrix in zip(parts, matrices.chunk(len(parts)), strict=True)
    }


def as_released(settings, tensors):
    settings["text_config"] |= ASSISTANT["text_config"]


if __name__ == "__main__":
    for name in ("qwen3.5", "qwen4-moe", "glm4-moe"):
        write_target(name)
    write("gemma4-assistant", assistant_model(), ASSISTANT, as_released)
    converter = conversion.get_model_class("Qwen3_5ForCausalLM")
    converter.no_mtp = True
    write_target("qwen3.5", "-headless")
    converter.no_mtp, converter.mtp_only = False, True
    write_target("qwen3.5", "-head")
