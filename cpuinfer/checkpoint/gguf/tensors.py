"""Finds a GGUF file's tensors by role, and undoes the converter's changes to them."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from cpuinfer.checkpoint.config.fields import ConfigFields
from cpuinfer.checkpoint.config.names import TensorNames
from cpuinfer.checkpoint.config.rope import exact_log
from cpuinfer.checkpoint.files.stored import FLOATS, DiskArray, TensorFiles
from cpuinfer.checkpoint.files.tables import open_table
from cpuinfer.checkpoint.gguf.ollama import translate_tensors
from cpuinfer.checkpoint.quantized.packing import FP8, fp8_codes, with_zero_points
from cpuinfer.checkpoint.roles import StoredTensors
from cpuinfer.errors import CpuinferError
from cpuinfer.kernels.matmul.gguf.layouts import BLOCK_FORMATS
from cpuinfer.model.blocks.delta_net import DeltaNet
from cpuinfer.model.spec import ModelSpec
from cpuinfer.model.weights.tensors import (
    AnyMatrix,
    ArraySpec,
    BlockMatrix,
    Codes,
    DiskTable,
    MatrixSpec,
    QuantizedMatrix,
    Table,
    picked,
    with_row_scales,
)

# These have a part for each value head of a delta net.
BY_VALUE_HEAD = ("delta_v", "z", "beta", "dt", "dt_bias", "log_rate", "convolution")
# The scales with which a GPU would quantise activations and the KV cache.
_UNNEEDED_SCALES = (".input_scale", ".k_scale", ".v_scale")


def gguf_store(tensors: Mapping[str, DiskArray], source: Path) -> TensorFiles:
    """Returns a file's tensors, without any tower, under the names that `StoredTensors` expects."""
    renamed = {_usual_name(name): tensor for name, tensor in translate_tensors(tensors).items()}
    return TensorFiles(renamed, str(source))


def _usual_name(name: str) -> str:
    if name in ("output.weight", "output.scale"):
        return name.replace("output", "lm_head")
    return name.replace("_exps.bias", "_exps_bias")


class GgufTensors(StoredTensors):
    def __init__(
        self, store: TensorFiles, keys: ConfigFields, spec: ModelSpec, names: TensorNames
    ) -> None:
        self._keys = keys
        store.unused -= {name for name in store.unused if name.endswith(_UNNEEDED_SCALES)}
        super().__init__(store, spec, names, prefix="")

    def beside(
        self, store: TensorFiles, spec: ModelSpec, names: TensorNames, prefix: str
    ) -> StoredTensors:
        return GgufTensors(store, self._keys, spec, names)

    def _module(
        self, store: TensorFiles, module: str, shape: tuple[int, int], transposed: bool = False
    ) -> AnyMatrix:
        stored = store.weight(module)
        stored = replace(stored, shape=(math.prod(stored.shape[:-1]), *stored.shape[-1:]))
        if stored.dtype == FP8:
            return _fp8_matrix(stored.expect(shape, FP8), self._tensor_scale(store, module))
        if not stored.dtype.names:
            return super()._module(TensorFiles({module: stored}, ""), module, shape, transposed)
        kind = _expect_blocks(stored, shape)
        scale = self._tensor_scale(store, module)

        def read(start: int, stop: int) -> np.ndarray:
            rows = stored.rows(start, stop).view(np.uint8)
            return with_row_scales(rows, scale()) if BLOCK_FORMATS[kind].block.row_scale else rows

        return BlockMatrix(stored.name, shape, kind, read)

    def _tensor_scale(self, store: TensorFiles, module: str) -> Callable[[], float]:
        """Returns what reads the scale of an NVFP4 or FP8 tensor, which is left out if it is 1."""
        # The converter multiplies the scales of Gemma 4's experts into those of its router.
        in_router = "expert_scales" in self.names and module.endswith("ffn_down_exps")
        dtype = store.weight(module).dtype
        is_scaled = dtype == FP8 or any(
            BLOCK_FORMATS[kind].block.row_scale for kind in dtype.names or ()
        )
        if in_router or not is_scaled or module + ".scale" not in store:
            return lambda: 1.0
        stored = _reshaped(store[module + ".scale"], (1,)).expect((1,))
        return lambda: float(stored.finite()[0])

    def _add_matrix(
        self, role: str, wanted: MatrixSpec, table: Table, layer: int | None, expert: int | None
    ) -> None:
        super()._add_matrix(role, wanted, table, layer, expert)
        if (order := self._order(role, layer, wanted.outputs)) is not None:
            self._matrices[role, layer, expert] = picked(self.matrix(role, layer, expert), order)

    def _add_array(self, role: str, array: ArraySpec, layer: int | None) -> None:
        module = self._find(role, layer)[1]
        if array.integers:
            values = self._integers(module, array.shape[0])
            self._arrays[role, layer] = lambda: values
        elif not array.on_disk:
            self._add_floats(role, module, array, layer)
        else:
            self._disk_tables[role, layer] = self._find_table(module, array.shape)

    def _find_table(self, module: str, shape: tuple[int, ...]) -> Callable[[], DiskTable]:
        table = self._store.weight(module)
        rows, width = shape
        shape = (rows if rows >= 0 else table.shape[0] or 1, width)
        if table.dtype.names:
            _expect_blocks(table, shape)
        else:
            table.expect(shape, *FLOATS.values(), FP8)
        scale = self._tensor_scale(self._store, module)
        return lambda: open_table([table], scale())

    def _integers(self, key: str, count: int) -> np.ndarray:
        values = self._keys.items(key, int)
        if len(values) != count or not all(0 <= value < 1 << 63 for value in values):
            raise self._keys.invalid(key, f"a list of {count} integers from 0 to 2^63 - 1")
        return np.array(values, np.int64)

    def _add_floats(self, role: str, module: str, array: ArraySpec, layer: int | None) -> None:
        stored = _reshaped(self._store.weight(module), array.shape).expect(array.shape)
        order = self._order(role, layer, array.shape[0])

        def read() -> np.ndarray:
            values = _log_rates(stored) if role == "log_rate" else stored.finite()
            return values if order is None else values[order]

        self._arrays[role, layer] = read
        self._add_array_bias(role, module, array, layer)

    def _order(self, role: str, layer: int | None, rows: int) -> np.ndarray | None:
        """Returns the file's row for each of ours, if it tiles value heads that we group by key."""
        net = delta_net_of(self.spec, layer)
        if not (role in BY_VALUE_HEAD and net and net.tiled):
            return None
        first = 2 * net.key_heads * net.key_size if role == "convolution" else 0
        return np.concatenate([np.arange(first), first + tiled_rows(net, rows - first)])


def tiled_rows(net: DeltaNet, rows: int) -> np.ndarray:
    """Returns the tiled row for each of those that are grouped by key."""
    heads = np.arange(rows).reshape(net.value_heads // net.key_heads, net.key_heads, -1)
    return heads.swapaxes(0, 1).ravel()


def _fp8_matrix(codes: DiskArray, scale: Callable[[], float]) -> QuantizedMatrix:
    outputs, inputs = codes.shape

    def read(start: int, stop: int) -> Codes:
        scales = np.full((stop - start, 1), scale())
        return with_zero_points(fp8_codes(codes, start, stop), scales, 0, codes)

    return QuantizedMatrix(codes.name, (outputs, inputs), "fp8", inputs, read)


def _expect_blocks(stored: DiskArray, shape: tuple[int, int]) -> str:
    """Checks the shape of a quantised tensor, and returns the name of its type."""
    (kind,) = stored.dtype.names or ()
    inputs = stored.shape[-1] * BLOCK_FORMATS[kind].block.inputs
    replace(stored, shape=(*stored.shape[:-1], inputs)).expect(shape, stored.dtype)
    return kind


def _reshaped(stored: DiskArray, shape: tuple[int, ...]) -> DiskArray:
    """Restores the shape of a small tensor, to which the converter adds or drops axes."""
    fits = stored.nbytes == replace(stored, shape=shape).nbytes
    return replace(stored, shape=shape) if fits else stored


def _log_rates(stored: DiskArray) -> np.ndarray:
    """Recovers `A_log`, of which the file holds -exp."""
    if (values := stored.finite()).max() >= 0:
        raise CpuinferError(f"tensor {stored.name} must be negative; the file is damaged")
    return np.array([exact_log(-value) for value in values.tolist()], np.float32)


def delta_net_of(spec: ModelSpec, layer: int | None) -> DeltaNet | None:
    return next((block for block in spec.layers[layer or 0] if isinstance(block, DeltaNet)), None)
