"""Latent attention: every head's key and value are products of one small vector a token.

Only that latent and one RoPE key are cached. A query goes through the transpose of its head's key
matrix, attends to the latents, and the result goes through the head's value matrix. Prompts are
read this way too, so that a token has the same bits in any step.
"""

from dataclasses import dataclass

import ml_dtypes
import numpy as np

from cpuinfer.kernels.layout import padded
from cpuinfer.kernels.matmul.gguf.dequantize import dequantize_rows
from cpuinfer.kernels.ops.attention.heads import Heads
from cpuinfer.kernels.ops.attention.kv_cache import LATENT
from cpuinfer.kernels.ops.attention.latent import JoinHeads, StackHeads, StoreLatent, make_blocks
from cpuinfer.kernels.ops.attention.paging import AttentionMask
from cpuinfer.kernels.ops.norm import Norm, NormWeights
from cpuinfer.kernels.runtime.plan import Rows
from cpuinfer.model.blocks.norms import pre_norm
from cpuinfer.model.blocks.paged import KeyPages, angles
from cpuinfer.model.builder import BuildableBlock, Builder
from cpuinfer.model.spec import ModelSpec, Rope
from cpuinfer.model.weights.shard import Split
from cpuinfer.model.weights.tensors import AnyMatrix, BlockMatrix, Matrix, MatrixSpec, Table, picked

_TASK_HEADS = 32  # More heads are shared out among tasks, which each read the latents.


@dataclass(frozen=True)
class LatentAttention(BuildableBlock):
    heads: int
    latent_size: int
    plain_size: int  # Of a query's first part. RoPE rotates the rest.
    value_size: int
    scale: float
    rope: Rope
    norm_eps: float  # Of the latents' norms.
    query_latent_size: int = 0  # If any, queries come from a latent too.
    bias: bool = False  # On the latents, the RoPE key and the output.
    absorbed: bool = False  # The checkpoint has each head's key matrix apart, and transposed.

    mixes_tokens = True

    def tensors(self, model: ModelSpec) -> Table:
        hidden = model.hidden_size
        plain, rotary = self.plain_size, 2 * len(self.rope.frequencies)
        down = MatrixSpec(self.latent_size, hidden, None, self.bias, after="attention_norm")

        def heads(size: int, inputs: int, norm: str) -> MatrixSpec:
            return MatrixSpec(self.heads * size, inputs, Split(size), after=norm)

        low = self.query_latent_size
        queries = heads(plain + rotary, low or hidden, "q_latent_norm" if low else "attention_norm")
        query_latent: Table = {
            "q_latent": down._replace(outputs=low, split=Split()),
            "q_latent_norm": model.norm_over(low),
        }

        def from_latent(size: int) -> MatrixSpec:
            """These matrices are taken apart by head, and so take no adapter."""
            return heads(size, self.latent_size, "latent_norm")._replace(adaptable=False)

        key_and_value: Table = {
            "k_up": MatrixSpec(self.heads * self.latent_size, plain, adaptable=False),
            "v_up": from_latent(self.value_size),
        }
        both = {"kv_up": from_latent(plain + self.value_size)}
        return {
            "attention_norm": model.norm_over(hidden),
            **(query_latent if low else {}),
            "q_up" if low else "q": queries._replace(rotary=range(plain, plain + rotary)),
            "latent": down,
            "rope_key": down._replace(outputs=rotary, rotary=range(rotary)),
            "latent_norm": model.norm_over(self.latent_size),
            **(key_and_value if self.absorbed else both),
            "o": MatrixSpec(hidden, self.heads * self.value_size, bias=self.bias),
        }

    def emit(self, b: Builder) -> None:
        bounds = b.shard.bounds(self.heads, 1)
        start, stop = bounds[b.shard.rank], bounds[b.shard.rank + 1]
        # A rank with no share repeats its neighbour's.
        local_heads = range(start, max(stop, start + 1))
        pages = KeyPages(b, self._heads(len(local_heads)), 0, LATENT, 1)
        out = b.rows("attended", self.heads * self.value_size)

        x = pre_norm(b, "attention_norm")
        b.add(
            StoreLatent(
                step=b.step, pages=pages.paging(AttentionMask()).pages,
                x=b.side_by_side(x, "latent", "rope_key"), heads=pages.heads, cache=pages.cache,
                norm=self._norm(b, "latent_norm"), angles=angles(b, self.rope),
            )
        )  # fmt: skip
        values = self._attend(b, self._queries(b, x), pages, local_heads)
        b.add(JoinHeads(x=values, heads=pages.heads, out=out, column=start * self.value_size))
        b.add_back(b.mixed(out), "o", "attention_output_norm", split_unit=self.value_size)

    def _queries(self, b: Builder, x: Rows) -> Rows:
        if not self.query_latent_size:
            return b.side_by_side(x, "q")
        low = b.gather(b.linear(x, ["q_latent"], b.rows("q_latent", self.query_latent_size)))
        b.add(Norm(x=low, weights=self._norm(b, "q_latent_norm"), out=low))
        return b.side_by_side(low, "q_up")

    def _attend(self, b: Builder, x: Rows, pages: KeyPages, local_heads: range) -> Rows:
        """Attend with this rank's heads, and return their outputs stacked."""
        heads = pages.heads
        to_latents, to_values = zip(
            *(self._head_matrices(b, head) for head in local_heads), strict=True
        )
        plain, blocks = b.once(
            ("stacked heads", self.plain_size, local_heads),
            lambda: (
                b.new_rows(b.capacity * len(local_heads), self.plain_size, np.zeros(1, np.int64)),
                make_blocks(len(local_heads), b.capacity),
            ),
        )
        queries, latents = b.rows("wide", heads.key_size, plain), b.rows("met", heads.size, plain)

        rotations = angles(b, self.rope)
        b.add(
            StackHeads(
                x=x, heads=heads, angles=rotations, plain=plain, queries=queries, blocks=blocks
            )
        )
        b.derived(plain, to_latents, queries, experts=blocks)
        pages.attend(AttentionMask(), queries, latents, scale=self.scale)
        return b.derived(
            latents, to_values, b.rows("head values", self.value_size, plain), experts=blocks
        )

    def _head_matrices(self, b: Builder, head: int) -> tuple[AnyMatrix, AnyMatrix]:
        """Return a head's matrices: from its query to the latents, and from those to its value."""

        def of_head(role: str) -> AnyMatrix:
            size = b.matrix(role).outputs // self.heads
            return picked(b.stored(role), range(head * size, (head + 1) * size))

        if self.absorbed:
            return of_head("k_up"), of_head("v_up")
        both = of_head("kv_up")
        plain = self.plain_size
        return _transposed(picked(both, range(plain))), picked(both, range(plain, both.shape[0]))

    def _heads(self, count: int) -> Heads:
        tasks = -(-count // _TASK_HEADS)
        return Heads(
            size=self.latent_size,
            padded_size=padded(self.latent_size),
            key_size=padded(self.latent_size) + 2 * len(self.rope.frequencies),
            per_kv=-(-count // tasks),
            first=0,
            count=count,
            kv_count=tasks,
            stacked=True,
        )

    def _norm(self, b: Builder, role: str) -> NormWeights:
        norm = b.norm(role)
        norm.set(eps=self.norm_eps)
        return norm


def _transposed(matrix: AnyMatrix) -> Matrix:
    """Transpose a matrix into fp32, since its groups of codes would run the wrong way."""
    outputs, inputs = matrix.shape

    def read(start: int, stop: int) -> np.ndarray:
        if isinstance(matrix, Matrix):
            return matrix.read(0, outputs)[:, start:stop].T.astype(np.float32)
        if isinstance(matrix, BlockMatrix):
            return dequantize_rows(matrix.kind, matrix.read(0, outputs))[:, start:stop].T
        codes, scales, offsets = matrix.read(0, outputs)
        values = codes.view(ml_dtypes.float8_e4m3fn) if matrix.code == "fp8" else codes
        groups = np.arange(start, stop) // matrix.group
        return (values[:, start:stop].astype(np.float32) * scales[:, groups] + offsets[:, groups]).T

    return Matrix(matrix.name, (inputs, outputs), np.dtype(np.float32), read)
