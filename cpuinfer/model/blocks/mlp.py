"""The feed-forward block: down(activation(gate x) * up x), or down(activation(up x))."""

from dataclasses import dataclass

from cpuinfer.kernels.layout import LANES
from cpuinfer.kernels.matmul.linear import ACTIVATIONS
from cpuinfer.kernels.runtime.plan import Rows
from cpuinfer.model.blocks.norms import pre_norm
from cpuinfer.model.builder import BuildableBlock, Builder
from cpuinfer.model.spec import ModelSpec
from cpuinfer.model.weights.tensors import MatrixSpec, Table


@dataclass(frozen=True)
class Mlp(BuildableBlock):
    size: int
    activation: str = "silu"  # One of `ACTIVATIONS`.
    gated: bool = True
    bias: bool = False
    output_norm: bool = False

    def tensors(self, model: ModelSpec) -> Table:
        hidden = model.hidden_size
        up = MatrixSpec(self.size, hidden, bias=self.bias, after="mlp_norm")
        return {
            "mlp_norm": model.norm_over(hidden),
            **dict.fromkeys(self._up, up),
            "down": MatrixSpec(hidden, self.size, bias=self.bias),
            **({"mlp_output_norm": model.norm_over(hidden)} if self.output_norm else {}),
        }

    def emit(self, b: Builder) -> None:
        b.add_back(self.inner(b), "down", "mlp_output_norm", split_unit=LANES)

    def inner(self, b: Builder) -> Rows:
        """Compute this rank's columns of the input of the down projection."""
        out = b.rows("inner", self.size)
        b.linear(pre_norm(b, "mlp_norm"), self._up, out, activation=ACTIVATIONS[self.activation])
        return out

    @property
    def _up(self) -> list[str]:
        return ["gate", "up"] if self.gated else ["up"]
