"""The least work that an operation needs on one rank: bytes from memory, and arithmetic."""

from typing import NamedTuple, Protocol


class Load(NamedTuple):
    """A batch of `sequences` that each add `tokens` after `depth` others, for one output."""

    sequences: int
    tokens: int
    depth: int


class Work(NamedTuple):
    bytes: float = 0
    flops: float = 0

    def plus(self, other: "Work") -> "Work":
        return Work(self.bytes + other.bytes, self.flops + other.flops)


class Cost(Protocol):
    """An operation's estimate of its work. It is hashable, so that equal layers count once."""

    @property
    def name(self) -> str: ...

    def work(self, load: Load) -> Work: ...


class Negligible(NamedTuple):
    name: str

    def work(self, load: Load) -> Work:
        return Work()
