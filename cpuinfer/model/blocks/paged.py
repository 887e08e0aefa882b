"""What every kind of attention has: pages of keys and values, and the operations that attend."""

from copy import copy
from typing import NamedTuple

import numpy as np

from cpuinfer.kernels.layout import PAGE_TOKENS, Element
from cpuinfer.kernels.matmul.page_tiles import float_method, integer_method
from cpuinfer.kernels.matmul.tile import Method, Walk
from cpuinfer.kernels.ops.attention.attend import Attend, piece_tokens
from cpuinfer.kernels.ops.attention.cross import PartitionCross
from cpuinfer.kernels.ops.attention.float_segment import attend_floats
from cpuinfer.kernels.ops.attention.heads import Angles, Heads
from cpuinfer.kernels.ops.attention.integer_segment import attend_integers
from cpuinfer.kernels.ops.attention.kv_cache import LATENT, make_cache
from cpuinfer.kernels.ops.attention.merge import Partials, make_partials
from cpuinfer.kernels.ops.attention.paging import (
    AttentionMask,
    Paging,
    PartitionAttention,
    make_paging,
)
from cpuinfer.kernels.runtime.compiler import compiled
from cpuinfer.kernels.runtime.plan import Rows
from cpuinfer.kernels.simd.native import Null
from cpuinfer.model.builder import Builder
from cpuinfer.model.cost import Load, Work
from cpuinfer.model.run.portable import Layout
from cpuinfer.model.spec import Rope


class KeyPages:
    """One layer's keys and values on this rank."""

    def __init__(self, b: Builder, heads: Heads, window: int, layout: int, kv_heads: int) -> None:
        """`kv_heads` are the whole model's. Latents count as one, which every rank has."""
        self._b = b
        self.heads = heads
        self._keys, self._values = _method(b, Walk.KEYS), _method(b, Walk.VALUES)
        cache = make_cache(heads, layout, self._keys, self._values)
        self.cache = cache
        first = heads.first // heads.per_kv
        held = range(1) if layout == LATENT else range(first, first + heads.kv_count)
        portable = Layout.of_units(cache.block_bytes or cache.page_bytes, held, kv_heads)
        self.group = b.states.claim_pages(
            window, cache.page_bytes, portable, lambda data: cache.set(data=data)
        )

    def read_by(self, b: Builder, heads: Heads) -> "KeyPages":
        """Return the same pages, for other query heads in another plan."""
        pages = copy(self)
        pages._b, pages.heads = b, heads
        return pages

    def paging(self, mask: AttentionMask) -> Paging:
        return paging(self._b, self.group, self.heads.per_kv, self.heads.kv_count, mask)

    def attend(
        self,
        mask: AttentionMask,
        queries: Rows,
        out: Rows,
        *,
        scale: float,
        cap: float = 0.0,
        sinks: np.ndarray | None = None,
        distance_bias: np.ndarray | None = None,
        chosen: Rows = Null,
    ) -> Rows:
        """Write this rank's heads of `out`. `Attend` describes the keyword arguments."""
        b, heads = self._b, self.heads
        shape = (heads.count, heads.kv_count, heads.padded_size)
        attend_segment = compiled(attend_integers if self.cache.rounding else attend_floats)
        operation = Attend(
            attend_segment=attend_segment.address,
            partials=b.once(("partials", shape), self._partials), paging=self.paging(mask),
            queries=queries, heads=heads, cache=self.cache, out=out, scale=scale, cap=cap,
            sinks=sinks, chosen=chosen, distance_bias=distance_bias,
            farthest=0 if distance_bias is None else distance_bias.shape[1] // 2,
        )  # fmt: skip
        # In operations of the values' instruction. That of the keys may take twice as many.
        key_size = heads.key_size * self._values.dot.term_inputs / self._keys.dot.term_inputs
        flops = 2 * heads.count * (key_size + heads.size)
        key_bytes = self.cache.page_bytes / PAGE_TOKENS
        b.add(operation, KeysCost("Attend", mask, key_bytes, flops, self._values))
        return out

    def _partials(self) -> Partials:
        partials = make_partials(self.heads)
        self._b.buffer_bytes += partials.results.nbytes
        return partials


def _method(b: Builder, walk: Walk) -> Method:
    if b.limits.kv_element == Element.UINT8:
        return integer_method(walk, b.loader.dot)
    return float_method(walk, b.limits.kv_element, b.loader.instruction_set)


class KeysCost(NamedTuple):
    name: str
    mask: AttentionMask
    key_bytes: float  # With its value.
    key_flops: float  # For each token that sees it.
    method: Method | None = None  # Whose instruction does them. None is the FMA.

    def work(self, load: Load) -> Work:
        stop = load.depth + load.tokens
        tokens = 1 if self.mask.outputs_only else load.tokens
        most = min(stop, self.mask.window or self.mask.budget or stop)
        rising = range(stop - tokens + 1, most + 1)  # What tokens see until the window is full.
        seen = len(rising) * (rising.start + most) / 2 + (tokens - len(rising)) * most
        return Work(load.sequences * most * self.key_bytes, load.sequences * seen * self.key_flops)


def is_placed(b: Builder, window: int) -> bool:
    """Whether images change what the tokens of a decoder's layer with this window see."""
    if not b.images:
        return False
    layers = b.images.bidirectional
    return b.images.cross or layers == "all" or (layers == "sliding" and window > 0)


def paging(
    b: Builder, group: int, heads_per_key: int, key_heads: int, mask: AttentionMask
) -> Paging:
    # Where tokens see ahead, a piece's tokens share their keys, so longer pieces waste nothing.
    tokens = piece_tokens(heads_per_key) * (4 if mask.ahead else 1)

    def make() -> Paging:
        made = make_paging(group, b.limits.max_rows, tokens, key_heads, mask)
        if mask.placed:
            made.set(places=b.places())
        partition = PartitionCross if mask.cross else PartitionAttention
        b.add(partition(step=b.step, paging=made))
        return made

    return b.once(("paging", group, tokens, mask), make)


def angles(b: Builder, rope: Rope | None, period: int = 1, ahead: int = 0) -> Rows:
    """Return RoPE's cosines and sines for the rows that are still needed, or Null without RoPE."""
    if rope is None:
        return Null

    def compute() -> Rows:
        frequencies = np.array(rope.frequencies, np.float32)
        out = b.new_rows(b.limits.max_rows, 2 * len(frequencies), b.step.rows)
        b.add(
            Angles(
                step=b.step, frequencies=frequencies, amplitude=rope.amplitude, period=period,
                ahead=ahead, out=out, places=b.places() if b.rope_axes else Null,
                axes=np.array(b.rope_axes, np.int32),
            )
        )  # fmt: skip
        return out

    return b.kept(b.once((rope, period, ahead), compute))
