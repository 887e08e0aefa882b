"""An MLP and a mixture side by side, each between norms of its own, and a norm over their sum."""

import math
from dataclasses import dataclass

from cpuinfer.kernels.layout import LANES
from cpuinfer.kernels.ops.norm import Norm
from cpuinfer.model.blocks.experts import Experts
from cpuinfer.model.blocks.mlp import Mlp
from cpuinfer.model.blocks.norms import pre_norm
from cpuinfer.model.builder import BuildableBlock, Builder
from cpuinfer.model.spec import ModelSpec
from cpuinfer.model.weights.tensors import Table

_NORMS = ("dense_output", "router", "experts", "experts_output", "mlp_output")


@dataclass(frozen=True)
class MlpWithExperts(BuildableBlock):
    """Gemma 4's feed-forward block, with both an MLP and experts.

    The router reads the residual through its own norm, divided by the root of the width.
    """

    mlp: Mlp
    experts: Experts  # Routed ones only.

    def tensors(self, model: ModelSpec) -> Table:
        return {
            **self.mlp.tensors(model),
            **self.experts.routed_tensors(model.hidden_size, "router_norm", "experts_norm"),
            **{f"{name}_norm": model.norm_over(model.hidden_size) for name in _NORMS},
        }

    def emit(self, b: Builder) -> None:
        hidden = b.spec.hidden_size
        part, both = b.rows("block", hidden), b.rows("both", hidden)

        b.gather(b.linear(self.mlp.inner(b), ["down"], part, split_unit=LANES))
        b.add(Norm(x=part, weights=b.norm("dense_output_norm"), out=both))
        logits = b.rows("router", self.experts.count)
        b.linear(pre_norm(b, "router_norm"), ["router"], logits, scale=1 / math.sqrt(hidden))
        b.gather(self.experts.mix(b, logits, pre_norm(b, "experts_norm"), part))
        b.add(Norm(x=part, weights=b.norm("experts_output_norm"), out=both, add=True))
        b.add(Norm(x=both, weights=b.norm("mlp_output_norm"), out=b.residual, add=True))
