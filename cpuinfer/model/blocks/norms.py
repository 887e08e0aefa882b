"""Where norms go: `pre_norm` before a block, or `NoPreNorm(block)` and then `Normalize`."""

from dataclasses import dataclass

from cpuinfer.kernels.ops.norm import Norm
from cpuinfer.kernels.runtime.plan import Rows
from cpuinfer.model.blocks.hyper_connections import read_streams
from cpuinfer.model.builder import BuildableBlock, Builder
from cpuinfer.model.spec import Block, ModelSpec
from cpuinfer.model.weights.tensors import MatrixSpec, Table


def pre_norm(b: Builder, role: str) -> Rows:
    """Return a block's input: norm(residual), or the residual if the layer has no such norm."""
    if b.spec.streams:
        return read_streams(b, b.spec.streams, role)
    weights = b.norm(role)
    if not weights:
        return b.residual
    out = b.rows("normed", b.spec.hidden_size)
    b.add(Norm(x=b.residual, weights=weights, out=out))
    return out


@dataclass(frozen=True)
class Normalize(BuildableBlock):
    """Replaces the residual with its norm."""

    role: str

    def tensors(self, model: ModelSpec) -> Table:
        return {self.role: model.norm_over(model.hidden_size)}

    def emit(self, b: Builder) -> None:
        b.add(Norm(x=b.residual, weights=b.norm(self.role), out=b.residual))


@dataclass(frozen=True)
class NoPreNorm(BuildableBlock):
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
        b.add_block(self.block)
