"""LFM's short convolution between two gates: out(C * convolution(B * x))."""

from dataclasses import dataclass

from cpuinfer.model.blocks.norms import pre_norm
from cpuinfer.model.blocks.recurrent import columns_of, convolve, products
from cpuinfer.model.builder import BuildableBlock, Builder
from cpuinfer.model.spec import ModelSpec
from cpuinfer.model.weights.tensors import ArraySpec, MatrixSpec, Table

CONV_INPUTS = ("conv_b", "conv_c", "conv_x")


@dataclass(frozen=True)
class ShortConv(BuildableBlock):
    taps: int
    bias: bool = False
    output_norm: bool = False

    mixes_tokens = True

    def tensors(self, model: ModelSpec) -> Table:
        hidden = model.hidden_size
        square = MatrixSpec(hidden, hidden, bias=self.bias)
        return {
            "mixer_norm": model.norm_over(hidden),
            **dict.fromkeys(CONV_INPUTS, square._replace(after="mixer_norm")),
            "convolution": ArraySpec((hidden, 1, self.taps), self.bias),
            "mixer_out": square,
            **({"mixer_output_norm": model.norm_over(hidden)} if self.output_norm else {}),
        }

    def emit(self, b: Builder) -> None:
        out = b.rows("convolved", b.spec.hidden_size)
        y = columns_of(out, b.columns("conv_x"))

        before, after, x = products(b, pre_norm(b, "mixer_norm"), *CONV_INPUTS)
        convolve(b, "convolution", x, ["conv_x"], before=before, after=after, out=y)
        b.add_back(b.gather(b.mixed(out)), "mixer_out", "mixer_output_norm")
