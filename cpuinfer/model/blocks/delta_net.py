"""Gated DeltaNet: each head's state decays, and is corrected towards the value of each key."""

import math
from dataclasses import dataclass

import numpy as np

from cpuinfer.kernels.ops.gates import Gate
from cpuinfer.kernels.ops.recurrent.head_order import TileHeads
from cpuinfer.model.blocks.norms import pre_norm
from cpuinfer.model.blocks.recurrent import (
    columns_of,
    convolve,
    decay,
    decay_tensors,
    norm_parts,
    products,
    recur,
)
from cpuinfer.model.builder import BuildableBlock, Builder
from cpuinfer.model.spec import ModelSpec
from cpuinfer.model.weights.shard import Split
from cpuinfer.model.weights.tensors import ArraySpec, MatrixSpec, Table

DELTA_QKV = ("delta_q", "delta_k", "delta_v")
_LENGTH_EPS = 1e-6  # Added to the squared length of a query or key.


@dataclass(frozen=True)
class DeltaNet(BuildableBlock):
    key_heads: int  # Ranks split these.
    value_heads: int
    key_size: int
    value_size: int
    taps: int  # Of the convolution.
    sigmoid_gate: bool = False  # Or else SiLU.
    tiled: bool = False  # `mixer_out` takes every key's first value head, then every second one.

    mixes_tokens = True

    def tensors(self, model: ModelSpec) -> Table:
        hidden, per_key = model.hidden_size, self.value_heads // self.key_heads

        def outputs(each: int) -> MatrixSpec:
            return MatrixSpec(self.key_heads * each, hidden, Split(each), after="mixer_norm")

        keys, values = outputs(self.key_size), outputs(per_key * self.value_size)
        return {
            "mixer_norm": model.norm_over(hidden),
            **dict(zip(DELTA_QKV, (keys, keys, values), strict=True)),
            "z": values,
            **dict.fromkeys(("beta", "dt"), outputs(per_key)._replace(high_precision=True)),
            "convolution": ArraySpec((2 * keys.outputs + values.outputs, 1, self.taps)),
            **decay_tensors(self.value_heads),
            "state_norm": ArraySpec((self.value_size,)),
            "mixer_out": MatrixSpec(hidden, values.outputs),
        }

    def emit(self, b: Builder) -> None:
        size = self.key_size
        per_key = self.value_heads // self.key_heads
        out = b.rows("recurred", self.value_heads * self.value_size)
        y = columns_of(out, b.columns("z"))

        x = pre_norm(b, "mixer_norm")
        q, k, v, z = products(b, x, *DELTA_QKV, "z")
        beta, dt = products(b, x, "beta", "dt")
        convolve(b, "convolution", q, DELTA_QKV, silu=True)
        norm_parts(b, q, size, np.array(1 / size), _LENGTH_EPS / size)  # To length 1 / sqrt(size).
        norm_parts(b, k, size, np.array(1 / math.sqrt(size)), _LENGTH_EPS / size)  # To length 1.
        recur(
            b, decay(b, dt, beta), size, self.value_size, per_key=per_key,
            queries=q, keys=k, values=v, strengths=beta, delta=True, out=y,
        )  # fmt: skip
        norm_parts(b, y, self.value_size, b.array("state_norm"))
        b.add(Gate(x=y, gate=z, sigmoid=self.sigmoid_gate))
        out = b.gather(b.mixed(out), per_key * self.value_size)
        if self.tiled:
            grouped, out = out, b.rows("tiled", out.width)
            b.add(TileHeads(x=grouped, size=self.value_size, groups=self.key_heads, out=out))
        b.add_back(out, "mixer_out", "mixer_output_norm")
