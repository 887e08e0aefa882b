"""Finds the tensor of every role, and checks all shapes and types before anything is loaded."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from cpuinfer.checkpoint.decoder import Decoder
from cpuinfer.checkpoint.files.stored import Store, Stored
from cpuinfer.checkpoint.names import HEADS, PREFIXES, Names, Place
from cpuinfer.checkpoint.quantized.schemes import Scheme
from cpuinfer.model.tensors import Matrix, QuantizedMatrix

_LAYER_NORMS = ("attention_norm", "attention_output_norm", "mlp_norm", "mlp_output_norm")
_COMPARED_ROWS = 1024


class Weights:
    """The `Tensors` of a checkpoint. `spec` is the decoder's, with `tied` settled by the files."""

    def __init__(
        self, store: Store, decoder: Decoder, names: Names, scheme: Scheme | None = None
    ) -> None:
        self._store, self._names, self._scheme = store, names, scheme
        self._biased = decoder.biased
        self.spec = spec = decoder.spec
        embedding = names["embedding"][0].module
        self.prefix = next((p for p in PREFIXES if store.has_module(p + embedding)), PREFIXES[0])
        self._matrices: dict[tuple[str, int | None, int | None], Matrix | QuantizedMatrix] = {}
        self._norms: dict[tuple[str, int | None], Stored] = {}
        self._biases: dict[tuple[str, int | None], tuple[Stored, slice]] = {}
        self._positions = None

        self._add_matrix("embedding", {"embedding": spec.vocab_size}, spec.hidden_size)
        for layer in range(len(spec.layers)):
            self._add_layer(layer)
        self._add_norm("final_norm", spec.hidden_size)
        self._add_head()
        if "positions" in names:
            table = store[self._find("positions")[1] + ".weight"]
            self._positions = table.expect((decoder.context_length, spec.hidden_size))

    def matrix(
        self, role: str, layer: int | None = None, expert: int | None = None
    ) -> Matrix | QuantizedMatrix | None:
        return self._matrices.get((role, layer, expert))

    def norm(self, role: str, layer: int | None = None) -> np.ndarray | None:
        stored = self._norms.get((role, layer))
        return None if stored is None else stored.finite()

    def bias(self, role: str, layer: int | None = None) -> np.ndarray | None:
        if (role, layer) not in self._biases:
            return None
        stored, part = self._biases[role, layer]
        return stored.finite()[part]

    def positions(self) -> np.ndarray | None:
        return None if self._positions is None else self._positions.finite()

    def matrices(self) -> Iterator[Matrix | QuantizedMatrix]:
        return iter(self._matrices.values())

    def _add_layer(self, layer: int) -> None:
        spec, hidden = self.spec, self.spec.hidden_size
        queries, keys = spec.heads * spec.head_size, spec.kv_heads * spec.head_size
        size, experts = spec.layers[layer].mlp_size, spec.layers[layer].experts
        outputs = {"q": queries, "k": keys, "v": keys, "o": hidden}
        outputs |= {"gate": size, "up": size, "down": hidden}
        for role in ("q", "k", "v", "o"):
            self._add_matrix(role, outputs, queries if role == "o" else hidden, layer)
        if experts:
            self._add_matrix("router", {"router": experts.count}, hidden, layer)
        for expert in range(experts.count) if experts else (None,):
            for role in ("gate", "up", "down"):
                if role in self._names:
                    self._add_matrix(
                        role, outputs, size if role == "down" else hidden, layer, expert
                    )
        for role in (*_LAYER_NORMS, "q_norm", "k_norm"):
            if role in self._names:
                self._add_norm(role, hidden if role in _LAYER_NORMS else spec.head_size, layer)

    def _find(
        self, role: str, layer: int | None = None, expert: int | None = None
    ) -> tuple[Place, str]:
        """The first place that exists; else the usual one, for the error to name."""
        places = self._names[role if expert is None else f"expert_{role}"]
        found = [(p, self.prefix + p.module.format(layer=layer, expert=expert)) for p in places]
        return next((pair for pair in found if self._store.has_module(pair[1])), found[0])

    def _add_norm(self, role: str, size: int, layer: int | None = None) -> None:
        module = self._find(role, layer)[1]
        self._norms[role, layer] = self._store[module + ".weight"].expect((size,))
        if role in self._biased:
            self._biases[role, layer] = self._store[module + ".bias"].expect((size,)), slice(None)

    def _add_matrix(
        self,
        role: str,
        outputs: Mapping[str, int],
        inputs: int,
        layer: int | None = None,
        expert: int | None = None,
    ) -> None:
        place, module = self._find(role, layer, expert)
        parts = place.fused or (role,)
        first = sum(outputs[part] for part in parts[: parts.index(role)])
        total = sum(outputs[part] for part in parts)
        if place.stacked:
            assert layer is not None and expert is not None
            experts = self.spec.layers[layer].experts
            assert experts is not None
            stack = self._weight(module).expect((experts.count, total, inputs))
            matrix: Matrix | QuantizedMatrix = _plain(stack.at(expert), (total, inputs))
        else:
            matrix = self._module(module, (total, inputs), place.transposed)
        if place.fused:
            read: Any = _shifted(matrix.read, first)
            matrix = replace(matrix, shape=(outputs[role], inputs), read=read)
        self._matrices[role, layer, expert] = matrix
        if role in self._biased:
            bias = self._store[module + ".bias"].expect((total,))
            self._biases[role, layer] = bias, slice(first, first + outputs[role])

    def _weight(self, module: str) -> Stored:
        return self._store[module if module in self._store else module + ".weight"]

    def _module(
        self, module: str, shape: tuple[int, int], transposed: bool = False
    ) -> Matrix | QuantizedMatrix:
        quantized = self._scheme.matrix(self._store, module, shape) if self._scheme else None
        return quantized or _plain(self._weight(module), shape, transposed)

    def _add_head(self) -> None:
        """As in transformers, a stored head that differs from the embedding unties them."""
        module = next(filter(self._store.has_module, HEADS), None)
        if module is None and self.spec.tied:
            return
        embedding = self._matrices["embedding", None, None]
        head = self._module(module or HEADS[0], embedding.shape)
        if not (self.spec.tied and _equal(head, embedding)):
            self._matrices["head", None, None] = head
            self.spec = replace(self.spec, tied=False)


def _plain(stored: Stored, shape: tuple[int, int], transposed: bool = False) -> Matrix:
    stored.expect(shape[::-1] if transposed else shape)
    read = stored.transposed if transposed else stored.rows
    return Matrix(stored.name, shape, stored.dtype, read)


def _shifted(read: Callable[[int, int], Any], first: int) -> Callable[[int, int], Any]:
    return lambda start, stop: read(first + start, first + stop)


def _equal(one: Matrix | QuantizedMatrix, other: Matrix | QuantizedMatrix) -> bool:
    if not (isinstance(one, Matrix) and isinstance(other, Matrix) and one.dtype == other.dtype):
        return False
    for start in range(0, one.shape[0], _COMPARED_ROWS):
        stop = min(start + _COMPARED_ROWS, one.shape[0])
        if one.read(start, stop).tobytes() != other.read(start, stop).tobytes():
            return False
    return True
