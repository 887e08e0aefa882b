"""Llama 3.2 Vision's layers that attend to images, and the learned gates on their blocks."""

from dataclasses import dataclass
from decimal import Decimal

import numpy as np

from cpuinfer.kernels.layout import padded
from cpuinfer.kernels.ops.attention.cross import CopySeeing
from cpuinfer.kernels.ops.attention.paging import AttentionMask, PartitionAttention, make_paging
from cpuinfer.kernels.ops.attention.store_kv import StoreKV
from cpuinfer.kernels.simd.native import Null
from cpuinfer.model.blocks.attention import Attention
from cpuinfer.model.blocks.paged import KeyPages
from cpuinfer.model.blocks.shared_kv import SharedKVAttention
from cpuinfer.model.builder import BuildableBlock, Builder
from cpuinfer.model.decoder import FEATURES
from cpuinfer.model.spec import Block, ModelSpec
from cpuinfer.model.weights.tensors import ArraySpec, MatrixSpec, Table


def learned_gate(b: Builder, role: str) -> np.float32:
    """Return tanh of a stored number, computed without libm."""
    growth = (2 * Decimal(float(b.array(role).clip(-20, 20)[0]))).exp()
    return np.float32(float((growth - 1) / (growth + 1)))


@dataclass(frozen=True)
class Gated(BuildableBlock):
    """A block whose output is multiplied by a `learned_gate`."""

    block: Block
    role: str

    @property
    def mixes_tokens(self) -> bool:  # type: ignore[override]
        return self.block.mixes_tokens

    def tensors(self, model: ModelSpec) -> Table:
        return {**self.block.tensors(model), self.role: ArraySpec((1,))}

    def emit(self, b: Builder) -> None:
        usual, b.residual_scale = b.residual_scale, float(learned_gate(b, self.role))
        b.add_block(self.block)
        b.residual_scale = usual


@dataclass(frozen=True)
class CrossAttention(BuildableBlock):
    """Attention whose keys and values are made of a tower's rows."""

    attention: Attention

    def tensors(self, model: ModelSpec) -> Table:
        return {
            role: tensor._replace(after=None, adaptable=False)
            if isinstance(tensor, MatrixSpec) and role in ("k", "v")
            else tensor
            for role, tensor in self.attention.tensors(model).items()
        }

    def emit(self, b: Builder) -> None:
        pages = self.attention.pages(b, b.layer)
        self._store(b, pages)
        mask = AttentionMask(placed=True, cross=True)
        SharedKVAttention(self.attention, 0).attend(b, pages, mask, Null)

    def _store(self, b: Builder, pages: KeyPages) -> None:
        def find_pages() -> np.ndarray:
            paging = make_paging(pages.group, b.limits.max_rows, 1, 1, AttentionMask())
            b.add(PartitionAttention(step=b.image_step, paging=paging))
            return paging.pages

        heads = pages.heads
        b.add(
            StoreKV(
                step=b.image_step, pages=b.once("image pages", find_pages),
                qkv=b.side_by_side(b.input(FEATURES, b.spec.hidden_size), "k", "v"),
                key_column=0, value_column=padded(heads.kv_count * heads.size), heads=heads,
                cache=pages.cache, angles=Null, q_norm=Null, k_norm=b.norm("k_norm"), v_norm=Null,
                growth=0.0, growth_period=1,
            )
        )  # fmt: skip


@dataclass(frozen=True)
class AfterImages(BuildableBlock):
    """Blocks that only the tokens from a prompt's first image on go through."""

    blocks: tuple[Block, ...]

    def tensors(self, model: ModelSpec) -> Table:
        return {role: t for block in self.blocks for role, t in block.tensors(model).items()}

    def emit(self, b: Builder) -> None:
        if not b.images:
            return
        residual, places = b.residual, b.places()
        count = b.once("rows that see", lambda: np.zeros(1, np.int64))
        with b.counted_by(count):
            b.add(CopySeeing(x=residual, out=b.residual, places=places, count=count))
            for block in self.blocks:
                b.add_block(block)
            b.add(CopySeeing(x=b.residual, out=residual, places=places, count=count))
