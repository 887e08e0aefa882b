"""Norms in other places than before a block: post-norm is `NoPreNorm(block)`, then `Normalize`."""

from dataclasses import dataclass

from cpuinfer.kernels.ops.norm import Norm
from cpuinfer.model.builder import Builder
from cpuinfer.model.spec import Block, ModelSpec
from cpuinfer.model.weights.tensors import MatrixSpec, Table


@dataclass(frozen=True)
class Normalize(Block):
    """residual = norm(residual)"""

    role: str

    def tensors(self, model: ModelSpec) -> Table:
        return {self.role: model.norm_over(model.hidden_size)}

    def emit(self, b: Builder) -> None:
        b.add(Norm(x=b.residual, weights=b.norm(self.role), out=b.residual))


@dataclass(frozen=True)
class NoPreNorm(Block):
    """A block that reads the residual as it is."""

    block: Block

    @property
    def mixes_tokens(self) -> bool:  # type: ignore[override]
        return self.block.mixes_tokens

    def tensors(self, model: ModelSpec) -> Table:
        table = self.block.tensors(model)
        norms = {tensor.after for tensor in table.values() if isinstance(tensor, MatrixSpec)}
        return {
            role: tensor._replace(after=None) if isinstance(tensor, MatrixSpec) else tensor
            for role, tensor in table.items()
            if role not in norms
        }

    def emit(self, b: Builder) -> None:
        self.block.emit(b)
