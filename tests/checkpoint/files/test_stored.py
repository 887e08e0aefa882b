import os
import threading
import time

import numpy as np
import pytest

from cpuinfer import LLM
from cpuinfer.model.weights import loader
from tests.checkpoint.gguf.tiny import SPLIT
from tests.support.tiny import write_llama

LAYOUTS = {
    "awq": lambda outputs, inputs: (inputs, outputs // 8),
    "gptq": lambda outputs, inputs: (inputs // 8, outputs),
}


@pytest.mark.parametrize("method", LAYOUTS)
def test_a_matrix_stored_by_columns_is_read_once_in_wide_bands(tmp_path, monkeypatch, method):
    def pack(tensors):
        for name in [name for name in tensors if "_proj" in name]:
            (outputs, inputs), module = tensors.pop(name).shape, name.removesuffix(".weight")
            tensors[f"{module}.qweight"] = np.ones(LAYOUTS[method](outputs, inputs), np.int32)
            tensors[f"{module}.qzeros"] = np.ones((inputs // 32, outputs // 8), np.int32)
            tensors[f"{module}.scales"] = np.ones((inputs // 32, outputs), np.float16)

    def preadv(file, views, offset, read=os.preadv):
        reads.append(read(file, views, offset))
        return reads[-1]

    settings = {"quant_method": method, "bits": 4, "group_size": 32}
    write_llama(tmp_path, edit=pack, intermediate_size=4096, quantization_config=settings)
    reads = []
    monkeypatch.setattr(os, "preadv", preadv)
    monkeypatch.setattr(loader, "_CHUNK_WEIGHTS", 4096)  # As small beside these as beside a 70B's.
    LLM(tmp_path, quiet=True).close()
    assert 0.95 < sum(reads) / (tmp_path / "model.safetensors").stat().st_size < 1.01
    assert len(reads) < 2000


def loading_threads(model, monkeypatch):
    """How many of 4 read weights."""
    names = set()

    def preadv(*arguments, read=os.preadv):
        if (name := threading.current_thread().name).startswith("loading"):
            names.add(name)
            time.sleep(0.02)
        return read(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(os, "preadv", preadv)
        LLM(model, threads=4, quiet=True).close()
    return len(names)


def test_all_threads_load_whatever_the_format(tiny_model, monkeypatch):
    assert [loading_threads(model, monkeypatch) for model in (tiny_model, SPLIT)] == [4, 4]


def test_fewer_threads_load_where_their_chunks_would_take_too_much(tiny_model, monkeypatch):
    monkeypatch.setattr(loader, "_ALL_CHUNKS_WEIGHTS", 1)
    assert loading_threads(tiny_model, monkeypatch) == 1
