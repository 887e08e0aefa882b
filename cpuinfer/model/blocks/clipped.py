"""Attention and an MLP whose every product has learned bounds on its input and its output."""

from collections.abc import Iterable
from dataclasses import dataclass

from cpuinfer.kernels.layout import padded
from cpuinfer.kernels.ops.norm import Norm
from cpuinfer.kernels.ops.vision import Clip
from cpuinfer.kernels.runtime.plan import Rows
from cpuinfer.kernels.simd.native import Null
from cpuinfer.model.blocks.attention import Attention
from cpuinfer.model.blocks.mlp import Mlp
from cpuinfer.model.blocks.norms import pre_norm
from cpuinfer.model.blocks.recurrent import columns_of
from cpuinfer.model.builder import Builder
from cpuinfer.model.spec import ModelSpec
from cpuinfer.model.weights.tensors import ArraySpec, Table

BOUNDS = ("input_min", "input_max", "output_min", "output_max")


@dataclass(frozen=True)
class ClippedAttention(Attention):
    """It has an output norm."""

    def tensors(self, model: ModelSpec) -> Table:
        return {**super().tensors(model), **_bounds("qkvo")}

    def project(self, b: Builder, x: Rows, roles: tuple[str, ...]) -> Rows:
        widths = [padded(len(b.columns(role))) for role in roles]
        out = b.rows(roles, sum(widths))
        for index, role in enumerate(roles):
            columns = range(sum(widths[:index]), sum(widths[: index + 1]))
            _clip(b, _product(b, x, role), f"{role}_output", columns_of(out, columns))
        return out

    def add_back(self, b: Builder, heads: Rows) -> None:
        _add_back(b, b.gather(heads, self.head_size), "o", "attention_output_norm")


@dataclass(frozen=True)
class ClippedMlp(Mlp):
    """It is gated, by GELU's tanh form, and has an output norm."""

    def tensors(self, model: ModelSpec) -> Table:
        return {**super().tensors(model), **_bounds(("gate", "up", "down"))}

    def emit(self, b: Builder) -> None:
        x, inner = pre_norm(b, "mlp_norm"), b.rows("inner", self.size)
        gate = _product(b, x, "gate")
        _clip(b, gate, "gate_output", gate)
        _clip(b, _product(b, x, "up"), "up_output", columns_of(inner, b.columns("up")), gate)
        _add_back(b, b.gather(inner), "down", "mlp_output_norm")


def _bounds(roles: Iterable[str]) -> Table:
    return {f"{role}_{bound}": ArraySpec((1,)) for role in roles for bound in BOUNDS}


def _clip(b: Builder, x: Rows, bounds: str, out: Rows, gate: Rows = Null) -> Rows:
    low, high = (float(b.array(f"{bounds}_{end}")[0]) for end in ("min", "max"))
    b.add(Clip(x=x, low=low, high=high, out=out, gate=gate))
    return out


def _clipped_input(b: Builder, x: Rows, role: str) -> Rows:
    return _clip(b, x, f"{role}_input", b.rows("clipped", x.width))


def _product(b: Builder, x: Rows, role: str) -> Rows:
    return b.side_by_side(_clipped_input(b, x, role), role)


def _add_back(b: Builder, x: Rows, role: str, norm_role: str) -> None:
    out = b.rows("block", b.spec.hidden_size)
    b.gather(b.linear(_clipped_input(b, x, role), [role], out))
    _clip(b, out, f"{role}_output", out)
    b.add(Norm(x=out, weights=b.norm(norm_role), out=b.residual, add=True))
