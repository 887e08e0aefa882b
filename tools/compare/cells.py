"""The workloads: the table's cells, and a serving run's arrivals."""

import math
import random
import re
from dataclasses import dataclass

from cpuinfer.errors import CpuinferError

DEFAULT_CELLS = "prefill512,x1,x4,x16,x1@2048"
SHORT_DEPTH = 8


@dataclass(frozen=True)
class Cell:
    batch: int  # Zero for a prefill.
    tokens: int  # Of the prompt, or of each context.

    @classmethod
    def parse(cls, text: str) -> "Cell":
        if match := re.fullmatch(r"prefill([1-9]\d*)", text):
            return cls(0, int(match[1]))
        if match := re.fullmatch(r"x([1-9]\d*)(?:@([1-9]\d*))?", text):
            return cls(int(match[1]), int(match[2] or SHORT_DEPTH))
        raise CpuinferError(f"a cell is written like prefill512, x4 or x1@2048, not {text!r}")

    @property
    def title(self) -> str:
        if not self.batch:
            return f"Prefill {self.tokens}"
        depth = "" if self.tokens == SHORT_DEPTH else f" at depth {self.tokens}"
        return f"Decode x{self.batch}{depth}"

    def call(self, steps: int) -> list[str | int]:
        if not self.batch:
            return ["prefill", self.tokens]
        return ["decode", self.batch, self.tokens, steps]

    def length(self, steps: int) -> int:
        """The longest that a sequence gets: the first ones decode while later prompts are read."""
        return self.tokens + 2 + (steps + self.batch * -(-self.tokens // 128) if self.batch else 0)


def arrivals(
    requests: int, rate: float, prompts: tuple[int, int], outputs: tuple[int, int], seed: int
) -> list[tuple[float, int, int]]:
    """(seconds, prompt length, output length): a Poisson process with log-uniform lengths."""
    generator, now, drawn = random.Random(seed), 0.0, []

    def length(low: int, high: int) -> int:
        return round(math.exp(generator.uniform(math.log(low), math.log(high))))

    for _ in range(requests):
        drawn.append((now, length(*prompts), length(*outputs)))
        now += generator.expovariate(rate)
    return drawn
