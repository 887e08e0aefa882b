"""Which outputs of each matrix a rank computes. No sum is ever split between ranks."""

from dataclasses import dataclass

from cpuinfer.kernels.layout import LANES, padded
from cpuinfer.kernels.ops.kv import Heads
from cpuinfer.model.spec import ModelSpec


@dataclass(frozen=True)
class Shard:
    rank: int
    ranks: int

    def bounds(self, width: int, unit: int = LANES) -> list[int]:
        """Rank r has columns bounds[r]:bounds[r + 1], in whole units. A share may be empty."""
        units = -(-width // unit)
        return [min(width, units * rank // self.ranks * unit) for rank in range(self.ranks + 1)]

    def columns(self, width: int, unit: int = LANES) -> range:
        return range(*self.bounds(width, unit)[self.rank : self.rank + 2])

    def query_heads(self, spec: ModelSpec) -> range:
        return self.columns(spec.heads, 1)

    def kv_heads(self, spec: ModelSpec) -> range:
        """Those that its query heads use. Neighbouring ranks may both hold one."""
        queries, per_kv = self.query_heads(spec), spec.heads // spec.kv_heads
        return range(queries[0] // per_kv, queries[-1] // per_kv + 1) if queries else range(0)

    def heads(self, spec: ModelSpec) -> Heads:
        queries, keys = self.query_heads(spec), self.kv_heads(spec)
        key_column = padded(len(queries) * spec.head_size)
        return Heads(
            size=spec.head_size,
            padded_size=padded(spec.head_size),
            per_kv=spec.heads // spec.kv_heads,
            first=queries.start,
            count=len(queries),
            kv_count=len(keys),
            key_column=key_column,
            value_column=key_column + padded(len(keys) * spec.head_size),
        )
