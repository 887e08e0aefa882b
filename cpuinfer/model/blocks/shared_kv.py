"""Attention over the keys and values of an earlier layer."""

from dataclasses import dataclass

from cpuinfer.kernels.ops.attention.heads import RotateHeads
from cpuinfer.kernels.ops.attention.paging import AttentionMask
from cpuinfer.kernels.runtime.plan import Rows
from cpuinfer.model.blocks.attention import Attention
from cpuinfer.model.blocks.norms import pre_norm
from cpuinfer.model.blocks.paged import KeyPages, angles, is_placed
from cpuinfer.model.builder import BuildableBlock, Builder
from cpuinfer.model.spec import ModelSpec
from cpuinfer.model.weights.tensors import Table


@dataclass(frozen=True)
class SharedKVAttention(BuildableBlock):
    """Attention that stores no keys or values, so a prompt's rows may end before it."""

    attention: Attention  # With the heads and window of `kv_layer`.
    kv_layer: int  # The layer whose keys and values it reads.

    def tensors(self, model: ModelSpec) -> Table:
        table = self.attention.tensors(model)
        return {role: table[role] for role in table if role not in ("k", "v", "k_norm")}

    def emit(self, b: Builder) -> None:
        attention = self.attention
        mask = AttentionMask(
            attention.window,
            outputs_only=b.residual.count is b.step.outputs,
            placed=is_placed(b, attention.window),
        )
        self.attend(b, attention.pages(b, self.kv_layer), mask, angles(b, attention.rope))

    def attend(self, b: Builder, pages: KeyPages, mask: AttentionMask, rotations: Rows) -> None:
        attention = self.attention
        x = pre_norm(b, "attention_norm")
        queries = b.side_by_side(x, "q")
        b.add(
            RotateHeads(
                x=queries, count=pages.heads.count, size=attention.head_size,
                norm=b.norm("q_norm"), angles=rotations,
            )
        )  # fmt: skip
        attention.add_back(b, attention.attend(b, x, queries, pages, mask))
