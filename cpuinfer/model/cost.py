"""The least work that an operation needs on one rank: bytes from memory, and arithmetic."""

from typing import NamedTuple, Protocol


class Load(NamedTuple):
    """`sequences` that each add `tokens` after `depth` others, and get one row of logits."""

    sequences: int
    tokens: int
    depth: int


class Work(NamedTuple):
    bytes: float = 0
    flops: float = 0

    def plus(self, other: "Work") -> "Work":
        return Work(self.bytes + other.bytes, self.flops + other.flops)


class Cost(Protocol):
    """A hashable value, so that equal layers are reckoned once."""

    @property
    def name(self) -> str: ...

    def work(self, load: Load) -> Work: ...


class Negligible(NamedTuple):
    name: str

    def work(self, load: Load) -> Work:
        return Work()
