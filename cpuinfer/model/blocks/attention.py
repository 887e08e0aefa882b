"""Attention with grouped queries, over pages of keys and values."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from cpuinfer.kernels.layout import LANES, PAGE_TOKENS, padded
from cpuinfer.kernels.ops.attention import Attend, GateHeads, Merge, piece_tokens
from cpuinfer.kernels.ops.kv import Angles, Heads, StoreKV, make_cache
from cpuinfer.kernels.ops.paging import PARTIALS, Cut, Paging, make_paging
from cpuinfer.kernels.runtime.plan import Rows
from cpuinfer.kernels.simd.native import Null
from cpuinfer.model.builder import Builder
from cpuinfer.model.cost import Load, Work
from cpuinfer.model.shard import Split
from cpuinfer.model.spec import Block, ModelSpec, Rope
from cpuinfer.model.tensors import ArraySpec, MatrixSpec, Table


@dataclass(frozen=True)
class QueryGrowth:
    """Queries are multiplied by 1 + rate * ln(1 + position // period)."""

    rate: float
    period: int


@dataclass(frozen=True)
class Attention(Block):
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
    query_growth: QueryGrowth | None = None
    sinks: bool = False  # Each head has a learned score, which takes its share of the softmax.
    # A head's output is multiplied by the sigmoids of 1 or `head_size` more outputs of the input.
    # Only the latter kind shares `qkv_bias`.
    gate_size: int = 0
    bidirectional: bool = False  # An encoder's: a token sees as far ahead as back.
    distance_bias: bool = False  # MPNet's: each head adds a learned score, by `_bucket`.

    mixes_tokens = True

    def tensors(self, model: ModelSpec) -> Table:
        hidden, size = model.hidden_size, self.head_size

        turned = range(2 * len(self.rope.frequencies) if self.rope else 0)

        def heads(count: int, size: int = size) -> MatrixSpec:
            split, bias = Split(size, self.heads // count), self.qkv_bias and size > 1
            return MatrixSpec(count * size, hidden, split, bias, after="attention_norm")

        return {
            "attention_norm": model.norm_over(hidden),
            "q": heads(self.heads)._replace(turned=turned),
            "k": heads(self.kv_heads)._replace(turned=turned),
            "v": heads(self.kv_heads),
            **dict.fromkeys(("q_norm", "k_norm") * self.head_norms, model.norm_over(size)),
            **({"sinks": ArraySpec((self.heads,))} if self.sinks else {}),
            **({"distance_bias": ArraySpec((32, self.heads))} if self.distance_bias else {}),
            **({"attention_gate": heads(self.heads, self.gate_size)} if self.gate_size else {}),
            "o": MatrixSpec(hidden, self.heads * size, bias=self.output_bias),
            **({"attention_output_norm": model.norm_over(hidden)} if self.output_norm else {}),
        }

    def emit(self, b: Builder) -> None:
        heads, window = self._own_heads(b), self.window
        cache = make_cache(heads, b.limits.kv_element, b.loader.instruction_set)
        group = b.states.claim_pages(window, cache.page_bytes, lambda data: cache.set(data=data))
        ahead = (window or b.limits.context_length) - 1 if self.bidirectional else 0
        paging = _paging(b, group, piece_tokens(heads.per_kv), ahead)
        shape = (PARTIALS, heads.count, heads.padded_size + LANES)
        partials = b.once(("partials", shape), lambda: b.floats(*shape))
        out = b.rows("attended", self.heads * self.head_size)
        sinks = b.array("sinks") if self.sinks else None
        growth = self.query_growth or QueryGrowth(0, 1)

        x = b.normed("attention_norm")
        qkv = b.side_by_side(x, "q", "k", "v")
        b.add(
            StoreKV(
                step=b.step, pages=paging.pages, qkv=qkv, heads=heads, cache=cache,
                angles=_angles(b, self.rope) if self.rope else Null,
                q_norm=b.norm("q_norm"), k_norm=b.norm("k_norm"),
                growth=growth.rate, growth_period=growth.period,
            )
        )  # fmt: skip
        b.add(
            Attend(
                paging=paging, qkv=qkv, heads=heads, cache=cache, scale=self.scale,
                cap=self.softcap, window=window, sinks=sinks, partials=partials, out=out,
                **(_distance_bias(b) if self.distance_bias else {}),
            ),
            _Cost(window, cache.page_bytes / PAGE_TOKENS, 4 * heads.count * heads.size),
        )  # fmt: skip
        b.add(
            Merge(
                paging=paging, heads=heads, window=window, sinks=sinks, partials=partials, out=out
            )
        )
        if self.gate_size:
            gates = b.side_by_side(x, "attention_gate")
            b.add(GateHeads(x=out, heads=heads, gates=gates, gate_size=self.gate_size))
        b.add_back(b.gather(b.mixed(out), self.head_size), "o", "attention_output_norm")

    def _own_heads(self, b: Builder) -> Heads:
        queries, keys, size = b.columns("q"), b.columns("k"), self.head_size
        return Heads(
            size=size,
            padded_size=padded(size),
            per_kv=self.heads // self.kv_heads,
            first=queries.start // size,
            count=len(queries) // size,
            kv_count=len(keys) // size,
            key_column=padded(len(queries)),
            value_column=padded(len(queries)) + padded(len(keys)),
        )


class _Cost(NamedTuple):
    window: int
    key_bytes: float  # With its value.
    key_flops: int  # For each token that sees it.
    name: str = "Attend"

    def work(self, load: Load) -> Work:
        stop = load.depth + load.tokens
        most = min(stop, self.window or stop)
        rising = range(load.depth + 1, most + 1)  # What tokens see until the window is full.
        seen = len(rising) * (rising.start + most) / 2 + (load.tokens - len(rising)) * most
        return Work(load.sequences * most * self.key_bytes, load.sequences * seen * self.key_flops)


def _paging(b: Builder, group: int, tokens: int, ahead: int) -> Paging:
    def cut() -> Paging:
        paging = make_paging(group, b.limits.max_rows, tokens, ahead)
        b.add(Cut(step=b.step, paging=paging))
        return paging

    return b.once(("paging", group, tokens, ahead), cut)


def _distance_bias(b: Builder) -> dict[str, Any]:
    """`Attend`'s fields for it."""
    farthest = b.limits.context_length + LANES
    buckets = [_bucket(distance) for distance in range(-farthest, farthest)]
    return {"distance_bias": b.array("distance_bias")[buckets].T.copy(), "farthest": farthest}


def _bucket(distance: int) -> int:
    """16 for each direction: distances below 8, then steps of a factor of sqrt(2)."""
    far = min(15, (distance * distance).bit_length() + 1)
    return 16 * (distance > 0) + (abs(distance) if abs(distance) < 8 else far)


def _angles(b: Builder, rope: Rope) -> Rows:
    def compute() -> Rows:
        frequencies = np.array(rope.frequencies, np.float32)
        out = b.rows(rope, 2 * len(frequencies))
        b.add(Angles(step=b.step, frequencies=frequencies, amplitude=rope.amplitude, out=out))
        return out

    return b.once(rope, compute)
