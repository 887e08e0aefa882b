"""Finds the roles that an adapter's modules belong to, and checks their shapes."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from cpuinfer.checkpoint.config.names import TensorName, TensorNames
from cpuinfer.checkpoint.files.stored import DiskArray
from cpuinfer.checkpoint.roles import module_rows, rows_in
from cpuinfer.errors import CpuinferError
from cpuinfer.model.spec import ModelSpec
from cpuinfer.model.weights.adapter import MAX_RANK, Factors, Place
from cpuinfer.model.weights.tensors import MatrixSpec, Table

HEAD = "lm_head"


class Module(NamedTuple):
    """A and B as they are stored. For a stack of experts, PEFT's are flat and GGUF's are not."""

    a: DiskArray
    b: DiskArray


class ModuleReader:
    """Reads `modules`, which go by `names`. `scale` is given a module's name and its rank."""

    def __init__(
        self,
        source: object,
        modules: Mapping[str, Module],
        names: TensorNames,
        scale: Callable[[str, int], float],
    ) -> None:
        self._source, self._modules, self._scale = source, modules, scale
        self._names = {**names, "head": (TensorName(HEAD),)}
        self._read: dict[str, Factors] = {}

    def factors(self, spec: ModelSpec) -> dict[Place, Factors]:
        """Return what the adapter adds to each role. A module that would be ignored is refused."""
        found = {}
        for layer in (None, *range(len(spec.layers))):
            table = dict(spec.tensors(layer))
            if layer is None:
                table["head"] = table["embedding"]
            for role, matrix in table.items():
                if isinstance(matrix, MatrixSpec) and matrix.adaptable and role != "embedding":
                    found[layer, role] = self._role(role, matrix, table, layer)
        for name in sorted(self._modules.keys() - self._read.keys()):
            # What training never reached, as a tower on text, is still zero.
            if all(matrix.finite().any() for matrix in self._modules[name]):
                raise CpuinferError(
                    f"{self._source} adapts {name}, which this model lacks or cannot adapt; "
                    "check that it is the adapter's base model"
                )
        return {place: factors for place, factors in found.items() if factors}

    def _role(
        self, role: str, matrix: MatrixSpec, table: Table, layer: int | None
    ) -> Factors | None:
        for source in self._names[role]:
            shape = module_rows(source, role, table), matrix.inputs
            if source.stacked:
                whole = self._stack(source.module.format(layer=layer), matrix.experts, shape)
            else:
                experts = range(matrix.experts or 1)
                modules = (source.module.format(layer=layer, expert=e) for e in experts)
                whole = _stacked([self._module(name, name, 1, shape) for name in modules])
            if whole:
                return Factors(whole.a, whole.b[:, rows_in(source, role, table)])
        return None

    def _stack(self, name: str, experts: int, shape: tuple[int, int]) -> Factors | None:
        """PEFT wraps the stacks' parent once for each, so only their shapes tell them apart."""
        parent = name.rpartition(".")[0]
        for wrapper in (parent, f"{parent}.base_layer"):
            module = self._modules.get(wrapper)
            if module and (*module.b.shape[:1], *module.a.shape[1:]) == shape:
                return self._module(wrapper, name, experts, shape)
        return self._module(name, name, experts, shape)

    def _module(self, key: str, name: str, experts: int, shape: tuple[int, int]) -> Factors | None:
        if key in self._modules and key not in self._read:
            a, b = _matrices(self._modules[key], experts, shape)
            scaled = b * np.float32(self._scale(name, a.shape[1]))
            if max(np.abs(a).max(), np.abs(scaled).max()) > np.finfo(np.float16).max:
                raise CpuinferError(f"{self._source}: {name} holds weights beyond fp16's range")
            self._read[key] = Factors(a.astype(np.float16), scaled.astype(np.float16))
        return self._read.get(key)


def _matrices(
    module: Module, experts: int, shape: tuple[int, int]
) -> tuple[np.ndarray, np.ndarray]:
    """Read A as [experts, rank, inputs], and B as [experts, outputs, rank]."""
    outputs, inputs = shape
    is_flat = len(module.a.shape) != 3
    rank = sum(module.a.shape[-2:-1]) // (experts if is_flat else 1)
    if not 0 < rank <= MAX_RANK:
        raise CpuinferError(f"tensor {module.a.name} has rank {rank}; ranks run up to {MAX_RANK}")
    if not is_flat:
        a = module.a.expect((experts, rank, inputs)).finite()
        return a, module.b.expect((experts, outputs, rank)).finite()
    a = module.a.expect((experts * rank, inputs)).finite()
    b = module.b.expect((outputs, rank * experts)).finite()
    return a.reshape(experts, rank, inputs), b.reshape(outputs, rank, experts).transpose(2, 0, 1)


def _stacked(experts: list[Factors | None]) -> Factors | None:
    """Join the experts' own modules, with zeros for those that have none or a lower rank."""
    given = [each for each in experts if each]
    if len(experts) == 1 or not given:
        return experts[0]
    rank = max(each.a.shape[1] for each in given)
    a = np.zeros((len(experts), rank, given[0].a.shape[2]), np.float16)
    b = np.zeros((len(experts), given[0].b.shape[1], rank), np.float16)
    for index, each in enumerate(experts):
        if each:
            a[index, : each.a.shape[1]], b[index, :, : each.a.shape[1]] = each.a[0], each.b[0]
    return Factors(a, b)


def paired(source: object, halves: Mapping[tuple[str, str], DiskArray]) -> dict[str, Module]:
    """Pair tensors that go by their module's name, and by "a" or "b"."""
    for (name, half), tensor in halves.items():
        if (name, "b" if half == "a" else "a") not in halves:
            raise CpuinferError(f"{source} has only one of A and B: {tensor.name}")
    if not halves:
        raise CpuinferError(f"{source} has no LoRA tensors")
    return {name: Module(halves[name, "a"], halves[name, "b"]) for name, _ in halves}
