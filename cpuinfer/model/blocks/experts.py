"""A mixture of gated MLPs, of which a softmax over the router's logits picks a few."""

from dataclasses import dataclass

from cpuinfer.kernels.matmul.linear import ACTIVATIONS
from cpuinfer.kernels.ops.experts import Combine, Group, Route, Routes, make_routes
from cpuinfer.kernels.runtime.plan import Rows
from cpuinfer.model.builder import Builder
from cpuinfer.model.spec import Block, ModelSpec
from cpuinfer.model.tensors import MatrixSpec, Table


@dataclass(frozen=True)
class Experts(Block):
    size: int  # Of one expert.
    count: int
    chosen: int
    normalize: bool  # Whether the chosen experts' weights are rescaled to sum to one.
    activation: str = "silu"

    def tensors(self, model: ModelSpec) -> Table:
        hidden = model.hidden_size
        up = MatrixSpec(self.size, hidden, experts=self.count, after="mlp_norm")
        return {
            "mlp_norm": model.norm_over(hidden),
            "router": MatrixSpec(self.count, hidden, split=None, after="mlp_norm", careful=True),
            "expert_gate": up,
            "expert_up": up,
            "expert_down": MatrixSpec(hidden, self.size, experts=self.count),
        }

    def emit(self, b: Builder) -> None:
        routes, grouped = self._routes(b)
        inner, results = b.rows("inner", self.size, grouped), b.rows("out", grouped.width, grouped)
        activation, own = ACTIVATIONS[self.activation], b.columns("expert_down")

        x = b.normed("mlp_norm")
        logits = b.linear(x, ["router"], b.rows("router", self.count))
        b.add(Route(logits=logits, routes=routes, normalize=self.normalize))
        b.add(Group(x=x, routes=routes, out=grouped))
        up = ["expert_gate", "expert_up"]
        b.gather(b.linear(grouped, up, inner, activation=activation, experts=routes.blocks))
        b.linear(inner, ["expert_down"], results, experts=routes.blocks)
        b.add(
            Combine(
                results=results, routes=routes, out=b.residual, start=own.start, stop=own.stop,
                scale=b.spec.residual_scale,
            )
        )  # fmt: skip
        b.gather(b.residual)

    def _routes(self, b: Builder) -> tuple[Routes, Rows]:
        """With a buffer that has a row for each route."""

        def make() -> tuple[Routes, Rows]:
            routes = make_routes(b.capacity, self.count, self.chosen)
            return routes, b.own_rows(b.capacity * self.chosen, b.spec.hidden_size, routes.count)

        return b.once(("routes", self.count, self.chosen, b.capacity), make)
