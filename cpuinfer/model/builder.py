"""The builder, with which blocks add their operations to a plan."""

from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np

from cpuinfer.kernels.layout import LANES
from cpuinfer.kernels.matmul.lora import Lora
from cpuinfer.kernels.matmul.matrix import PackedMatrix
from cpuinfer.kernels.matmul.prepare import NormAndPrepare, prepare, prepared_width
from cpuinfer.kernels.ops.adapters import Shrink
from cpuinfer.kernels.ops.attention.cross import SplitSpans
from cpuinfer.kernels.ops.embeddings.lookup import Lookup
from cpuinfer.kernels.ops.norm import Norm, NormWeights
from cpuinfer.kernels.ops.places import PLACE_WORDS, PLACES, SPAN_KINDS
from cpuinfer.kernels.ops.step import KeepOutputs, ReadMessage, make_step
from cpuinfer.kernels.runtime.plan import Operation, Rows, make_rows
from cpuinfer.kernels.simd.native import Null
from cpuinfer.model.adapter_plan import ADAPTERS, AdapterPlan
from cpuinfer.model.cost import Cost, Negligible
from cpuinfer.model.run.link import Link
from cpuinfer.model.run.sizing import Limits
from cpuinfer.model.run.state import States
from cpuinfer.model.spec import Block, ImageRows, ModelSpec
from cpuinfer.model.weights.adapter import MAX_RANK
from cpuinfer.model.weights.disk_tables import DiskTables
from cpuinfer.model.weights.loader import HIGH_PRECISION_DTYPES, Loader, MatrixSlice
from cpuinfer.model.weights.projection import Projection, Reach, whole_vectors
from cpuinfer.model.weights.shard import Shard
from cpuinfer.model.weights.tensors import AnyMatrix, MatrixSpec, Tensors

T = TypeVar("T")


class BuildableBlock(Block):
    """A block with the code that builds it."""

    @abstractmethod
    def emit(self, b: "Builder") -> None:
        """Add the block's operations to the plan, with their state and their cost."""


class Builder:
    """Collects a plan, and reserves the weights, buffers and state that it needs.

    Tensors are named by their role in the table of the layer that was entered last. Every rank
    adds the same operations, each over its own columns.
    """

    def __init__(
        self,
        spec: ModelSpec,
        tensors: Tensors,
        dtype: str,
        limits: Limits,
        loader: Loader,
        link: Link | None = None,
        *,
        target: "Builder | None" = None,
        images: ImageRows | None = None,
        lora: bool = False,
    ) -> None:
        self.spec, self.limits, self.loader, self.link = spec, limits, loader, link
        self.shard = link.shard if link else Shard(0, 1)
        self.target = target  # For a draft head, the model that it drafts for.
        self.images = images
        self.rope_axes = images.rope_axes if images else ()
        self.states = States(limits)
        self.inputs: dict[str, Rows] = {}  # What a step may bring beside its tokens,
        self.outputs: dict[str, Rows] = {}  # and what it leaves on rank 0 beside its result.
        self.disk_tables = DiskTables()
        self.operations: list[Operation] = []
        self.costs: list[Cost] = []
        self.buffer_bytes = 0
        self._tensors = tensors
        self.dtype = dtype
        self._high_precision_dtype = HIGH_PRECISION_DTYPES.get(dtype, dtype)
        self._shared: dict[Hashable, Any] = {}
        self._mixers_left = sum(block.mixes_tokens for layer in spec.layers for block in layer)

        self.step = make_step(limits.max_rows)
        self.add(ReadMessage(step=self.step))
        if images and images.cross:
            self.image_step = make_step(limits.max_rows)
            kinds = self.input(SPAN_KINDS, 1)
            self.add(SplitSpans(step=self.step, images=self.image_step, kinds=kinds))
        self._count = self.step.rows
        self.residual_scale = spec.residual_scale  # For `add_back`.
        self.capacity = limits.max_rows
        self.residual = self.rows("residual", spec.hidden_size)
        self.adapters: AdapterPlan | None = None
        if lora:
            given = self.input(ADAPTERS, 1)
            self.adapters = AdapterPlan(self.step, given, limits, loader.instruction_set)
            self.add(self.adapters.first_operation)
        self.enter(None)

    def enter(self, layer: int | None) -> None:
        self.layer = layer
        self._table = self.spec.tensors(layer)

    def add(self, operation: Operation, cost: Cost | None = None) -> None:
        self.operations.append(operation)
        self.costs.append(cost or Negligible(type(operation).__name__))

    def add_block(self, block: Block) -> None:
        assert isinstance(block, BuildableBlock)
        block.emit(self)

    def add_table_read(self, operation: Operation) -> None:
        """Add an operation that reads a `lookup`."""
        self.add(operation)
        self.disk_tables.reads_end = len(self.operations)

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        """Return the value that layers share under `key`, making it on first use."""
        if key not in self._shared:
            self._shared[key] = make()
        return self._shared[key]

    def rows(self, name: Hashable, width: int, like: Rows | None = None) -> Rows:
        """Return a buffer that layers share, with as many rows as `like` or the residual."""
        count, capacity = (like.count, len(like.data)) if like else (self._count, self.capacity)
        return self.once((name, width, id(count)), lambda: self.new_rows(capacity, width, count))

    def new_rows(self, capacity: int, width: int, count: np.ndarray) -> Rows:
        rows = make_rows(capacity, width, count)
        self.buffer_bytes += rows.data.nbytes
        return rows

    def input(self, name: str, width: int) -> Rows:
        """Return the buffer of a named input. It has no rows in a step that does not bring it."""
        if name not in self.inputs:
            self.inputs[name] = self.new_rows(self.limits.max_rows, width, np.zeros(1, np.int64))
        return self.inputs[name]

    def places(self) -> Rows:
        return self.input(PLACES, PLACE_WORDS)

    def array(self, role: str) -> np.ndarray:
        return np.ascontiguousarray(self._tensors.array(role, self.layer))

    def lookup(self, role: str) -> Lookup:
        return self.disk_tables.add(self._tensors.disk_table(role, self.layer))

    def bias(self, role: str) -> np.ndarray | None:
        return self._tensors.bias(role, self.layer) if self._table[role].bias else None

    def matrix(self, role: str) -> MatrixSpec:
        matrix = self._table[role]
        assert isinstance(matrix, MatrixSpec)
        return matrix

    def stored(self, role: str) -> AnyMatrix:
        return self._tensors.matrix(role, self.layer)

    def norm_weight(self, role: str) -> np.ndarray:
        return self.array(role) + np.float32(self.spec.norm_offset)

    def norm(self, role: str) -> NormWeights:
        """Return a norm's weights, or Null if the layer has no such norm."""
        if role not in self._table:
            return Null
        bias = self.bias(role)
        return NormWeights(
            weight=whole_vectors(self.norm_weight(role)),
            bias=None if bias is None else whole_vectors(bias),
            eps=self.spec.norm_eps,
            centered=self.spec.norm == "layer",
        )

    def columns(self, role: str) -> range:
        """Return this rank's outputs of a matrix."""
        matrix = self.matrix(role)
        return self.shard.columns(matrix.outputs, matrix.split)

    def projection(self, *roles: str, gated: bool = False) -> Projection:
        return self.once((roles, self.layer), lambda: self._reserve(roles, gated))

    def linear(self, x: Rows, roles: Sequence[str], out: Rows, **fields: Any) -> Rows:
        """Write this rank's columns of out = x @ W. Two roles are a gate and what it multiplies.

        With `split_unit`, x has yet to be gathered, in that unit. `regroup` copies x's rows into
        the order of out's, once they are rounded. Other `fields` go to `Linear`.
        """
        return self.multiply(x, self.projection(*roles, gated=len(roles) == 2), out, **fields)

    def multiply(self, x: Rows, projection: Projection, out: Rows, **fields: Any) -> Rows:
        """Do as `linear` does, with a projection that may be another plan's."""
        return self._multiply(x, projection, out, column=projection.first_output, **fields)

    def side_by_side(self, x: Rows, *roles: str) -> Rows:
        """Compute this rank's outputs of several matrices, each padded to whole vectors."""
        projection = self.projection(*roles)
        return self._multiply(x, projection, self.rows(roles, projection.width, x))

    def derived(self, x: Rows, matrices: Sequence[AnyMatrix], out: Rows, **fields: Any) -> Rows:
        """Compute out = x @ W, for high-precision matrices that a block made of `stored` ones."""
        parts = [[MatrixSlice(matrix, range(matrix.shape[0]))] for matrix in matrices]
        dtype = self._high_precision_dtype
        projection = Projection(self.loader, parts, [None], dtype, gated=False, gain=None)
        return self._multiply(x, projection, out, **fields)

    def gather(self, x: Rows, unit: int = LANES, *, to_all: bool = True) -> Rows:
        """Give each rank, or only rank 0, the columns that the others have written."""
        return self._gather(x, self.shard.bounds(x.width, unit), to_all)

    @contextmanager
    def counted_by(self, count: np.ndarray) -> Iterator[None]:
        """Give blocks a residual of their own, which has all the step's rows or none."""
        usual = self._count, self.residual
        self._count = count
        self.residual = self.rows("residual", self.spec.hidden_size)
        yield
        self._count, self.residual = usual

    def keep_all_rows(self) -> None:
        """Keep every row through all layers. A later call of `mixed` cuts them to the outputs."""
        self._mixers_left += 1

    def mixed(self, x: Rows) -> Rows:
        """Note that tokens have met in x. After the last such block, only output rows go on."""
        self._mixers_left -= 1
        if self._mixers_left:
            return x
        self._count = self.step.outputs
        self.capacity = self.limits.max_outputs
        self.residual = self.still_needed(self.residual, "residual")
        return self.still_needed(x, "mixed")

    def still_needed(self, x: Rows, name: Hashable) -> Rows:
        """Return those rows of x that go on from here, which `mixed` may have cut down."""
        if x.count is self._count:
            return x
        out = self.rows(name, x.width)
        self.add(KeepOutputs(step=self.step, x=x, out=out))
        return out

    def kept(self, x: Rows) -> Rows:
        """Return `still_needed` rows, copied only once, of a buffer that layers only read."""
        return self.once(("kept", id(x), id(self._count)), lambda: self.still_needed(x, id(x)))

    def add_back(self, x: Rows, role: str, norm_role: str, split_unit: int = 0) -> None:
        """Add residual_scale * (x @ W) to the residual, or norm(x @ W) if there is that norm."""
        if norm := self.norm(norm_role):
            assert self.residual_scale == 1
            out = self.rows("block", self.spec.hidden_size)
            self.gather(self.linear(x, [role], out, split_unit=split_unit))
            self.add(Norm(x=out, weights=norm, out=self.residual, add=True))
        else:
            scale = self.residual_scale
            self.linear(x, [role], self.residual, split_unit=split_unit, scale=scale, add=True)
            self.gather(self.residual)

    def _multiply(
        self,
        x: Rows,
        projection: Projection,
        out: Rows,
        split_unit: int = 0,
        regroup: Callable[[Rows], Rows] | None = None,
        **fields: Any,
    ) -> Rows:
        if self.adapters and split_unit:  # Their A takes all of x, before it is rounded.
            x, split_unit = self.gather(x, split_unit), 0

        def adapters(roles: Sequence[str], gated: bool) -> Lora:
            if not (self.adapters and roles and self.matrix(roles[0]).adaptable):
                return Null
            # A tied embedding is multiplied only as the output head.
            parts = {
                (self.layer, "head" if r == "embedding" else r): self.columns(r) for r in roles
            }
            words = self.adapters.words(x, regroup)
            low = self.rows("low rank", len(roles) * MAX_RANK, words)
            lora = self.adapters.attach(parts, gated, words, low)
            experts = fields.get("experts", Null)
            self.add(Shrink(x=x, lora=lora, experts=experts, by_token=regroup is not None))
            return lora

        def inputs(weights: PackedMatrix) -> Rows:
            if split_unit:
                return self._gather_prepared(x, split_unit, weights)
            rows = self._prepare(x, weights)
            return regroup(rows) if regroup else rows

        reach = Reach(self._count is self.step.outputs, len(out.data) / self.capacity)
        for operation, cost in projection.operations(inputs, adapters, out, reach, **fields):
            self.add(operation, cost)
        return out

    def _prepare(self, x: Rows, weights: PackedMatrix, columns: range | None = None) -> Rows:
        """Round these columns of x, or all, as the weights take them."""
        if not (width := prepared_width(weights)):
            return x
        operation = prepare(x, self.rows("prepared", width, x), weights, columns)
        last = self.operations[-1]
        if isinstance(last, Norm) and last.out is x and columns is None:
            del self.operations[-1], self.costs[-1]
            self.add(NormAndPrepare(norm=last, prepare=operation))
        else:
            self.add(operation)
        return operation.out

    def _gather_prepared(self, x: Rows, unit: int, weights: PackedMatrix) -> Rows:
        """Gather and round x. Where no group is split, each rank rounds only its own columns."""
        bounds, group = self.shard.bounds(x.width, unit), weights.group or LANES
        width = prepared_width(weights)
        if not self.link or not width or any(bound % group for bound in bounds):
            return self._prepare(self.gather(x, unit), weights)
        rank = self.shard.rank
        rows = self._prepare(x, weights, range(bounds[rank], bounds[rank + 1]))
        return self._gather(rows, [bound * width // x.width for bound in bounds], to_all=True)

    def _gather(self, x: Rows, bounds: list[int], to_all: bool) -> Rows:
        if self.link:
            for operation in self.link.gather(x, np.array(bounds, np.int32), to_all):
                self.add(operation)
        return x

    def _reserve(self, roles: Sequence[str], gated: bool) -> Projection:
        first = self.matrix(roles[0])
        matrix = self._tensors.matrix
        experts = [
            [MatrixSlice(matrix(role, self.layer, expert), self.columns(role)) for role in roles]
            for expert in range(first.experts) or [None]
        ]
        return Projection(
            self.loader,
            experts,
            [self.bias(role) for role in roles],
            self._high_precision_dtype if first.high_precision else self.dtype,
            gated=gated,
            gain=self.norm_weight(first.after) if first.after else None,
            routed=bool(first.experts),
            roles=roles,
        )
