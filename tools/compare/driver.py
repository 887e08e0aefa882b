"""Holds a group of workers, and gives them turns."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from cpuinfer.terminal import notice

from .cells import Cell
from .engines import REFERENCE, Entrant
from .latency import serving_figures
from .machine import settle
from .process import Process, WorkerError
from .results import Run, Sample

_CHECK_TOKENS = 8

Member = tuple[Entrant, Process]


class Driver:
    """Only one worker computes at a time. One that fails is recorded, and the rest go on."""

    def __init__(self, run: Run, path: Path, start: Callable[[Entrant], Process]) -> None:
        self._run, self._path, self._start = run, path, start
        self._members: list[Member] = []
        self._turns = count()
        self._vectors: dict[str, np.ndarray] = {}  # Each embedder's, of length one.

    @contextmanager
    def holding(self, group: Sequence[Entrant]) -> Iterator[None]:
        with ExitStack() as stack:
            self._members = []
            for entrant in group:
                process = self._start(entrant)
                stack.callback(process.close)
                self._members.append((entrant, process))
                with self._guard(entrant):
                    self._run.engines[entrant.label] = process.call("describe")
            yield

    def check(self, prompt: list[int], text: Callable[[list[int]], str]) -> None:
        """Record how each engine continues `prompt`, which shows a bad conversion."""
        for entrant, process in self._in_turn(0):
            with self._guard(entrant):
                if tokens := process.call("greedy", prompt, _CHECK_TOKENS):
                    self._run.engines[entrant.label]["text"] = text(tokens)
                    notice(f"{entrant.label}: {text(prompt)!r} goes on {text(tokens)!r}")

    def measure(self, cells: Sequence[Cell], rounds: int, steps: int) -> None:
        deepest = max((cell.tokens for cell in cells if cell.batch), default=0)
        for entrant, process in self._in_turn(0):
            if entrant.kind.program:  # It warms up in every sample.
                continue
            notice(f"{entrant.label}: warming up")
            with self._guard(entrant):
                for cell in cells:
                    # Reading a deep context is a shorter prefill's warm-up too.
                    if cell.batch or cell.tokens > deepest:
                        process.call(*cell.call(steps))
        self._sample({cell.title: cell.call(steps) for cell in cells}, rounds)

    def embed(self, texts: int, rounds: int) -> None:
        for entrant, process in self._in_turn(0):
            notice(f"{entrant.label}: warming up")
            with self._guard(entrant):
                facts = process.call("warm_up", texts)
                vectors = np.array(facts.pop("vectors"))
                self._vectors[entrant.label] = vectors / np.linalg.norm(vectors, axis=1)[:, None]
                self._run.engines[entrant.label] |= facts
        references = [label for label in self._vectors if label.startswith(REFERENCE)]
        for label in self._vectors.keys() - references if references else ():
            cosines = (self._vectors[label] * self._vectors[references[0]]).sum(1)
            self._run.engines[label]["cosines"] = [cosines.min(), cosines.mean()]
        self._sample({"Texts/s": ["batch", texts], "One query, ms": ["query"]}, rounds)

    def see(self, size: Sequence[int], rounds: int) -> None:
        for entrant, process in self._in_turn(0):
            with self._guard(entrant):
                self._run.engines[entrant.label] |= (facts := process.call("warm_up", *size))
                notice(f"{entrant.label}: a prompt of {facts['prompt_tokens']} tokens")
        self._sample({"First token, ms": ["first_token", *size]}, rounds)

    def serve(self, arrivals: Sequence[Sequence[Any]], rounds: int) -> None:
        self._run.arrivals = list(arrivals)
        for entrant, process in self._in_turn(0):
            with self._guard(entrant):
                process.call("serve", [(0, prompt, 4) for _, prompt, _ in arrivals[:3]])
        for number in range(rounds):
            turn = next(self._turns)
            for entrant, process in self._in_turn(number):
                with self._guard(entrant):
                    busy = settle()
                    times = process.call("serve", arrivals)
                    self._run.token_times.setdefault(entrant.label, []).append(times)
                    figures = serving_figures([arrival[0] for arrival in arrivals], times)
                    self._record(entrant, number, turn, busy, figures)

    def _sample(self, calls: Mapping[str, Sequence[Any]], rounds: int) -> None:
        for number in range(rounds):
            for title, call in calls.items():
                turn = next(self._turns)
                for entrant, process in self._in_turn(number):
                    with self._guard(entrant):
                        busy = settle()
                        if call[0] == "decode" and not entrant.kind.program:
                            process.call(*call)  # Cores that were idle read memory slowly at first.
                        if (value := process.call(*call)) is not None:
                            self._record(entrant, number, turn, busy, {title: value})

    def _in_turn(self, number: int) -> list[Member]:
        """Those that still live. Each round, another goes first."""
        live = [member for member in self._members if member[0].label not in self._run.failures]
        first = number % max(1, len(live))
        return live[first:] + live[:first]

    def _record(
        self, entrant: Entrant, number: int, turn: int, busy: float, figures: dict[str, float]
    ) -> None:
        for title, value in figures.items():
            self._run.samples.append(
                Sample(entrant.engine, entrant.dtype, title, turn, value, busy)
            )
            notice(f"Round {number + 1}, {title}, {entrant.label}: {value:.1f}")

    @contextmanager
    def _guard(self, entrant: Entrant) -> Iterator[None]:
        try:
            yield
        except WorkerError as error:
            self._run.failures[entrant.label] = str(error)
            notice(f"{entrant.label} failed: {error}")
        self._run.save(self._path)
