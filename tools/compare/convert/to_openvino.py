"""`to_openvino DTYPE SOURCE TARGET`: a checkpoint to fp16, or that export to int8 or int4."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

STEM = "openvino_model"


def export(source: Path, target: Path) -> None:
    command = [sys.executable, "-m", "optimum.commands.optimum_cli", "export", "openvino"]
    options = ["--task", "text-generation-with-past", "--weight-format", "fp16"]
    sys.exit(subprocess.call([*command, "--model", str(source), *options, str(target)]))


def compress(dtype: str, source: Path, target: Path) -> None:
    import nncf
    import openvino

    model = openvino.Core().read_model(source / f"{STEM}.xml")
    if dtype == "int8":
        model = nncf.compress_weights(model, mode=nncf.CompressWeightsMode.INT8_ASYM)
    else:
        config = json.loads((source / "config.json").read_text())
        widths = [config[key] for key in ("hidden_size", "intermediate_size") if key in config]
        group = next((size for size in (128, 64) if all(w % size == 0 for w in widths)), 32)
        # By default the output matrix keeps 8 bits, and so takes longer to read.
        model = nncf.compress_weights(
            model, mode=nncf.CompressWeightsMode.INT4_ASYM, group_size=group, all_layers=True
        )
    shutil.copytree(source, target, ignore=shutil.ignore_patterns(f"{STEM}.*"), dirs_exist_ok=True)
    openvino.save_model(model, target / f"{STEM}.xml", compress_to_fp16=False)


if __name__ == "__main__":
    if sys.argv[1] == "fp16":
        export(Path(sys.argv[2]), Path(sys.argv[3]))
    else:
        compress(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]))
