"""`python -m tests.adapters.make_gguf CONVERTER` writes the tiny GGUF adapters.

CONVERTER is llama.cpp's `convert_lora_to_gguf.py`.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.adapters.checkpoints import GGUF_ADAPTERS, GGUF_FILES, random_adapter
from tests.checkpoint.gguf.tiny import rounded_model

if __name__ == "__main__":
    GGUF_FILES.mkdir(exist_ok=True)
    for name, modules in GGUF_ADAPTERS.items():
        with tempfile.TemporaryDirectory() as folder:
            base, adapter = Path(folder, "base"), Path(folder, "adapter")
            model = rounded_model(name)
            model.save_pretrained(base)
            config = json.loads((base / "config.json").read_text())
            (base / "config.json").write_text(json.dumps(config | {"mtp_num_hidden_layers": 1}))
            random_adapter(model, adapter, target_modules=modules)
            target = GGUF_FILES / f"{name}.gguf"
            flags = ["--base", base, "--outtype", "f16", "--outfile", target]
            subprocess.run([sys.executable, sys.argv[1], *flags, adapter], check=True)
