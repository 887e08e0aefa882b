"""From whole texts to one row each: a vector, or a score."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from cpuinfer.kernels.layout import Element
from cpuinfer.kernels.ops.pooling import Marks, PickFirst
from cpuinfer.kernels.runtime.memory import allocate
from cpuinfer.model.blocks.pooling import Pooling
from cpuinfer.model.builder import Builder
from cpuinfer.model.decoder import Network, emit_layers
from cpuinfer.model.run.batch import Span, StateGroup
from cpuinfer.model.run.lane import Lane
from cpuinfer.model.run.link import connect
from cpuinfer.model.run.message import StepMessageWriter
from cpuinfer.model.run.portable import Layout
from cpuinfer.model.run.sizing import Limits, pages_for
from cpuinfer.model.run.state import Receiver, States
from cpuinfer.model.spec import Block, ModelSpec
from cpuinfer.model.weights.projection import Projection
from cpuinfer.model.weights.tensors import ArraySpec, Table
from cpuinfer.mpi.world import World

BATCH_TOKENS = 768  # Larger batches are no faster. A longer text is a batch of its own.
BATCH_INPUTS = 256
_LANE_RATIO = 4  # Of the lengths of two texts that share a lane, at most.


@dataclass(frozen=True)
class EncoderSpec(ModelSpec):
    """The spec of an embedder or reranker, whose last norms and head are blocks too."""

    norm_bias: bool = False
    first_token: bool = False  # A text's row is its first token's. Without `Pooling`, its last's.

    def opened_by(self, *blocks: Block) -> Self:
        return replace(self, layers=((*blocks, *self.layers[0]), *self.layers[1:]))

    def closed_by(self, *blocks: Block) -> Self:
        return replace(self, layers=(*self.layers[:-1], (*self.layers[-1], *blocks)))

    def pooled(self, mode: str) -> Self:
        """Return the spec with sentence-transformers' pooling: cls, lasttoken, mean or max."""
        if mode in ("mean", "max"):
            return self.closed_by(Pooling(mean=mode == "mean"))
        return replace(self, first_token=mode == "cls")

    def norm_over(self, size: int) -> ArraySpec:
        return ArraySpec((size,), bias=self.norm_bias)

    def tensors(self, layer: int | None) -> Table:
        table = super().tensors(layer)
        if layer is None:
            return {role: table[role] for role in ("embedding", "positions") if role in table}
        return table


class EncoderInput(NamedTuple):
    """The tokens of a text, or of a pair of texts."""

    tokens: Sequence[int]
    marks: Marks


def emit_encoder(b: Builder) -> Network:
    assert isinstance(b.spec, EncoderSpec)
    b.states = OneLayerStates(b.limits)
    if b.spec.first_token:
        b.add(PickFirst(step=b.step))
    emit_layers(b)
    return Network(b, b.residual, logits=False)


def emit_lanes(main: Builder, world: World) -> list[Lane]:
    """Build further lanes, for ever shorter texts, over the weights of `main`. Collective.

    The last two, counting `main`, hold `BATCH_TOKENS`. Their memory is added to that of `main`.
    """
    sizes = [main.limits.max_rows]
    while sizes[-1] > BATCH_TOKENS:
        sizes.append(max(BATCH_TOKENS, sizes[-1] // _LANE_RATIO))
    lanes = []
    for rows in [*sizes[1:], BATCH_TOKENS]:
        b = _LaneBuilder(main, rows, world)
        pages = _pages(rows)
        network = emit_encoder(b)
        b.states.allocate(pages, 0)
        main.buffer_bytes += network.footprint.buffers + b.states.bytes(pages, 0)
        lanes.append(Lane(network, StepMessageWriter(b.step, b.limits, b.states.groups(pages, 0))))
    return lanes


def encoder_limits(context: int) -> tuple[Limits, int]:
    """Return an encoder's limits, and the pages that any batch fits in."""
    rows = max(BATCH_TOKENS, context)
    return Limits(rows, BATCH_INPUTS, BATCH_INPUTS, context, Element.FP16), _pages(rows)


def spans_of(inputs: Sequence[EncoderInput]) -> list[Span]:
    spans, page = [], 0
    for tokens, marks in inputs:
        pages = range(page, page + pages_for(len(tokens)))
        page = pages.stop
        spans.append(Span(tokens, 0, (pages, marks), 1))
    return spans


def _pages(rows: int) -> int:
    return pages_for(rows) + BATCH_INPUTS


class _LaneBuilder(Builder):
    """Builds a model's plan again, over new buffers and the same weights."""

    def __init__(self, main: Builder, rows: int, world: World) -> None:
        self._main = main
        limits = replace(main.limits, max_rows=rows)
        super().__init__(main.spec, main._tensors, main.dtype, limits, main.loader, connect(world))
        self.disk_tables = main.disk_tables

    def enter(self, layer: int | None) -> None:
        super().enter(layer)
        self._main.enter(layer)

    def projection(self, *roles: str, gated: bool = False) -> Projection:
        return self._main.projection(*roles, gated=gated)


class OneLayerStates(States):
    """One set of pages for all layers, since an encoder's keys and values last for one layer."""

    def __init__(self, limits: Limits) -> None:
        super().__init__(limits)
        self._receivers: list[Receiver] = []
        self._page_bytes = 0

    def claim_pages(self, window: int, page_bytes: int, layout: Layout, receive: Receiver) -> int:
        self._receivers.append(receive)
        self._page_bytes = max(self._page_bytes, page_bytes)
        return 0

    def groups(self, pages: int, slots: int) -> tuple[StateGroup, ...]:
        return (StateGroup(pages),)

    def bytes(self, pages: int, slots: int) -> int:
        return pages * self._page_bytes

    def allocate(self, pages: int, slots: int) -> list[np.ndarray]:
        memory = allocate((pages, self._page_bytes))
        for receive in self._receivers:
            receive(memory)
        return [memory]
