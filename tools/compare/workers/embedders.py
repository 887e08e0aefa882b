"""Each engine as an embedder, imported only when it is the one to run."""

from importlib.metadata import version

from .embedding import BATCH_SIZES, Embed, Embedder, padded_batches
from .protocol import Setup, answer, assign, read_setup


def cpuinfer(setup: Setup) -> Embed:
    """Options are settings of `LLM`. It packs its own batches."""
    from cpuinfer import LLM

    llm = LLM(setup.model, dtype=setup.dtype, threads=setup.threads, quiet=True, **setup.options)
    return lambda texts, _: [result.outputs.embedding for result in llm.embed(texts)]


def sentence_transformers(setup: Setup) -> Embed:
    """In fp32. Options are arguments of `SentenceTransformer`. It sorts texts by length."""
    import torch
    from sentence_transformers import SentenceTransformer

    torch.set_num_threads(setup.threads)
    model = SentenceTransformer(setup.model, device="cpu", **setup.options).float()
    return lambda texts, size: model.encode(texts, batch_size=size, show_progress_bar=False)


def onnxruntime(setup: Setup) -> Embed:
    """Options are fields of `SessionOptions`."""
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    assign(options, {"intra_op_num_threads": setup.threads, **setup.options})
    session = onnxruntime.InferenceSession(f"{setup.model}/model.onnx", options)
    return padded_batches(setup.model, lambda inputs: session.run(None, inputs)[0])


def openvino(setup: Setup) -> Embed:
    """Options are properties of the CPU device."""
    import openvino

    properties = {"INFERENCE_NUM_THREADS": setup.threads, **setup.options}
    model = openvino.Core().compile_model(f"{setup.model}/model.xml", "CPU", properties)
    return padded_batches(setup.model, lambda inputs: model(inputs)[0])


ENGINES = {
    "cpuinfer": cpuinfer,
    "sentence-transformers": sentence_transformers,
    "onnxruntime": onnxruntime,
    "openvino": openvino,
}

if __name__ == "__main__":
    setup = read_setup()
    facts = {"version": version(setup.engine), **setup.options}
    sizes = BATCH_SIZES[:1] if setup.engine == "cpuinfer" else BATCH_SIZES
    answer(Embedder(ENGINES[setup.engine](setup), facts, sizes))
