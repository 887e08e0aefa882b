"""Attention over those bundles of neighbouring keys that a small indexer scores highest."""

from dataclasses import dataclass

from cpuinfer.kernels.layout import padded
from cpuinfer.kernels.ops.attention.heads import RotateHeads
from cpuinfer.kernels.ops.attention.kv_cache import BY_TOKEN
from cpuinfer.kernels.ops.attention.paging import AttentionMask
from cpuinfer.kernels.ops.attention.sparse import (
    Bundle,
    Choose,
    ScoreBundles,
    StoreIndex,
    make_index,
)
from cpuinfer.kernels.runtime.plan import Rows
from cpuinfer.model.blocks.attention import Attention
from cpuinfer.model.blocks.norms import pre_norm
from cpuinfer.model.blocks.paged import KeysCost, angles, paging
from cpuinfer.model.builder import BuildableBlock, Builder
from cpuinfer.model.run.portable import Layout
from cpuinfer.model.spec import ModelSpec
from cpuinfer.model.weights.tensors import MatrixSpec, Table

BUNDLES = (4, 8, 16)  # The sizes that the kernels take.


@dataclass(frozen=True)
class Indexer:
    heads: int  # They share one key.
    size: int
    budget: int  # A token sees this many keys of finished bundles, and its unfinished bundle.
    bundle: int  # Tokens; a divisor of the budget.


@dataclass(frozen=True)
class SparseAttention(BuildableBlock):
    """Attention over the bundles that an indexer picks. Every rank runs the whole indexer.

    While all bundles fit the budget, it has the bits of `attention`.
    """

    attention: Attention  # With RoPE, which the indexer shares, and without a window.
    indexer: Indexer

    mixes_tokens = True

    def tensors(self, model: ModelSpec) -> Table:
        size = self.indexer.size
        key = MatrixSpec(size, model.hidden_size, None, after="attention_norm", high_precision=True)
        return {
            **self.attention.tensors(model),
            "index_q": key._replace(outputs=self.indexer.heads * size),
            "index_k": key,
            **dict.fromkeys(("index_q_norm", "index_k_norm"), model.norm_over(size)),
        }

    def emit(self, b: Builder) -> None:
        attention = self.attention
        x = pre_norm(b, "attention_norm")
        pages = attention.pages(b, b.layer, BY_TOKEN)
        mask = AttentionMask(budget=self.indexer.budget, bundle=self.indexer.bundle)
        queries = attention.store(b, x, pages, mask)
        chosen = self._choose(b, x)
        attention.add_back(b, b.mixed(attention.attend(b, x, queries, pages, mask, chosen)))

    def _choose(self, b: Builder, x: Rows) -> Rows:
        heads, size, bundle = self.indexer.heads, self.indexer.size, self.indexer.bundle
        index = make_index(size, bundle, self.indexer.budget, b.loader.instruction_set)
        whole = Layout.of_units(index.page_bytes, range(1), 1)
        group = b.states.claim_pages(0, index.page_bytes, whole, lambda data: index.set(data=data))
        index_paging = paging(b, group, heads, 1, AttentionMask())
        pages = index_paging.pages
        rope = self.attention.rope
        scores = b.rows("index scores", b.limits.context_length // bundle)
        chosen = b.rows("chosen", index.most + 1)
        cost = KeysCost(
            "ScoreBundles", AttentionMask(), index.key_bytes / bundle, 2 * heads * size / bundle
        )

        qk = b.side_by_side(x, "index_q", "index_k")
        q_norm, k_norm = b.norm("index_q_norm"), b.norm("index_k_norm")
        b.add(RotateHeads(x=qk, count=heads, size=size, norm=q_norm, angles=angles(b, rope)))
        b.add(StoreIndex(step=b.step, pages=pages, x=qk, column=padded(heads * size), index=index))
        firsts = angles(b, rope, bundle)
        b.add(Bundle(step=b.step, pages=pages, index=index, norm=k_norm, angles=firsts))
        b.add(ScoreBundles(paging=index_paging, x=qk, heads=heads, index=index, out=scores), cost)
        b.add(Choose(step=b.step, scores=scores, index=index, out=chosen))
        return chosen
