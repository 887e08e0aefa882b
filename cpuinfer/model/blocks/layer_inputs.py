"""Gemma 4's small input for each layer, and the factor that ends a layer."""

import math
from dataclasses import dataclass

from cpuinfer.kernels.matmul.linear import ACTIVATIONS
from cpuinfer.kernels.ops.embeddings.layer_inputs import MixInputs, Multiply
from cpuinfer.kernels.runtime.plan import Rows
from cpuinfer.model.builder import BuildableBlock, Builder
from cpuinfer.model.spec import ModelSpec
from cpuinfer.model.weights.tensors import ArraySpec, MatrixSpec, Table


@dataclass(frozen=True)
class LayerInputs(BuildableBlock):
    """A model's first block, which makes every layer's input from the embedding and a table."""

    size: int

    def tensors(self, model: ModelSpec) -> Table:
        width = len(model.layers) * self.size
        return {
            "inputs_table": ArraySpec((model.vocab_size, width), on_disk=True),
            "inputs_projection": MatrixSpec(width, model.hidden_size),
            "inputs_norm": model.norm_over(self.size),
        }

    def emit(self, b: Builder) -> None:
        x = _inputs(b, self.size)
        scale = 1 / math.sqrt(b.spec.hidden_size)
        b.gather(b.linear(b.residual, ["inputs_projection"], x, scale=scale))
        b.add_table_read(
            MixInputs(
                step=b.step, x=x, size=self.size, norm=b.norm("inputs_norm"),
                table=b.lookup("inputs_table"), table_scale=math.sqrt(self.size),
                scale=math.sqrt(0.5),
            )
        )  # fmt: skip


@dataclass(frozen=True)
class AddInput(BuildableBlock):
    """Adds norm(up(activation(gate residual) * the layer's input)) to the residual."""

    size: int
    activation: str

    def tensors(self, model: ModelSpec) -> Table:
        return {
            "input_gate": MatrixSpec(self.size, model.hidden_size),
            "input_up": MatrixSpec(model.hidden_size, self.size),
            "input_output_norm": model.norm_over(model.hidden_size),
        }

    def emit(self, b: Builder) -> None:
        assert b.layer is not None
        inner, inputs = b.rows("inner", self.size), b.kept(_inputs(b, self.size))
        b.gather(
            b.linear(b.residual, ["input_gate"], inner, activation=ACTIVATIONS[self.activation])
        )
        b.add(Multiply(x=inner, factors=inputs, column=b.layer * self.size))
        b.add_back(inner, "input_up", "input_output_norm")


@dataclass(frozen=True)
class Rescale(BuildableBlock):
    """Multiplies the residual by a learned number."""

    def tensors(self, model: ModelSpec) -> Table:
        return {"layer_scalar": ArraySpec((1,))}

    def emit(self, b: Builder) -> None:
        b.add(Multiply(x=b.residual, factor=float(b.array("layer_scalar")[0])))


def _inputs(b: Builder, size: int) -> Rows:
    return b.once("layer inputs", lambda: b.rows("layer inputs", len(b.spec.layers) * size))
