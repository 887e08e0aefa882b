"""Mamba-2: each head's state decays and takes in its input, both by a step size dt."""

from dataclasses import dataclass

from cpuinfer.kernels.ops.gates import Gate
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

_XBC = ("mamba_x", "mamba_b", "mamba_c")
MAMBA_INPUTS = ("z", *_XBC, "dt")


@dataclass(frozen=True)
class Mamba(BuildableBlock):
    heads: int
    groups: int  # Of heads that share B and C, and are normalised together.
    head_size: int
    state_size: int
    taps: int  # Of the convolution.
    bias: bool = False
    convolution_bias: bool = True

    mixes_tokens = True

    def tensors(self, model: ModelSpec) -> Table:
        hidden = model.hidden_size

        def outputs(count: int, size: int) -> MatrixSpec:
            split = Split(size, self.heads // count)
            return MatrixSpec(count * size, hidden, split, self.bias, after="mixer_norm")

        inner, shared = outputs(self.heads, self.head_size), outputs(self.groups, self.state_size)
        channels = inner.outputs + 2 * shared.outputs
        return {
            "mixer_norm": model.norm_over(hidden),
            **dict(zip(("z", *_XBC), (inner, inner, shared, shared), strict=True)),
            "dt": outputs(self.heads, 1),
            "convolution": ArraySpec((channels, 1, self.taps), self.convolution_bias),
            **decay_tensors(self.heads),
            "skip": ArraySpec((self.heads,)),
            "state_norm": ArraySpec((inner.outputs,)),
            "mixer_out": MatrixSpec(hidden, inner.outputs, bias=self.bias),
        }

    def emit(self, b: Builder) -> None:
        out = b.rows("recurred", self.heads * self.head_size)
        y = columns_of(out, b.columns("z"))
        skips = b.array("skip")[b.columns("dt")]

        z, x, keys, queries, dt = products(b, pre_norm(b, "mixer_norm"), *MAMBA_INPUTS)
        convolve(b, "convolution", x, _XBC, silu=True)
        recur(
            b, decay(b, dt), self.state_size, self.head_size, per_key=self.heads // self.groups,
            queries=queries, keys=keys, values=x, strengths=dt, skips=skips, out=y,
        )  # fmt: skip
        b.add(Gate(x=y, gate=z))
        out = b.gather(b.mixed(out), self.head_size)
        norm_parts(b, out, out.width // self.groups, b.array("state_norm"))
        b.add_back(out, "mixer_out", "mixer_output_norm")
