"""The workloads that are timed, through the engine and without speculation."""

import random
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import count
from typing import Any

from cpuinfer.engine.engine import Engine
from cpuinfer.engine.request import EngineRequest
from cpuinfer.errors import CpuinferError
from cpuinfer.loading.registry import ChatModel
from cpuinfer.sampling_params import SamplingParams


class Workloads:
    """Times prefill and decoding. If the pool profiles, the plan's entries hold the details."""

    def __init__(self, model: ChatModel) -> None:
        self._runner = model.runner
        config = replace(model.config, speculate="off")
        self._engine = Engine(model.runner, config, (), adapter=model.adapter_weights)
        self._engine.ignore_timing()
        self._salts = count()

    def prefill(self, tokens: int) -> float:
        """Tokens/s up to the first generated token, for a prompt that is not cached."""
        engine = self._engine
        params = SamplingParams(temperature=0, max_tokens=1)
        salt = f"cold {next(self._salts)}"
        engine.add(engine.request(self._prompt(0, tokens), params, cache_salt=salt))
        with self._timed() as seconds:
            while engine.busy:
                engine.step()
        return tokens / seconds[0]

    def decode(self, batch: int, depth: int = 8, steps: int = 16, top_p: float = 0) -> float:
        """Tokens/s, greedy or with `top_p`. The prefix cache keeps contexts between calls."""
        engine = self._engine
        sampling: dict[str, Any] = {"top_p": top_p, "seed": 0} if top_p else {"temperature": 0}
        params = SamplingParams(max_tokens=None, ignore_eos=True, **sampling)
        requests = [engine.request(self._prompt(i, depth + 1), params) for i in range(batch)]
        for request in requests:
            engine.add(request)
        started: set[EngineRequest] = set()
        while len(started) < batch:
            started.update(update.request for update in engine.step())
        with self._timed() as seconds:
            tokens = sum(len(update.tokens) for _ in range(steps) for update in engine.step())
        for request in requests:
            engine.cancel(request)
        if tokens < batch * steps:
            raise CpuinferError(f"{batch} sequences of {depth + steps} tokens did not run together")
        return tokens / seconds[0]

    def _prompt(self, seed: int, length: int) -> list[int]:
        return random.Random(seed).choices(range(self._engine.vocab_size), k=length)

    @contextmanager
    def _timed(self) -> Iterator[list[float]]:
        self._runner.plan.entries["nanoseconds"] = 0
        seconds: list[float] = []
        start = time.perf_counter()
        yield seconds
        seconds.append(time.perf_counter() - start)
