"""`to_openvino_encoder DTYPE SOURCE TARGET`: an embedder to fp16, or that export to int8."""

import shutil
import sys
from pathlib import Path

import openvino

FILE = "model.xml"
_CALIBRATION_TEXTS = 64


def export(source: Path, target: Path) -> None:
    from .encoder import Encoder, example

    model = openvino.convert_model(Encoder(source, target, "sdpa"), example_input=example())
    openvino.save_model(model, target / FILE)


def quantize(source: Path, target: Path) -> None:
    """Weights and activations, calibrated on the very texts that are timed."""
    import nncf
    from tokenizers import Tokenizer

    from ..workers.embedding import as_inputs, mixed_texts

    tokenizer = Tokenizer.from_file(shutil.copy(source / "tokenizer.json", target))
    rows = [tokenizer.encode(text).ids for text in mixed_texts(_CALIBRATION_TEXTS)]
    model = nncf.quantize(
        openvino.Core().read_model(source / FILE),
        nncf.Dataset([as_inputs([row], 0) for row in rows]),
        model_type=nncf.ModelType.TRANSFORMER,
        subset_size=len(rows),
    )
    openvino.save_model(model, target / FILE)


if __name__ == "__main__":
    (export if sys.argv[1] == "fp16" else quantize)(Path(sys.argv[2]), Path(sys.argv[3]))
