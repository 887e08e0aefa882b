"""A mixture of MLPs, of which a router picks a few for each token."""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from cpuinfer.kernels.layout import LANES, padded
from cpuinfer.kernels.matmul.linear import ACTIVATIONS
from cpuinfer.kernels.ops.experts.dispatch import (
    Combine,
    GateSharedExpert,
    GroupByExpert,
    Routes,
    make_routes,
)
from cpuinfer.kernels.ops.experts.fetch import FetchExperts
from cpuinfer.kernels.ops.experts.routing import SelectExperts
from cpuinfer.kernels.runtime.plan import Rows
from cpuinfer.model.blocks.norms import pre_norm
from cpuinfer.model.builder import BuildableBlock, Builder
from cpuinfer.model.spec import ModelSpec
from cpuinfer.model.weights.projection import whole_vectors
from cpuinfer.model.weights.tensors import ArraySpec, MatrixSpec, Table


@dataclass(frozen=True)
class ExpertGroups:
    """Equal runs of experts, of which only the `chosen` best runs may be picked from."""

    count: int = 1
    chosen: int = 1
    best: int = 1  # A group counts as much as this many of its best experts together.


@dataclass(frozen=True)
class Router:
    """How experts are scored. A weight is the score, normalised or not, times the scales."""

    sigmoid: bool = False  # Or else the scores are a softmax.
    bias: bool = False  # On the logits.
    corrected: bool = False  # A learned term joins a sigmoid's score, for choosing only.
    groups: ExpertGroups = ExpertGroups()
    epsilon: float = 0.0  # Joins the sum that normalises.
    scale: float = 1.0
    expert_scales: bool = False  # A learned scale for each expert.


@dataclass(frozen=True)
class SharedExpert:
    """An expert that every token goes to."""

    size: int
    weighted: bool = False  # By the sigmoid of a logit of its own.


@dataclass(frozen=True)
class Clamp:
    """gpt-oss's activation, g * sigmoid(slope * g) * (u + 1), for g and |u| up to `limit`."""

    limit: float
    slope: float


@dataclass(frozen=True)
class Experts(BuildableBlock):
    size: int  # Of one expert.
    count: int
    chosen: int
    normalize: bool  # Whether the chosen experts' scores are rescaled to sum to one.
    activation: str = "silu"
    gated: bool = True
    bias: bool = False  # Of the routed experts.
    clamp: Clamp | None = None  # In place of the activation.
    router: Router = Router()
    shared: SharedExpert | None = None
    latent: int = 0  # If any, routed experts work at this width, between two projections.

    def tensors(self, model: ModelSpec) -> Table:
        hidden, norm = model.hidden_size, "mlp_norm"
        table = {
            norm: model.norm_over(hidden),
            **self.routed_tensors(hidden, norm, None if self.latent else norm),
        }
        if self.latent:
            table["latent_in"] = MatrixSpec(self.latent, hidden, after=norm)
            table["latent_out"] = MatrixSpec(hidden, self.latent)
        if shared := self.shared:
            table |= dict.fromkeys(self._up("shared"), MatrixSpec(shared.size, hidden, after=norm))
            table["shared_down"] = MatrixSpec(hidden, shared.size)
            if shared.weighted:
                table["shared_weight"] = MatrixSpec(
                    1, hidden, None, after=norm, high_precision=True
                )
        return table

    def routed_tensors(self, hidden: int, router_norm: str, norm: str | None) -> Table:
        """Return the tensors of the router and the experts, which come after these norms."""
        router = self.router
        width = self.latent or hidden
        per_expert = ArraySpec((self.count,))
        up = MatrixSpec(self.size, width, bias=self.bias, experts=self.count, after=norm)
        return {
            "router": MatrixSpec(
                self.count, hidden, None, router.bias, after=router_norm, high_precision=True
            ),
            **({"router_correction": per_expert} if router.corrected else {}),
            **({"expert_scales": per_expert} if router.expert_scales else {}),
            **dict.fromkeys(self._up("expert"), up),
            "expert_down": MatrixSpec(width, self.size, bias=self.bias, experts=self.count),
        }

    def emit(self, b: Builder) -> None:
        x = pre_norm(b, "mlp_norm")
        scale = b.spec.residual_scale
        roles = ("router", "shared_weight") if self.shared and self.shared.weighted else ("router",)
        logits = b.side_by_side(x, *roles)
        if self.shared:
            inner = self._shared_inner(b, x, logits, self.shared)
            b.linear(inner, ["shared_down"], b.residual, scale=scale, add=True)
        if self.latent:
            narrow = b.gather(b.linear(x, ["latent_in"], b.rows("latent", self.latent)))
            self.mix(b, logits, narrow, narrow)
            b.linear(b.gather(narrow), ["latent_out"], b.residual, scale=scale, add=True)
        else:
            self.mix(b, logits, x, b.residual, scale=scale, add=True)
        b.gather(b.residual)

    def mix(
        self, b: Builder, logits: Rows, x: Rows, out: Rows, scale: float = 1.0, add: bool = False
    ) -> Rows:
        """Write or add this rank's columns of `scale` times the routed experts' sum to `out`."""
        routes, results = self._routes(b, x.width)
        inner, blocks = b.rows("inner", self.size, results), routes.blocks
        columns = b.columns("expert_down")

        def by_expert(rows: Rows) -> Rows:
            grouped = b.rows("grouped", rows.width, results)
            b.add(GroupByExpert(x=rows, routes=routes, out=grouped))
            if b.loader.experts_on_disk:
                b.once(("fetched experts", b.layer), lambda: self._fetch(b, routes))
            return grouped

        b.add(self._route(b, logits, routes))
        b.linear(
            x, self._up("expert"), inner, regroup=by_expert, experts=blocks, **self._activation
        )
        b.linear(inner, ["expert_down"], results, split_unit=LANES, experts=blocks)
        b.add(
            Combine(
                results=results, routes=routes, out=out, start=columns.start, stop=columns.stop,
                scale=scale, add=add,
            )
        )  # fmt: skip
        return out

    def _fetch(self, b: Builder, routes: Routes) -> None:
        up, down = b.projection(*self._up("expert"), gated=self.gated), b.projection("expert_down")
        for weights in (*up.matrices, *down.matrices):
            b.add(FetchExperts(weights=weights, experts=routes.blocks))

    def _shared_inner(self, b: Builder, x: Rows, logits: Rows, shared: SharedExpert) -> Rows:
        inner = b.linear(x, self._up("shared"), b.rows("inner", shared.size), **self._activation)
        if shared.weighted:
            start, stop = b.columns("shared_up").start, b.columns("shared_up").stop
            b.add(
                GateSharedExpert(
                    x=inner, start=start, stop=stop, logits=logits, column=padded(self.count)
                )
            )
        return b.gather(inner)

    def _route(self, b: Builder, logits: Rows, routes: Routes) -> SelectExperts:
        router = self.router
        factors = np.full(self.count, router.scale, np.float32)
        return SelectExperts(
            logits=logits,
            routes=routes,
            normalize=self.normalize,
            epsilon=router.epsilon,
            sigmoid=router.sigmoid,
            correction=whole_vectors(b.array("router_correction")) if router.corrected else None,
            factors=factors * b.array("expert_scales") if router.expert_scales else factors,
            groups=router.groups.count,
            open_groups=router.groups.chosen,
            group_best=router.groups.best,
        )

    def _routes(self, b: Builder, width: int) -> tuple[Routes, Rows]:
        """Return the table of routes, and a buffer that has a row for each."""

        def make() -> tuple[Routes, Rows]:
            routes = make_routes(b.capacity, self.count, self.chosen)
            return routes, b.new_rows(b.capacity * self.chosen, width, routes.count)

        return b.once(("routes", self.count, self.chosen, b.capacity, width), make)

    def _up(self, kind: str) -> list[str]:
        return [f"{kind}_gate", f"{kind}_up"] if self.gated else [f"{kind}_up"]

    @property
    def _activation(self) -> dict[str, Any]:
        """The fields of `Linear` that apply the activation."""
        return asdict(self.clamp) if self.clamp else {"activation": ACTIVATIONS[self.activation]}
