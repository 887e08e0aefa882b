"""Finds the tensor of every role, and checks all shapes and types before anything is loaded."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from cpuinfer.checkpoint.config.names import HEADS, PREFIXES, TensorName, TensorNames
from cpuinfer.checkpoint.files.stored import LEAST_COLUMNS, DiskArray, TensorFiles
from cpuinfer.checkpoint.files.tables import find_table
from cpuinfer.checkpoint.quantized.schemes import Scheme
from cpuinfer.model.spec import ModelSpec
from cpuinfer.model.weights.loader import storage
from cpuinfer.model.weights.tensors import (
    AnyMatrix,
    ArraySpec,
    DiskTable,
    Matrix,
    MatrixSpec,
    Table,
    picked,
)

_COMPARED_ROWS = 1024


class StoredTensors:
    """The `Tensors` of a checkpoint's files. `spec.tied` is corrected to match those files."""

    def __init__(
        self,
        store: TensorFiles,
        spec: ModelSpec,
        names: TensorNames,
        scheme: Scheme | None = None,
        prefix: str | None = None,
    ) -> None:
        """Without a `prefix` for the names, it is that of the embedding."""
        self._store, self.spec, self.names, self._scheme = store, spec, names, scheme
        if prefix is None:
            embedding = names["embedding"][0].module
            prefix = next((p for p in PREFIXES if store.has_module(p + embedding)), PREFIXES[0])
        self.prefix = prefix
        self._matrices: dict[tuple[str, int | None, int | None], AnyMatrix] = {}
        self._arrays: dict[tuple[str, int | None], Callable[[], np.ndarray]] = {}
        self._disk_tables: dict[tuple[str, int | None], Callable[[], DiskTable]] = {}
        self._biases: dict[tuple[str, int | None], tuple[DiskArray, range | np.ndarray]] = {}

        for layer in (None, *range(len(spec.layers))):
            table = spec.tensors(layer)
            for role, tensor in table.items():
                if isinstance(tensor, ArraySpec):
                    self._add_array(role, tensor, layer)
                elif role != "head":
                    for expert in range(tensor.experts) or [None]:
                        self._add_matrix(role, tensor, table, layer, expert)
        if "embedding" in spec.tensors(None):
            self._add_head()

    def beside(
        self, store: TensorFiles, spec: ModelSpec, names: TensorNames, prefix: str
    ) -> "StoredTensors":
        """Return the tensors of another component, which is stored in the same way."""
        return StoredTensors(store, spec, names, self._scheme, prefix)

    def check_arrays(self) -> None:
        """Read the small tensors now, so that a damaged one is found before anything is built."""
        for role, layer in self._arrays:
            self.array(role, layer)
        for role, layer in self._biases:
            self.bias(role, layer)

    def matrix(self, role: str, layer: int | None = None, expert: int | None = None) -> AnyMatrix:
        return self._matrices[role, layer, expert]

    def array(self, role: str, layer: int | None = None) -> np.ndarray:
        values = self._arrays[role, layer]()
        return _across_halves(values) if self.names[role][0].rope_by_halves else values

    def disk_table(self, role: str, layer: int | None = None) -> DiskTable:
        return self._disk_tables[role, layer]()

    def bias(self, role: str, layer: int | None = None) -> np.ndarray:
        stored, part = self._biases[role, layer]
        return stored.finite()[..., part]

    def matrices(self) -> Iterator[AnyMatrix]:
        return iter(self._matrices.values())

    def formats(self) -> tuple[str, ...]:
        """Say how each matrix is stored, which decides the operations of a plan."""
        return tuple(storage(matrix, "fp16").format.name for matrix in self.matrices())

    def _find(
        self, role: str, layer: int | None, expert: int | None = None
    ) -> tuple[TensorName, str]:
        """Returns the first of a role's names that exists, or else the usual one for the error."""
        found = [
            (p, ("" if p.outside else self.prefix) + p.module.format(layer=layer, expert=expert))
            for p in self.names[role]
        ]
        return next((pair for pair in found if self._store.has_module(pair[1])), found[0])

    def _add_array(self, role: str, array: ArraySpec, layer: int | None) -> None:
        module = self._find(role, layer)[1]
        if array.on_disk:
            self._disk_tables[role, layer] = find_table(self._store, module, array.shape)
        elif array.integers:
            stored = self._store.weight(module).expect(array.shape, np.dtype(np.int64))
            self._arrays[role, layer] = stored.whole
        else:
            self._arrays[role, layer] = self._store.weight(module).expect(array.shape).finite
        self._add_array_bias(role, module, array, layer)

    def _add_array_bias(self, role: str, module: str, array: ArraySpec, layer: int | None) -> None:
        if array.bias:
            bias = self._store[module + ".bias"].expect(array.shape[:1])
            self._biases[role, layer] = bias, range(array.shape[0])

    def _add_matrix(
        self, role: str, wanted: MatrixSpec, table: Table, layer: int | None, expert: int | None
    ) -> None:
        source, module = self._find(role, layer, expert)
        total = module_rows(source, role, table)
        shape = (total, wanted.inputs)
        store = self._store
        if source.stacked:
            assert expert is not None
            store = store.entry(expert, wanted.experts)
        if source.either_order and shape != store.weight(module).shape == shape[::-1]:
            matrix = replace(
                self._module(store.transposed(), module, shape), least_rows=LEAST_COLUMNS
            )
        else:
            matrix = self._module(store, module, shape, source.transposed)
        rows = rows_in(source, role, table)  # Only now are the sizes known to be true.
        self._matrices[role, layer, expert] = picked(matrix, rows)
        if wanted.bias:
            bias = self._store[module + ("_bias" if source.stacked else ".bias")]
            bias.expect((*wanted.bias_shape[:-1], total))
            self._biases[role, layer] = bias, rows

    def _module(
        self, store: TensorFiles, module: str, shape: tuple[int, int], transposed: bool = False
    ) -> AnyMatrix:
        quantized = self._scheme.matrix(store, module, shape) if self._scheme else None
        return quantized or _plain(store.weight(module), shape, transposed)

    def _add_head(self) -> None:
        """Adds the output head. As in transformers, one that differs unties the embedding."""
        module = next(filter(self._store.has_module, HEADS), None)
        if module is None and self.spec.tied:
            return
        embedding = self._matrices["embedding", None, None]
        head = self._module(self._store, module or HEADS[0], embedding.shape)
        if not (self.spec.tied and _equal(head, embedding)):
            self._matrices["head", None, None] = head
            self.spec = replace(self.spec, tied=False)


def module_rows(source: TensorName, role: str, table: Table) -> int:
    """Counts the outputs of all the roles that are fused in a module."""
    whole = source._replace(fused=source.fused + source.followed_by)
    return sum(part.outputs for part in _parts(whole, role, table).values())


def _parts(source: TensorName, role: str, table: Table) -> dict[str, MatrixSpec]:
    return {name: m for name in source.fused or (role,) if isinstance(m := table[name], MatrixSpec)}


def rows_in(source: TensorName, role: str, table: Table) -> range | np.ndarray:
    """Returns the module's row for each output of a role."""
    parts = _parts(source, role, table)
    sizes = [part.outputs for part in parts.values()]
    first = sum(sizes[: list(parts).index(role)])
    total = sum(sizes)
    matrix_spec = parts[role]
    rows: range | np.ndarray = range(first, first + matrix_spec.outputs)
    if source.by_row:
        rows = range(list(parts).index(role), total, len(parts))
    if source.by_head:
        groups = min(part.outputs // _head_size(part) for part in parts.values())
        start = first // groups
        grouped = np.arange(total).reshape(groups, -1)
        rows = grouped[:, start : start + matrix_spec.outputs // groups].ravel()
    if source.rope_interleaved:  # The kernels pair the two halves of the rotary dimensions.
        heads = np.array(rows).reshape(-1, _head_size(matrix_spec))
        rotary = matrix_spec.rotary
        heads[:, rotary] = heads[:, [*rotary[::2], *rotary[1::2]]]
        rows = heads.ravel()
    if source.rope_by_halves:
        rows = _across_halves(np.array(rows).reshape(-1, _head_size(matrix_spec))).ravel()
    return rows


def _across_halves(heads: np.ndarray) -> np.ndarray:
    """Swap the middle quarters of each head, so that pairs within its halves lie across them."""
    return heads.reshape(-1, 2, 2, heads.shape[-1] // 4).swapaxes(1, 2).reshape(heads.shape)


def _head_size(matrix: MatrixSpec) -> int:
    return matrix.split.unit if matrix.split else matrix.outputs


def _plain(stored: DiskArray, shape: tuple[int, int], transposed: bool = False) -> Matrix:
    stored.expect(shape[::-1] if transposed else shape)
    if transposed:
        return Matrix(stored.name, shape, stored.dtype, stored.transposed, LEAST_COLUMNS)
    return Matrix(stored.name, shape, stored.dtype, stored.rows)


def _equal(one: AnyMatrix, other: AnyMatrix) -> bool:
    if not (isinstance(one, Matrix) and isinstance(other, Matrix) and one.dtype == other.dtype):
        return False
    for start in range(0, one.shape[0], _COMPARED_ROWS):
        stop = min(start + _COMPARED_ROWS, one.shape[0])
        if one.read(start, stop).tobytes() != other.read(start, stop).tobytes():
            return False
    return True
