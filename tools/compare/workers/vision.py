"""Each engine's time from an image's file to the first token, with the same two GGUF files."""

import ctypes
import sys
import tempfile
import time
from collections.abc import Callable
from importlib.metadata import version
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from .protocol import Setup, answer, assign, read_setup

Ask = Callable[[Path], int]  # It answers with one token, and gives the prompt's length.

_QUESTION = "What is in this picture?"
_CONTEXT = 8192


def cpuinfer(setup: Setup) -> Ask:
    """Options are settings of `LLM`."""
    from cpuinfer import LLM, SamplingParams

    model, projector = (f"{setup.model}/{name}.gguf" for name in ("model", "mmproj"))
    llm = LLM(model, mmproj=projector, dtype=setup.dtype, threads=setup.threads, **setup.options)

    def ask(image: Path) -> int:
        content = [{"type": "image", "image": image}, {"type": "text", "text": _QUESTION}]
        params = SamplingParams(temperature=0, max_tokens=1)
        return len(llm.chat([{"role": "user", "content": content}], params)[0].prompt_token_ids)

    return ask


def llama(setup: Setup) -> Ask:
    """Options are fields of `mtmd_context_params`. It is spared the chat template's tokens."""
    import llama_cpp as api
    from llama_cpp import mtmd_cpp as mtmd

    from .llama import Context, load_model

    model = load_model(setup)
    context = Context(model, Setup(setup.model, setup.dtype, setup.threads), 1, _CONTEXT)
    params = mtmd.mtmd_context_params_default()
    assign(params, {"use_gpu": False, "n_threads": setup.threads, **setup.options})
    tower = mtmd.mtmd_init_from_file(bytes(Path(setup.model, "mmproj.gguf")), model, params)
    if not tower:
        sys.exit("llama.cpp could not load the projector")
    prompt = mtmd.mtmd_default_marker() + _QUESTION.encode()
    text = mtmd.mtmd_input_text(prompt, len(prompt), True, True)

    def ask(image: Path) -> int:
        context.clear()
        bitmap = mtmd.mtmd_helper_bitmap_init_from_file(tower, bytes(image), False)
        bitmaps, chunks = (mtmd.mtmd_bitmap_p_ctypes * 1)(bitmap), mtmd.mtmd_input_chunks_init()
        end = ctypes.pointer(api.llama_pos())
        if mtmd.mtmd_tokenize(tower, chunks, ctypes.pointer(text), bitmaps, 1):
            sys.exit("llama.cpp could not read the image")
        if mtmd.mtmd_helper_eval_chunks(tower, context.handle, chunks, 0, 0, 2048, True, end):
            sys.exit("llama.cpp could not run the prompt")
        return mtmd.mtmd_helper_get_n_tokens(chunks)

    return ask


class VisionWorker:
    def __init__(self, ask: Ask, facts: dict[str, Any]) -> None:
        self._ask, self._facts = ask, facts
        self._seeds = count()

    def describe(self) -> dict[str, Any]:
        return self._facts

    def warm_up(self, width: int, height: int) -> dict[str, Any]:
        return {"prompt_tokens": self._timed(width, height)[1]}

    def first_token(self, width: int, height: int) -> float:
        """Milliseconds, for a picture that no cache has seen."""
        return 1000 * self._timed(width, height)[0]

    def _timed(self, width: int, height: int) -> tuple[float, int]:
        colours = np.random.default_rng(next(self._seeds)).integers(0, 256, (24, 32, 3), np.uint8)
        with tempfile.NamedTemporaryFile(suffix=".jpg") as file:
            Image.fromarray(colours).resize((width, height)).save(file.name)
            start = time.perf_counter()
            tokens = self._ask(Path(file.name))
            return time.perf_counter() - start, tokens


if __name__ == "__main__":
    setup = read_setup()
    is_cpuinfer = setup.engine == "cpuinfer"
    facts = {"version": version("cpuinfer" if is_cpuinfer else "llama-cpp-python"), **setup.options}
    answer(VisionWorker(cpuinfer(setup) if is_cpuinfer else llama(setup), facts))
