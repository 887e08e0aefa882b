"""OpenVINO GenAI's continuous batching.

Options in capitals are properties of the CPU device; others are fields of `SchedulerConfig`.
"""

import sys
import time
from itertools import count
from typing import Any

import numpy as np
import openvino
import openvino_genai as genai

from .protocol import Setup, answer, assign, read_setup
from .replay import replay

_BLOCK_TOKENS = 32


class GenAI:
    def __init__(self, setup: Setup) -> None:
        # A step runs every live request, so only the prefix cache can keep a context for later.
        scheduling = {
            "enable_prefix_caching": not setup.serving,
            "max_num_batched_tokens": 256 if setup.serving else 512,
            "num_kv_blocks": setup.held_tokens // _BLOCK_TOKENS,
        }
        # As optimum-intel's own exports run. Ours all inherit the fp16 one's choice.
        kv_type = "f16" if setup.dtype == "fp16" else "u8"
        properties = {"INFERENCE_NUM_THREADS": setup.threads, "KV_CACHE_PRECISION": kv_type}
        for name, value in setup.options.items():
            (properties if name.isupper() else scheduling)[name] = value
        scheduler = genai.SchedulerConfig()
        assign(scheduler, scheduling)
        self._pipeline = genai.ContinuousBatchingPipeline(setup.model, scheduler, "CPU", properties)
        self._setup, self._settings, self._ids = setup, scheduling | properties, count()

    def describe(self) -> dict[str, Any]:
        return {"version": f"openvino-genai {genai.__version__}", **self._settings}

    def greedy(self, prompt: list[int], steps: int) -> list[int]:
        handle = self._add(prompt, steps)
        self._finish()
        return _new_tokens(handle)

    def prefill(self, tokens: int) -> float:
        prompt = self._setup.prompt(f"cold {next(self._ids)}", tokens)
        start = time.perf_counter()
        picked = self.greedy(prompt, 1)
        seconds = time.perf_counter() - start
        if len(picked) != 1:
            sys.exit(f"OpenVINO dropped a prompt of {tokens} tokens")
        return tokens / seconds

    def decode(self, batch: int, depth: int, steps: int) -> float:
        prompts = [self._setup.prompt(i, depth + 1) for i in range(batch)]
        handles = [self._add(prompt, self._setup.context - depth - 1) for prompt in prompts]
        unstarted = handles
        while unstarted and self._pipeline.has_non_finished_requests():
            self._pipeline.step()
            unstarted = [handle for handle in unstarted if not _new_tokens(handle)]
        for handle in handles:
            _new_tokens(handle)
        start = time.perf_counter()
        for _ in range(steps):
            self._pipeline.step()
        seconds = time.perf_counter() - start
        tokens = sum(len(_new_tokens(handle)) for handle in handles)
        if tokens != batch * steps:
            sys.exit(f"OpenVINO made {tokens} tokens in {steps} steps of {batch} sequences")
        for handle in handles:
            handle.stop()
        self._finish()
        return tokens / seconds

    def serve(self, arrivals: list[list[Any]]) -> list[list[float]]:
        handles: dict[int, Any] = {}

        def add(index: int, prompt: int, output: int) -> None:
            handles[index] = self._add(self._setup.prompt(index, prompt), output)

        def step() -> list[int]:
            if not self._pipeline.has_non_finished_requests():
                sys.exit("OpenVINO ended a request before its last token")
            self._pipeline.step()
            return [index for index, handle in handles.items() for _ in _new_tokens(handle)]

        return replay(arrivals, add, step)

    def _add(self, prompt: list[int], steps: int) -> Any:
        config = genai.GenerationConfig(max_new_tokens=steps, ignore_eos=True, do_sample=False)
        ids = openvino.Tensor(np.array([prompt], np.int64))
        return self._pipeline.add_request(next(self._ids), ids, config)

    def _finish(self) -> None:
        while self._pipeline.has_non_finished_requests():
            self._pipeline.step()


def _new_tokens(handle: Any) -> list[int]:
    tokens: list[int] = []
    while handle.can_read():
        tokens += [token for output in handle.read().values() for token in output.generated_ids]
    return tokens


if __name__ == "__main__":
    answer(GenAI(read_setup()))
