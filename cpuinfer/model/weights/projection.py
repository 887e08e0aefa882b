"""This rank's outputs of the matrices that share an input, and the operations that compute them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from cpuinfer.kernels.layout import LANES, padded
from cpuinfer.kernels.matmul.linear import Linear
from cpuinfer.kernels.matmul.lora import Lora
from cpuinfer.kernels.matmul.matrix import PackedMatrix
from cpuinfer.kernels.matmul.tile import Method
from cpuinfer.kernels.runtime.plan import Operation, Rows
from cpuinfer.model.cost import Cost, Load, Work
from cpuinfer.model.weights.loader import Loader, MatrixSlice, storage


class Reach(NamedTuple):
    """Which rows meet a matrix."""

    outputs_only: bool = False  # Only those whose logits are wanted.
    chosen: float = 1  # The product's rows for each: its experts, or under 1 where patches merge.


class ProductCost(NamedTuple):
    inputs: int
    outputs: int
    bytes: int  # Of one expert.
    experts: int
    reach: Reach
    method: Method

    @property
    def name(self) -> str:
        return f"Linear {self.inputs} x {self.outputs}"

    def work(self, load: Load) -> Work:
        rows = load.sequences * (1 if self.reach.outputs_only else load.tokens)
        touched = self.experts * (1 - (1 - self.reach.chosen / self.experts) ** rows)  # If even.
        return Work(touched * self.bytes, 2 * rows * self.reach.chosen * self.inputs * self.outputs)


def formats_of(costs: Iterable[Cost]) -> set[str]:
    return {cost.method.format.name for cost in costs if isinstance(cost, ProductCost)}


class _Run(NamedTuple):
    """Neighbouring parts that are stored alike."""

    weights: PackedMatrix
    bias: np.ndarray | None
    roles: Sequence[str]


class Projection:
    """Matrices that share an input: side by side in whole panels, or a gate and its factor.

    Parts may differ in format. It holds data once the loader has filled it.
    """

    def __init__(
        self,
        loader: Loader,
        experts: Sequence[Sequence[MatrixSlice]],
        biases: Sequence[np.ndarray | None],
        dtype: str,
        *,
        gated: bool,
        gain: np.ndarray | None,
        routed: bool = False,
        roles: Sequence[str] = (),
    ) -> None:
        parts = experts[0]
        self._runs = []
        for _, alike in groupby(range(len(parts)), lambda i: storage(parts[i].matrix, dtype)):
            indices = list(alike)
            chosen = slice(indices[0], indices[-1] + 1)
            fused = gated and len(indices) == 2
            slices = [each[chosen] for each in experts]
            weights = loader.reserve(slices, dtype, gated=fused, gain=gain, routed=routed)
            bias = _packed_bias(parts[chosen], biases[chosen], fused)
            self._runs.append(_Run(weights, bias, roles[chosen]))
        panels = sum(part.panels for part in parts)
        self.width = (panels // 2 if gated else panels) * LANES
        self.first_output = parts[0].rows.start  # Among those of all ranks.
        self._experts, self._gated = len(experts), gated

    @property
    def weights(self) -> PackedMatrix:
        """The packed weights of a projection that has one format."""
        (run,) = self._runs
        return run.weights

    @property
    def matrices(self) -> list[PackedMatrix]:
        return [run.weights for run in self._runs]

    def operations(
        self,
        inputs: Callable[[PackedMatrix], Rows],
        adapters: Callable[[Sequence[str], bool], Lora],
        out: Rows,
        reach: Reach,
        column: int = 0,
        **fields: Any,
    ) -> Iterator[tuple[Operation, Cost]]:
        """Yield the operations that compute `out`, each with its cost.

        `inputs(weights)` gives the rows as those weights take them, and `adapters(roles, gated)`
        the adapters of one product. `fields` go to `Linear`.
        """
        for index, (weights, bias, roles) in enumerate(self._runs):
            x, run_fields = inputs(weights), fields
            if self._gated and len(self._runs) == 1:
                run_fields = fields | {"gated": True}
            elif self._gated:  # The gate's sums wait in `out`.
                assert not fields.get("add")
                run_fields = (
                    fields | {"after_gate": True} if index else {"experts": fields.get("experts")}
                )
            run_fields = run_fields | {"lora": adapters(roles, "gated" in run_fields)}
            outputs, size = weights.panels * LANES, weights.panels * weights.panel_bytes
            yield (
                Linear(x=x, weights=weights, bias=bias, out=out, column=column, **run_fields),
                ProductCost(weights.inputs, outputs, size, self._experts, reach, weights.method),
            )
            column += 0 if self._gated else outputs


def whole_vectors(values: np.ndarray) -> np.ndarray:
    """Pad the last axis to whole vectors, in fp32."""
    more = padded(values.shape[-1]) - values.shape[-1]
    return np.pad(values.astype(np.float32), [(0, 0)] * (values.ndim - 1) + [(0, more)])


def _packed_bias(
    parts: Sequence[MatrixSlice], biases: Sequence[np.ndarray | None], gated: bool
) -> np.ndarray | None:
    """Lay out biases, each [outputs] or [experts, outputs], as the panels lie."""
    if all(bias is None for bias in biases):
        return None
    panels = []
    for part, bias in zip(parts, biases, strict=True):
        values = np.atleast_2d(np.zeros(len(part.rows)) if bias is None else bias[..., part.rows])
        panels.append(whole_vectors(values).reshape(len(values), part.panels, LANES))
    return np.concatenate(panels, axis=2 if gated else 1).ravel()
