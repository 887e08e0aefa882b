"""Gives a plan's products slots for adapters, and packs an adapter into one."""

from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from cpuinfer.kernels.layout import LANES, padded
from cpuinfer.kernels.matmul.dots import basic_dot
from cpuinfer.kernels.matmul.formats import FORMATS
from cpuinfer.kernels.matmul.lora import Lora, LowRank
from cpuinfer.kernels.matmul.product import product
from cpuinfer.kernels.matmul.tile import Method
from cpuinfer.kernels.ops.adapters import ReadAdapters
from cpuinfer.kernels.ops.step import Step
from cpuinfer.kernels.runtime.memory import Arena
from cpuinfer.kernels.runtime.plan import Rows, make_rows
from cpuinfer.model.run.sizing import Limits
from cpuinfer.model.weights.adapter import Adapter, Factors, Place

ADAPTERS = "adapters"  # The input that has each row's slot.
_ROW_WORDS = 2


class _Target(NamedTuple):
    """The matrices of one product, with this rank's outputs of each."""

    parts: dict[Place, range]
    gated: bool  # The panels of its two parts alternate.
    slots: np.ndarray  # Of `LowRank`.


class AdapterPlan:
    """A product takes all its parts' A at once, and a B that is zero outside their blocks."""

    def __init__(self, step: Step, given: Rows, limits: Limits, instruction_set: str) -> None:
        self.slots = 1 + limits.max_outputs  # As many adapters as a step has sequences.
        self._targets: list[_Target] = []
        self._packed: dict[int, list[LowRank]] = {}  # By slot. These keep the arrays alive.
        self._active = np.zeros(1, np.int64)
        words = make_rows(limits.max_rows, _ROW_WORDS, step.rows)
        output_words = make_rows(limits.max_outputs, _ROW_WORDS, step.outputs)
        self._words = defaultdict(lambda: words, {id(output_words.count): output_words})
        dot = basic_dot(FORMATS["fp16"], instruction_set)
        self._product = product(Method(dot.arranged(FORMATS["fp16"]), dot))
        self.first_operation = ReadAdapters(
            step=step, given=given, words=words, output_words=output_words, active=self._active
        )

    def words(self, x: Rows, regroup: Callable[[Rows], Rows] | None) -> Rows:
        """Return the words that name the adapter of each of a product's rows."""
        words = self._words[id(x.count)]
        if regroup:
            words = regroup(words)
            self._words[id(words.count)] = words
        return words

    def attach(self, parts: dict[Place, range], gated: bool, words: Rows, low: Rows) -> Lora:
        """Give a product its slots. `low` is a buffer for A x."""
        slots = np.zeros(self.slots, LowRank.dtype)
        self._targets.append(_Target(parts, gated, slots))
        return Lora(
            slots=LowRank.array(slots), words=words, active=self._active, low=low,
            product=self._product,
        )  # fmt: skip

    def load(self, slot: int, adapter: Adapter | None) -> None:
        """Put an adapter in a slot, or empty it."""
        arena = Arena()
        packed = [_pack(target, adapter, arena) for target in self._targets]
        for target, matrices in zip(self._targets, packed, strict=True):
            target.slots[slot] = matrices.record[0]
        self._packed[slot] = packed


def _pack(target: _Target, adapter: Adapter | None, arena: Arena) -> LowRank:
    factors = [adapter.factors.get(place) if adapter else None for place in target.parts]
    distinct = {id(each.a): each.a for each in factors if each}
    if not (distinct and any(target.parts.values())):
        return LowRank(a=None, b=None, rank=0)
    a = np.concatenate(list(distinct.values()), axis=1)
    rank = padded(a.shape[1])
    starts = np.cumsum([0, *(each.shape[1] for each in distinct.values())])
    first = dict(zip(distinct, starts.tolist(), strict=False))

    def block(each: Factors | None, rows: range) -> np.ndarray:
        b = np.zeros((len(a), len(rows), rank), np.float16)
        if each:
            start = first[id(each.a)]
            b[:, :, start : start + each.a.shape[1]] = each.b[:, rows.start : rows.stop]
        return _panels(b)

    blocks = [block(*part) for part in zip(factors, target.parts.values(), strict=True)]
    b = np.stack(blocks, axis=2) if target.gated else np.concatenate(blocks, axis=1)
    return LowRank(a=_copied(_panels(a), arena), b=_copied(b, arena), rank=rank)


def _panels(matrices: np.ndarray) -> np.ndarray:
    """Turn [experts][outputs][inputs] into [experts][panels][inputs][16]."""
    experts, outputs, inputs = matrices.shape
    whole = np.pad(matrices, ((0, 0), (0, -outputs % LANES), (0, 0)))
    return whole.reshape(experts, padded(outputs) // LANES, LANES, inputs).swapaxes(2, 3)


def _copied(values: np.ndarray, arena: Arena) -> np.ndarray:
    out = arena.take(values.nbytes).view(np.float16).reshape(values.shape)
    out[...] = values
    return out
