"""This rank's slice of a decoder's weights."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cpuinfer.kernels.layout import LANES, padded
from cpuinfer.kernels.matmul.linear import Weights
from cpuinfer.kernels.ops.norm import NormWeights
from cpuinfer.model.loader import Loader, Part
from cpuinfer.model.shard import Shard
from cpuinfer.model.spec import ModelSpec
from cpuinfer.model.tensors import MatrixRole, NormRole, Tensors


class Projection(NamedTuple):
    weights: Weights
    bias: np.ndarray | None  # [16 * panels]
    column: int  # Of its first output, among all ranks' outputs.
    gated: bool


@dataclass(frozen=True)
class Layer:
    attention_norm: NormWeights
    qkv: Projection
    q_norm: NormWeights | None
    k_norm: NormWeights | None
    o: Projection
    attention_output_norm: NormWeights | None
    mlp_norm: NormWeights
    router: Projection | None  # Whole, on every rank.
    up: Projection  # With the gate, if there is one.
    down: Projection
    mlp_output_norm: NormWeights | None


class DecoderWeights:
    """Reserves every matrix with `loader`; they hold data once it has filled them."""

    def __init__(
        self, spec: ModelSpec, tensors: Tensors, dtype: str, shard: Shard, loader: Loader
    ) -> None:
        self.spec, self.shard, self.instruction_set = spec, shard, loader.instruction_set
        self._tensors, self._dtype, self._loader = tensors, dtype, loader
        # Errors in these reach the logits undamped, or flip a choice of expert.
        self._careful = "int8" if dtype == "int4" else dtype
        tokens = shard.columns(spec.vocab_size)
        self.final_norm = self._required_norm("final_norm", None)
        self.embedding = self._project({"embedding": tokens}, None, self._careful)
        self.head = (
            self.embedding if spec.tied else self._project({"head": tokens}, None, self._careful)
        )
        positions = tensors.positions()
        self.positions = None if positions is None else np.ascontiguousarray(positions, np.float32)
        self.layers = [self._layer(index) for index in range(len(spec.layers))]
        self.bytes = loader.bytes

    def _layer(self, index: int) -> Layer:
        spec, shard, dtype = self.spec, self.shard, self._dtype
        queries, keys = (
            range(heads.start * spec.head_size, heads.stop * spec.head_size)
            for heads in (shard.query_heads(spec), shard.kv_heads(spec))
        )
        hidden, mlp = shard.columns(spec.hidden_size), shard.columns(spec.layers[index].mlp_size)
        mixture = spec.layers[index].experts
        experts: Sequence[int | None] = range(mixture.count) if mixture else [None]
        gated = self._tensors.matrix("gate", index, experts[0]) is not None
        up: dict[MatrixRole, range] = {"gate": mlp, "up": mlp} if gated else {"up": mlp}
        attention_norm = self._required_norm("attention_norm", index)
        mlp_norm = self._required_norm("mlp_norm", index)
        return Layer(
            attention_norm=attention_norm,
            qkv=self._project({"q": queries, "k": keys, "v": keys}, index, dtype, attention_norm),
            q_norm=self._norm("q_norm", index),
            k_norm=self._norm("k_norm", index),
            o=self._project({"o": hidden}, index, dtype),
            attention_output_norm=self._norm("attention_output_norm", index),
            mlp_norm=mlp_norm,
            router=self._project({"router": range(mixture.count)}, index, self._careful, mlp_norm)
            if mixture
            else None,
            up=self._project(up, index, dtype, mlp_norm, experts),
            down=self._project({"down": hidden}, index, dtype, None, experts),
            mlp_output_norm=self._norm("mlp_output_norm", index),
        )

    def _project(
        self,
        outputs: dict[MatrixRole, range],
        layer: int | None,
        dtype: str,
        after: NormWeights | None = None,
        experts: Sequence[int | None] = (None,),
    ) -> Projection:
        def part(role: MatrixRole, expert: int | None) -> Part:
            matrix = self._tensors.matrix(role, layer, expert)
            assert matrix is not None
            return Part(matrix, outputs[role])

        parts, gated = (
            [[part(role, expert) for role in outputs] for expert in experts],
            "gate" in outputs,
        )
        gain = after.weight[: self.spec.hidden_size] if after else None
        weights = self._loader.reserve(parts, dtype, gated=gated, gain=gain)
        column = next(iter(outputs.values())).start
        return Projection(weights, self._bias(outputs, layer, gated), column, gated)

    def _bias(
        self, outputs: dict[MatrixRole, range], layer: int | None, gated: bool
    ) -> np.ndarray | None:
        biases = [self._tensors.bias(role, layer) for role in outputs]
        if all(bias is None for bias in biases):
            return None
        panels = [
            _whole_vectors(np.zeros(len(rows)) if bias is None else bias[rows]).reshape(-1, LANES)
            for bias, rows in zip(biases, outputs.values(), strict=True)
        ]
        return np.concatenate(panels, axis=1 if gated else 0).ravel()

    def _norm(self, role: NormRole, layer: int | None) -> NormWeights | None:
        weight, bias = self._tensors.norm(role, layer), self._tensors.bias(role, layer)
        if weight is None:
            return None
        return NormWeights(
            weight=_whole_vectors(weight + np.float32(self.spec.norm_offset)),
            bias=None if bias is None else _whole_vectors(bias),
            eps=self.spec.norm_eps,
            centered=self.spec.norm == "layer",
        )

    def _required_norm(self, role: NormRole, layer: int | None) -> NormWeights:
        norm = self._norm(role, layer)
        assert norm is not None
        return norm


def _whole_vectors(values: np.ndarray) -> np.ndarray:
    out = np.zeros(padded(len(values)), np.float32)
    out[: len(values)] = values
    return out
