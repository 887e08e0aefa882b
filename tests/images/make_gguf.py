"""`python -m tests.images.make_gguf` writes the tiny GGUF models that have projectors.

It needs what `tests.checkpoint.gguf.make` needs.
"""

import json
import shutil
import tempfile
from pathlib import Path

import conversion
import gguf

from tests.checkpoint.gguf.make import convert
from tests.images.checkpoints import FAMILIES, GGUF_FAMILIES, GGUF_FILES, write_family

HALF = gguf.LlamaFileType.MOSTLY_F16


def write(name, folder):
    config = FAMILIES[name].config
    model = write_family(name, folder)
    target = GGUF_FILES / name
    target.mkdir(parents=True, exist_ok=True)

    def as_released(settings, tensors):
        settings["text_config"] |= config["text_config"]
        if name == "idefics3":
            settings["text_config"]["architectures"] = ["VLlama3ForCausalLM"]
        if name == "gemma4-unified":
            settings["audio_config"] = {"audio_embed_dim": 32}
        for key in [key for key in tensors if name == "gemma3" and "vision_tower" in key]:
            tensors[key.replace("tower.", "tower.vision_model.")] = tensors.pop(key)

    shutil.move(convert(model, config, folder, as_released, HALF), target / "model.gguf")
    architecture = json.loads((folder / "config.json").read_text())["architectures"][0]
    projector = conversion.get_model_class(architecture, mmproj=True)(
        folder, HALF, folder / "p.gguf"
    )
    if window := config["vision_config"].get("window_size"):  # The converter assumes the usual.
        projector.gguf_writer.add_uint32("clip.vision.window_size", window)
    projector.write()
    shutil.move(min(folder.glob("*.gguf")), target / "mmproj-F16.gguf")


if __name__ == "__main__":
    conversion.get_model_class("Qwen3_5ForConditionalGeneration").no_mtp = True
    for name in GGUF_FAMILIES:
        with tempfile.TemporaryDirectory() as folder:
            write(name, Path(folder))
