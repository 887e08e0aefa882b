"""llama.cpp, through its C batch API. Options are fields of `llama_context_params`."""

import ctypes
import platform
import sys
import time
from pathlib import Path
from typing import Any

import llama_cpp as api
import numpy as np

from .protocol import Setup, answer, assign, read_setup

_BATCH = 2048  # llama.cpp's own default; it splits a batch further, by `n_ubatch`.


class Context:
    """A KV cache of just the size that one cell needs."""

    def __init__(self, model: Any, setup: Setup, sequences: int, length: int) -> None:
        params = api.llama_context_default_params()
        params.n_ctx = sequences * -(-length // 256) * 256
        params.n_seq_max, params.n_batch = sequences, _BATCH
        params.n_threads = params.n_threads_batch = setup.threads
        params.flash_attn_type = api.LLAMA_FLASH_ATTN_TYPE_ENABLED
        params.no_perf = True
        assign(params, setup.options)
        self.handle = api.llama_init_from_model(model, params)
        if not self.handle:
            sys.exit("llama.cpp could not make a context")
        self._batch, self._limit = api.llama_batch_init(params.n_batch, 0, 1), params.n_batch
        self._vocab_size = setup.vocab_size

    def read(self, sequence: int, prompt: list[int]) -> int:
        """Run a prompt, and pick the token after it."""
        rows = [(token, position, sequence) for position, token in enumerate(prompt)]
        for first in range(0, len(rows), self._limit):
            picked = self._run(rows[first : first + self._limit], outputs=1)
        return picked[0]

    def step(self, tokens: list[int], position: int) -> list[int]:
        rows = [(token, position, sequence) for sequence, token in enumerate(tokens)]
        return self._run(rows, outputs=len(rows))

    def clear(self) -> None:
        api.llama_memory_clear(api.llama_get_memory(self.handle), False)

    def save(self) -> None:
        """Keep the state for `restore`, since a recurrent one cannot be cut back."""
        self._saved = (ctypes.c_uint8 * api.llama_state_get_size(self.handle))()
        api.llama_state_get_data(self.handle, self._saved, len(self._saved))

    def restore(self) -> None:
        if not api.llama_state_set_data(self.handle, self._saved, len(self._saved)):
            sys.exit("llama.cpp could not restore its state")

    def _run(self, rows: list[tuple[int, int, int]], outputs: int) -> list[int]:
        batch = self._batch
        batch.n_tokens = len(rows)
        for row, (token, position, sequence) in enumerate(rows):
            batch.token[row], batch.pos[row] = token, position
            batch.n_seq_id[row], batch.seq_id[row][0] = 1, sequence
            batch.logits[row] = row >= len(rows) - outputs
        if status := api.llama_decode(self.handle, batch):
            sys.exit(f"llama_decode returned {status}")
        logits = api.llama_get_logits(self.handle)
        return np.ctypeslib.as_array(logits, (outputs, self._vocab_size)).argmax(1).tolist()


def _system() -> str:
    return api.llama_print_system_info().decode().strip()


def load_model(setup: Setup) -> Any:
    api.llama_backend_init()
    system = _system()
    if platform.machine() == "x86_64" and "AVX2 = 1" not in system:
        sys.exit(f"this llama.cpp was built without AVX2, so it is no baseline: {system}")
    params = api.llama_model_default_params()
    params.n_gpu_layers = 0
    params.load_mode = api.LLAMA_LOAD_MODE_NONE  # Mapped pages could be evicted between turns.
    model = api.llama_model_load_from_file(bytes(Path(setup.model, "model.gguf")), params)
    if not model:
        sys.exit(f"llama.cpp could not load {setup.model}")
    return model


class Llama:
    def __init__(self, setup: Setup) -> None:
        self._model = load_model(setup)
        self._setup = setup
        self._prefills: dict[int, Context] = {}
        self._decodes: dict[tuple[int, int], tuple[Context, list[int]]] = {}

    def describe(self) -> dict[str, Any]:
        version = f"llama-cpp-python {api.__version__}"
        return {"version": version, "system": _system(), **self._setup.options}

    def greedy(self, prompt: list[int], steps: int) -> list[int]:
        context = Context(self._model, self._setup, 1, len(prompt) + steps)
        tokens = [context.read(0, prompt)]
        for position in range(len(prompt), len(prompt) + steps - 1):
            tokens += context.step(tokens[-1:], position)
        return tokens

    def prefill(self, tokens: int) -> float:
        if tokens not in self._prefills:
            self._prefills[tokens] = Context(self._model, self._setup, 1, tokens)
        context, prompt = self._prefills[tokens], self._setup.prompt(0, tokens)
        context.clear()
        start = time.perf_counter()
        context.read(0, prompt)
        return tokens / (time.perf_counter() - start)

    def decode(self, batch: int, depth: int, steps: int) -> float:
        length = depth + 1
        if (batch, depth) not in self._decodes:
            context = Context(self._model, self._setup, batch, length + steps)
            firsts = [context.read(i, self._setup.prompt(i, length)) for i in range(batch)]
            context.save()
            self._decodes[batch, depth] = context, firsts
        context, tokens = self._decodes[batch, depth]
        context.restore()
        start = time.perf_counter()
        for position in range(length, length + steps):
            tokens = context.step(tokens, position)
        return batch * steps / (time.perf_counter() - start)


if __name__ == "__main__":
    answer(Llama(read_setup()))
