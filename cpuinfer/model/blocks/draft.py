"""The blocks that only draft heads have. They read the model that they draft for, `b.target`."""

from dataclasses import dataclass

from cpuinfer.kernels.ops.attention.paging import AttentionMask
from cpuinfer.kernels.ops.step import CopyRows
from cpuinfer.kernels.runtime.plan import Rows
from cpuinfer.model.blocks.hyper_connections import current_streams
from cpuinfer.model.blocks.paged import angles
from cpuinfer.model.blocks.recurrent import columns_of, norm_parts
from cpuinfer.model.blocks.shared_kv import SharedKVAttention
from cpuinfer.model.builder import BuildableBlock, Builder
from cpuinfer.model.decoder import STATES, embed
from cpuinfer.model.spec import ModelSpec
from cpuinfer.model.weights.shard import Split
from cpuinfer.model.weights.tensors import ArraySpec, MatrixSpec, Table


@dataclass(frozen=True)
class JoinState(BuildableBlock):
    """Projects the next token's embedding and the target's state to the residual or each stream."""

    size: int  # The target's hidden size.
    normed: bool = True
    fused: bool = True  # One matrix takes both, the embedding first.

    def tensors(self, model: ModelSpec) -> Table:
        streams = model.streams.count if model.streams else 1
        norms = {
            "join_embedding_norm": ArraySpec((self.size,)),
            "join_state_norm": ArraySpec((streams * self.size,)),
        }
        roles = ("join",) if self.fused else ("join_embedding", "join_state")
        matrix = MatrixSpec(model.hidden_size, 2 * self.size if self.fused else self.size)
        return {**(norms if self.normed else {}), **dict.fromkeys(roles, matrix)}

    def emit(self, b: Builder) -> None:
        assert b.target
        size, streams = self.size, b.spec.streams
        count = streams.count if streams else 1
        embedding = embed(b, b.target, b.rows("next embedding", size))
        states = b.input(STATES, count * size)
        if self.normed:
            norm_parts(b, embedding, size, b.norm_weight("join_embedding_norm"))
            norm_parts(b, states, size, b.norm_weight("join_state_norm"))
        if not streams:
            self._project(b, embedding, states, b.residual)
            return
        out = current_streams(b, streams)
        for start in range(0, count * size, size):
            columns = range(start, start + size)
            joined = self._project(b, embedding, columns_of(states, columns), b.rows("block", size))
            b.add(CopyRows(x=joined, out=columns_of(out, columns)))

    def _project(self, b: Builder, embedding: Rows, state: Rows, out: Rows) -> Rows:
        if not self.fused:
            b.linear(embedding, ["join_embedding"], out)
            return b.gather(b.linear(state, ["join_state"], out, add=True))
        both = b.rows("embedding and state", 2 * self.size)
        b.add(CopyRows(x=embedding, out=both))
        b.add(CopyRows(x=state, out=columns_of(both, range(self.size, 2 * self.size))))
        return b.gather(b.linear(both, ["join"], out))


@dataclass(frozen=True)
class TargetKVAttention(SharedKVAttention):
    """Attention over a layer of the target, for the token after its row, which has no key yet."""

    def emit(self, b: Builder) -> None:
        assert b.target
        attention = self.attention
        size, kv_heads = attention.head_size, attention.kv_heads
        keys = b.shard.columns(kv_heads * size, Split(size, attention.heads // kv_heads))
        pages = attention.pages(b.target, self.kv_layer)
        mask = AttentionMask(max(attention.window - 1, 0))
        rotations = angles(b, attention.rope, ahead=1)
        self.attend(b, pages.read_by(b, attention.local_heads(b, keys)), mask, rotations)
