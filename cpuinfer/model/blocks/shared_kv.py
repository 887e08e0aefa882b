"""Attention over the keys and values of an earlier layer."""

from dataclasses import dataclass

from cpuinfer.kernels.ops.attention.heads import RotateHeads
from cpuinfer.kernels.ops.attention.paging import AttentionMask
from cpuinfer.model.blocks.attention import Attention
from cpuinfer.model.blocks.norms import pre_norm
from cpuinfer.model.blocks.paged import angles
from cpuinfer.model.builder import BuildableBlock, Builder
from cpuinfer.model.spec import ModelSpec
from cpuinfer.model.weights.tensors import Table


@dataclass(frozen=True)
class SharedKVAttention(BuildableBlock):
    """It leaves nothing for later tokens, so a prompt's rows may end before it."""

    attention: Attention  # With the lender's heads and window.
    lender: int  # A layer.

    def tensors(self, model: ModelSpec) -> Table:
        table = self.attention.tensors(model)
        return {role: table[role] for role in table if role not in ("k", "v", "k_norm")}

    def emit(self, b: Builder) -> None:
        own, x = self.attention, pre_norm(b, "attention_norm")
        pages, queries = own.pages(b, self.lender), b.side_by_side(x, "q")
        b.add(
            RotateHeads(
                x=queries, count=pages.heads.count, size=own.head_size, norm=b.norm("q_norm"),
                angles=angles(b, own.rope),
            )
        )  # fmt: skip
        mask = AttentionMask(own.window, outputs_only=x.count is b.step.outputs)
        own.add_back(b, own.attend(b, x, queries, pages, mask))
