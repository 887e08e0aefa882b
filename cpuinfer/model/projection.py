"""This rank's outputs of the matrices that share an input, and the operations that compute them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from cpuinfer.kernels.layout import LANES, padded
from cpuinfer.kernels.matmul.linear import Linear
from cpuinfer.kernels.matmul.prepare import prepare, prepared_width
from cpuinfer.kernels.runtime.plan import Operation, Rows
from cpuinfer.model.cost import Cost, Load, Negligible, Work
from cpuinfer.model.loader import Loader, Part


class Reach(NamedTuple):
    """Which rows meet a matrix."""

    outputs_only: bool = False  # Only those whose logits are wanted.
    chosen: int = 1  # Each goes to this many of the experts.


class ProductCost(NamedTuple):
    inputs: int
    outputs: int
    bytes: int  # Of one expert.
    experts: int
    reach: Reach

    @property
    def name(self) -> str:
        return f"Linear {self.inputs} x {self.outputs}"

    def work(self, load: Load) -> Work:
        rows = load.sequences * (1 if self.reach.outputs_only else load.tokens)
        touched = self.experts * (1 - (1 - self.reach.chosen / self.experts) ** rows)  # If even.
        return Work(touched * self.bytes, 2 * rows * self.reach.chosen * self.inputs * self.outputs)


class Projection:
    """Its parts lie side by side, each from a new panel on; if `gated`, their panels alternate.

    It holds data once the loader has filled it.
    """

    def __init__(
        self,
        loader: Loader,
        experts: Sequence[Sequence[Part]],
        biases: Sequence[np.ndarray | None],
        dtype: str,
        *,
        gated: bool,
        gain: np.ndarray | None,
    ) -> None:
        self.weights = loader.reserve(experts, dtype, gated=gated, gain=gain)
        self.width = (self.weights.panels >> gated) * LANES
        self.first_output = experts[0][0].rows.start  # Among those of all ranks.
        self._bias = _packed_bias(experts[0], biases, gated)
        self._experts, self._gated = len(experts), gated

    def operations(
        self, x: Rows, out: Rows, spare: Callable[[int], Rows], reach: Reach, **then: Any
    ) -> list[tuple[Operation, Cost]]:
        """`spare(width)` gives rows like x's. `then` are further fields of `Linear`."""
        weights, before = self.weights, []
        if weights.group:
            before.append(prepare(x, x := spare(prepared_width(weights)), weights))
        linear = Linear(x=x, weights=weights, bias=self._bias, gated=self._gated, out=out, **then)
        size = weights.panels * weights.panel_bytes
        cost = ProductCost(weights.inputs, weights.panels * LANES, size, self._experts, reach)
        return [*((op, Negligible(type(op).__name__)) for op in before), (linear, cost)]


def whole_vectors(values: np.ndarray) -> np.ndarray:
    return np.pad(values.astype(np.float32), (0, padded(len(values)) - len(values)))


def _packed_bias(
    parts: Sequence[Part], biases: Sequence[np.ndarray | None], gated: bool
) -> np.ndarray | None:
    if all(bias is None for bias in biases):
        return None
    panels = [
        whole_vectors(np.zeros(len(part.rows)) if bias is None else bias[part.rows])
        for part, bias in zip(parts, biases, strict=True)
    ]
    return np.concatenate([own.reshape(-1, LANES) for own in panels], axis=int(gated)).ravel()
