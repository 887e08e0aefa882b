"""Attention with grouped queries, over pages of keys and values."""

from dataclasses import dataclass

import numpy as np

from cpuinfer.kernels.layout import LANES, padded
from cpuinfer.kernels.ops.attention.heads import GateHeads, Heads
from cpuinfer.kernels.ops.attention.kv_cache import BY_DIMENSION
from cpuinfer.kernels.ops.attention.paging import AttentionMask
from cpuinfer.kernels.ops.attention.store_kv import StoreKV
from cpuinfer.kernels.ops.norm import NormWeights
from cpuinfer.kernels.runtime.plan import Rows
from cpuinfer.kernels.simd.native import Null
from cpuinfer.model.blocks.norms import pre_norm
from cpuinfer.model.blocks.paged import KeyPages, angles, is_placed
from cpuinfer.model.builder import BuildableBlock, Builder
from cpuinfer.model.spec import ModelSpec, Rope
from cpuinfer.model.weights.shard import Split
from cpuinfer.model.weights.tensors import ArraySpec, MatrixSpec, Table


@dataclass(frozen=True)
class ValueSpec:
    normed: bool = False  # By their root mean square, without a weight.
    from_keys: bool = False  # They are the keys before their norm and RoPE, and have no matrix.


@dataclass(frozen=True)
class QueryGrowth:
    """A factor on queries, 1 + rate * ln(1 + position // period)."""

    rate: float
    period: int


@dataclass(frozen=True)
class Attention(BuildableBlock):
    heads: int
    kv_heads: int
    head_size: int
    scale: float  # Multiplies q . k, before soft-capping.
    rope: Rope | None
    window: int = 0  # A token sees this many tokens, itself included; 0 is all.
    softcap: float = 0.0
    qkv_bias: bool = False
    output_bias: bool = False
    head_norms: bool = False  # Each query and key is normalised, before RoPE.
    output_norm: bool = False
    values: ValueSpec = ValueSpec()
    query_growth: QueryGrowth | None = None
    sinks: bool = False  # Each head has a learned score, which takes its share of the softmax.
    # A head's output is multiplied by the sigmoids of 1 or `head_size` more outputs of the input.
    # Only the latter kind shares `qkv_bias`.
    gate_size: int = 0
    bidirectional: bool = False  # An encoder's: a token sees as far ahead as back.
    distance_bias: bool = False  # MPNet's: each head adds a learned score, by `_bucket`.
    in_windows: bool = False  # A tower's: a patch sees only its window of the image.

    mixes_tokens = True

    def tensors(self, model: ModelSpec) -> Table:
        hidden, size = model.hidden_size, self.head_size

        rotary = range(2 * len(self.rope.frequencies) if self.rope else 0)

        def heads(count: int, size: int = size) -> MatrixSpec:
            split = Split(size, self.heads // count)
            bias = self.qkv_bias and size > 1
            return MatrixSpec(count * size, hidden, split, bias, after="attention_norm")

        head_norms = ("q_norm", "k_norm") if self.head_norms else ()
        return {
            "attention_norm": model.norm_over(hidden),
            "q": heads(self.heads)._replace(rotary=rotary),
            "k": heads(self.kv_heads)._replace(rotary=rotary),
            **({} if self.values.from_keys else {"v": heads(self.kv_heads)}),
            **dict.fromkeys(head_norms, model.norm_over(size)),
            **({"sinks": ArraySpec((self.heads,))} if self.sinks else {}),
            **({"distance_bias": ArraySpec((32, self.heads))} if self.distance_bias else {}),
            **({"attention_gate": heads(self.heads, self.gate_size)} if self.gate_size else {}),
            "o": MatrixSpec(hidden, self.heads * size, bias=self.output_bias),
            **({"attention_output_norm": model.norm_over(hidden)} if self.output_norm else {}),
        }

    def emit(self, b: Builder) -> None:
        x = pre_norm(b, "attention_norm")
        pages = self.pages(b, b.layer)
        ahead = (self.window or b.limits.context_length) - 1 if self.bidirectional else 0
        placed = self.in_windows or is_placed(b, self.window)
        mask = AttentionMask(self.window, ahead, placed=placed)
        queries = self.store(b, x, pages, mask)
        self.add_back(b, b.mixed(self.attend(b, x, queries, pages, mask)))

    def pages(self, b: Builder, layer: int | None, layout: int = BY_DIMENSION) -> KeyPages:
        def claim() -> KeyPages:
            heads = self.local_heads(b, b.columns("k"))
            return KeyPages(b, heads, self.window, layout, self.kv_heads)

        return b.once(("pages", layer), claim)

    def store(self, b: Builder, x: Rows, pages: KeyPages, mask: AttentionMask) -> Rows:
        """Write the keys and values of x to their pages, and return its queries."""
        heads = pages.heads
        growth = self.query_growth or QueryGrowth(0, 1)
        roles = ("q", "k") if self.values.from_keys else ("q", "k", "v")
        qkv = self.project(b, x, roles)
        keys = padded(heads.count * heads.size)
        values = keys if self.values.from_keys else keys + padded(heads.kv_count * heads.size)
        ones = np.ones(heads.padded_size, np.float32)
        plain = NormWeights(weight=ones, bias=None, eps=b.spec.norm_eps, centered=False)
        b.add(
            StoreKV(
                step=b.step, pages=pages.paging(mask).pages, qkv=qkv, key_column=keys,
                value_column=values, heads=heads, cache=pages.cache, angles=angles(b, self.rope),
                q_norm=b.norm("q_norm"), k_norm=b.norm("k_norm"),
                v_norm=plain if self.values.normed else Null,
                growth=growth.rate, growth_period=growth.period,
            )
        )  # fmt: skip
        return qkv

    def attend(
        self,
        b: Builder,
        x: Rows,
        queries: Rows,
        pages: KeyPages,
        mask: AttentionMask,
        chosen: Rows = Null,
    ) -> Rows:
        """Compute this rank's heads, gated by x. `chosen` has sparse attention's bundles."""
        out = b.rows("attended", self.heads * self.head_size)
        sinks = b.array("sinks") if self.sinks else None
        pages.attend(
            mask, queries, out, scale=self.scale, cap=self.softcap, sinks=sinks, chosen=chosen,
            distance_bias=_distance_bias(b) if self.distance_bias else None,
        )  # fmt: skip
        if self.gate_size:
            gates = b.side_by_side(x, "attention_gate")
            b.add(GateHeads(x=out, heads=pages.heads, gates=gates, gate_size=self.gate_size))
        return out

    def project(self, b: Builder, x: Rows, roles: tuple[str, ...]) -> Rows:
        return b.side_by_side(x, *roles)

    def add_back(self, b: Builder, heads: Rows) -> None:
        b.add_back(heads, "o", "attention_output_norm", split_unit=self.head_size)

    def local_heads(self, b: Builder, keys: range) -> Heads:
        """Describe the heads of this rank, which has these columns of the keys."""
        queries, size = b.columns("q"), self.head_size
        return Heads(
            size=size,
            padded_size=padded(size),
            key_size=size,
            per_kv=self.heads // self.kv_heads,
            first=queries.start // size,
            count=len(queries) // size,
            kv_count=len(keys) // size,
        )


def _distance_bias(b: Builder) -> np.ndarray:
    """Return each head's score by the distance from a query to a key, for `Attend`."""
    farthest = b.limits.context_length + LANES
    buckets = [_bucket(distance) for distance in range(-farthest, farthest)]
    return b.array("distance_bias")[buckets].T.copy()


def _bucket(distance: int) -> int:
    """Return one of 16 buckets a direction: distances below 8, then steps of a factor sqrt(2)."""
    far = min(15, (distance * distance).bit_length() + 1)
    bucket = abs(distance) if abs(distance) < 8 else far
    return 16 + bucket if distance > 0 else bucket
