"""Several residual streams. In place of its input norm, a block reads a gated mean of them.

The builder's residual then starts from zero, and so holds just the block's output. The next read
first spreads that over the streams.
"""

from dataclasses import dataclass

from cpuinfer.kernels.matmul.linear import SILU
from cpuinfer.kernels.ops.hyper_connections import Blend, Spread
from cpuinfer.kernels.runtime.plan import Rows
from cpuinfer.kernels.simd.native import Null
from cpuinfer.model.blocks.recurrent import norm_parts
from cpuinfer.model.builder import Builder
from cpuinfer.model.spec import ModelSpec
from cpuinfer.model.weights.tensors import ArraySpec, MatrixSpec, Table

_LAST = "final_norm"


@dataclass
class _Laid:
    """As far as the plan has come."""

    streams: Rows = Null
    shares: Rows = Null  # Of the block whose output has not been spread yet.


@dataclass(frozen=True)
class HyperConnections:
    count: int
    gate_rank: int

    def tensors(self, model: ModelSpec, table: Table) -> Table:
        """`table`, with a read in place of each input norm."""
        width, changed = self.count * model.hidden_size, dict(table)
        norms = {_LAST} & table.keys()
        for role, tensor in table.items():
            if isinstance(tensor, MatrixSpec) and tensor.after:
                norms.add(tensor.after)
                changed[role] = tensor._replace(after=None)
        for norm in sorted(norms):
            changed[norm] = ArraySpec((width,))
            changed[f"{norm}_down"] = MatrixSpec(
                self.gate_rank, width, after=norm, high_precision=True
            )
            changed[f"{norm}_up"] = MatrixSpec(width, self.gate_rank, high_precision=True)
            if norm != _LAST:
                changed[f"{norm}_shares"] = MatrixSpec(self.count, width, None, high_precision=True)
        return changed

    def current(self, b: Builder) -> Rows:
        """The streams, with all that blocks have added."""
        laid, width = b.once("streams", _Laid), self.count * b.spec.hidden_size
        due = laid.shares or not laid.streams  # At first, each is the embedding.
        laid.streams = b.still_needed(laid.streams or b.rows("streams", width), "streams")
        if due:
            shares, laid.shares = laid.shares and b.still_needed(laid.shares, "shares"), Null
            b.add(Spread(x=b.residual, shares=shares, streams=laid.streams))
        return laid.streams

    def read(self, b: Builder, norm: str) -> Rows:
        """With n = norm(streams) / count: the sum of n * sigmoid(up(silu(down(n))))."""
        streams, hidden = self.current(b), b.spec.hidden_size
        n, gates = b.rows("normed", streams.width), b.rows("stream gates", streams.width)
        low, out = b.rows("stream low", self.gate_rank), b.rows("normed", hidden)

        norm_parts(b, streams, hidden, b.norm_weight(norm) / self.count, out=n)
        b.gather(b.linear(n, [f"{norm}_down"], low, activation=SILU))
        b.gather(b.linear(low, [f"{norm}_up"], gates))
        b.add(Blend(x=n, gates=gates, out=out))
        if norm != _LAST:
            shares = b.linear(n, [f"{norm}_shares"], b.rows("shares", self.count))
            b.once("streams", _Laid).shares = shares
        return out
