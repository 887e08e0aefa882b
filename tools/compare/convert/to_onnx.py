"""`to_onnx DTYPE SOURCE TARGET`: an embedder to ONNX in fp32, or that graph to int8."""

import shutil
import sys
from pathlib import Path

import onnx
import onnxruntime

FILE = "model.onnx"


def export(source: Path, target: Path) -> None:
    import torch
    from onnxruntime.transformers.optimizer import optimize_model

    from .encoder import Encoder, example

    inputs, path = example(), str(target / FILE)
    torch.onnx.export(
        Encoder(source, target, "eager"),
        tuple(inputs.values()),
        path,
        input_names=list(inputs),
        dynamic_axes={name: {0: "texts", 1: "tokens"} for name in inputs},
        dynamo=False,
    )
    optimize_model(path, "bert", opt_level=0).save_model_to_file(path)  # Fuses what it can.


def quantize(source: Path, target: Path) -> None:
    from onnxruntime.quantization import quantize_dynamic

    options = {"DefaultTensorType": onnx.TensorProto.FLOAT}  # Fused nodes declare no types.
    quantize_dynamic(source / FILE, target / FILE, per_channel=True, extra_options=options)
    shutil.copy(source / "tokenizer.json", target)


if __name__ == "__main__":
    onnxruntime.disable_telemetry_events()
    (export if sys.argv[1] == "fp16" else quantize)(Path(sys.argv[2]), Path(sys.argv[3]))
