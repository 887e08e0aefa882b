"""Which outputs of each matrix a rank computes. No sum is ever split between ranks."""

from typing import NamedTuple

from cpuinfer.kernels.layout import LANES


class Split(NamedTuple):
    """How a matrix's outputs are dealt out: in whole units, such as panels or heads.

    If each unit serves several `users`, as a KV head serves query heads, it is the users that are
    dealt out. A rank then has the units of its users, and neighbours may both have one.
    """

    unit: int = LANES
    users: int = 1


class Shard(NamedTuple):
    rank: int
    ranks: int

    def bounds(self, width: int, unit: int = LANES) -> list[int]:
        """Split a width in whole units: rank r has bounds[r]:bounds[r + 1], perhaps empty."""
        units = -(-width // unit)
        return [min(width, units * rank // self.ranks * unit) for rank in range(self.ranks + 1)]

    def columns(self, width: int, split: Split | None) -> range:
        """Return this rank's share of a matrix's outputs. Without a split, every rank has all."""
        if split is None:
            return range(width)
        unit, users = split
        start, stop = self.bounds(-(-width // unit) * users, 1)[self.rank : self.rank + 2]
        first = start // users * unit
        return range(first, min(width, -(-stop // users) * unit) if start < stop else first)
