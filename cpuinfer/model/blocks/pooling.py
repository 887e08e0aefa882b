"""An encoder's first and last blocks: the types of a pair's tokens, pooling, and dense layers."""

from dataclasses import dataclass

from cpuinfer.kernels.matmul.linear import ACTIVATIONS
from cpuinfer.kernels.ops.pooling import AddTypes, Reduce
from cpuinfer.model.builder import BuildableBlock, Builder
from cpuinfer.model.spec import ModelSpec
from cpuinfer.model.weights.tensors import ArraySpec, MatrixSpec, Table


@dataclass(frozen=True)
class TokenTypes(BuildableBlock):
    count: int

    def tensors(self, model: ModelSpec) -> Table:
        return {"token_types": ArraySpec((self.count, model.hidden_size))}

    def emit(self, b: Builder) -> None:
        types = b.array("token_types")[[0, min(1, self.count - 1)]]
        b.add(AddTypes(step=b.step, types=types, x=b.residual))


@dataclass(frozen=True)
class Pooling(BuildableBlock):
    """Reduces a text's rows to one. Taking its first or its last row needs no block."""

    mean: bool  # Or else the largest.

    mixes_tokens = True

    def tensors(self, model: ModelSpec) -> Table:
        return {}

    def emit(self, b: Builder) -> None:
        b.add(Reduce(step=b.step, x=b.residual, mean=self.mean))
        b.residual = b.mixed(b.residual)


@dataclass(frozen=True)
class Dense(BuildableBlock):
    """Replaces each row with activation(row @ W + bias)."""

    role: str
    inputs: int
    outputs: int
    bias: bool = True
    activation: str | None = None  # "tanh", or one of `ACTIVATIONS`.

    def tensors(self, model: ModelSpec) -> Table:
        return {
            self.role: MatrixSpec(self.outputs, self.inputs, bias=self.bias, high_precision=True)
        }

    def emit(self, b: Builder) -> None:
        activation: dict[str, float] = {}
        if self.activation == "tanh":
            activation["cap"] = 1.0
        elif self.activation:
            activation["activation"] = ACTIVATIONS[self.activation]
        out = b.rows(self.role, self.outputs, b.residual)
        b.residual = b.gather(b.linear(b.residual, [self.role], out, **activation))
