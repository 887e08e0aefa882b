"""Reads and writes the residual streams of a model that has `HyperConnections`.

The builder's residual then starts from zero, and so holds just a block's output. The next read
first spreads that over the streams.
"""

from dataclasses import dataclass

from cpuinfer.kernels.matmul.linear import SILU
from cpuinfer.kernels.ops.hyper_connections import Blend, Spread
from cpuinfer.kernels.runtime.plan import Rows
from cpuinfer.kernels.simd.native import Null
from cpuinfer.model.blocks.recurrent import norm_parts
from cpuinfer.model.builder import Builder
from cpuinfer.model.spec import FINAL_NORM, HyperConnections


@dataclass
class _StreamBuffers:
    """The streams' buffers at the end of the plan so far."""

    streams: Rows = Null
    shares: Rows = Null  # Of the block whose output has not been spread yet.


def current_streams(b: Builder, spec: HyperConnections) -> Rows:
    """Return the streams, with all that blocks have added. At first, each is the embedding."""
    buffers = b.once("streams", _StreamBuffers)
    must_spread = buffers.shares or not buffers.streams
    streams = buffers.streams or b.rows("streams", spec.count * b.spec.hidden_size)
    buffers.streams = b.still_needed(streams, "streams")
    if must_spread:
        shares = b.still_needed(buffers.shares, "shares") if buffers.shares else Null
        buffers.shares = Null
        b.add(Spread(x=b.residual, shares=shares, streams=buffers.streams))
    return buffers.streams


def read_streams(b: Builder, spec: HyperConnections, norm: str) -> Rows:
    """Return the sum of n * sigmoid(up(silu(down(n)))), where n = norm(streams) / count."""
    streams, hidden = current_streams(b, spec), b.spec.hidden_size
    n, gates = b.rows("normed", streams.width), b.rows("stream gates", streams.width)
    low, out = b.rows("stream low", spec.gate_rank), b.rows("normed", hidden)

    norm_parts(b, streams, hidden, b.norm_weight(norm) / spec.count, out=n)
    b.gather(b.linear(n, [f"{norm}_down"], low, activation=SILU))
    b.gather(b.linear(low, [f"{norm}_up"], gates))
    b.add(Blend(x=n, gates=gates, out=out))
    if norm != FINAL_NORM:
        shares = b.linear(n, [f"{norm}_shares"], b.rows("shares", spec.count))
        b.once("streams", _StreamBuffers).shares = shares
    return out
