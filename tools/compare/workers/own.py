"""cpuinfer, on one rank or several."""

import argparse
import sys
from dataclasses import asdict, fields
from importlib.metadata import version
from typing import Any

from cpuinfer.bench.workloads import Workloads
from cpuinfer.cli.running import run_command
from cpuinfer.config import EngineConfig
from cpuinfer.engine.engine import Engine
from cpuinfer.engine.request import EngineRequest
from cpuinfer.errors import CpuinferError
from cpuinfer.kernels.simd.target import instruction_set
from cpuinfer.loading.registry import ChatModel
from cpuinfer.loading.start import start
from cpuinfer.mpi.world import World
from cpuinfer.sampling_params import SamplingParams

from .protocol import Setup, answer, read_setup
from .replay import replay


class Own:
    def __init__(self, setup: Setup, loaded: ChatModel) -> None:
        self._setup, self._loaded = setup, loaded
        self._workloads: Workloads | None = None

    def describe(self) -> dict[str, Any]:
        return {
            "version": version("cpuinfer"),
            "instructions": instruction_set(),
            "ranks": self._loaded.world.size,
            **asdict(self._loaded.config),
        }

    def greedy(self, prompt: list[int], steps: int) -> list[int]:
        engine = self._new_engine()
        engine.add(engine.request(prompt, _greedy(steps)))
        tokens: list[int] = []
        while engine.busy:
            tokens += [token.id for update in engine.step() for token in update.tokens]
        return tokens

    def prefill(self, tokens: int) -> float:
        return self._kept_workloads().prefill(tokens)

    def decode(self, batch: int, depth: int, steps: int) -> float:
        return self._kept_workloads().decode(batch, depth, steps)

    def serve(self, arrivals: list[list[Any]]) -> list[list[float]]:
        engine = self._new_engine()
        indices: dict[EngineRequest, int] = {}

        def add(index: int, prompt: int, output: int) -> None:
            request = engine.request(self._setup.prompt(index, prompt), _greedy(output))
            indices[request] = index
            engine.add(request)

        def step() -> list[int]:
            if not engine.busy:
                raise CpuinferError("a request ended before its last token")
            return [indices[update.request] for update in engine.step() for _ in update.tokens]

        return replay(arrivals, add, step)

    def _new_engine(self) -> Engine:
        self._workloads = None  # An engine is spent once another has stepped.
        return Engine(self._loaded.runner, self._loaded.config, ())

    def _kept_workloads(self) -> Workloads:
        self._workloads = self._workloads or Workloads(self._loaded)
        return self._workloads


def _greedy(steps: int) -> SamplingParams:
    return SamplingParams(temperature=0, max_tokens=steps, ignore_eos=True)


def _run(_: argparse.Namespace, world: World) -> int:
    setup = read_setup()
    known = {field.name for field in fields(EngineConfig)}
    if unknown := sorted(setup.options.keys() - known):
        raise CpuinferError(f"cpuinfer has no setting {unknown[0]}")
    settings: dict[str, Any] = {"model": setup.model, "dtype": setup.dtype}
    settings |= {"threads": setup.threads, "speculate": "off", **setup.options}
    with start(EngineConfig(**settings), world) as loaded:
        if loaded:
            answer(Own(setup, loaded))
    return 0


if __name__ == "__main__":
    sys.exit(run_command(argparse.ArgumentParser("cpuinfer"), [], _run, []))
