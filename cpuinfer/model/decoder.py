"""From tokens to logits: the embedding, each layer's blocks, and the output head."""

from typing import NamedTuple

import numpy as np

from cpuinfer.kernels.matmul.matrix import row_reader
from cpuinfer.kernels.ops.embeddings.embedding import Embed, LookUp
from cpuinfer.kernels.runtime.plan import Rows
from cpuinfer.model.blocks.norms import pre_norm
from cpuinfer.model.builder import Builder
from cpuinfer.model.run.sizing import Footprint
from cpuinfer.model.spec import FINAL_NORM


class Network(NamedTuple):
    """A model's finished plan, and the buffer of its outputs."""

    builder: Builder
    outputs: Rows  # Rank 0 ends up with all of them.
    logits: bool = True  # Or else they are an encoder's, from which nothing is sampled.

    @property
    def footprint(self) -> Footprint:
        b = self.builder
        sampler = 2 * self.outputs.data.nbytes if self.logits else 0
        buffers = b.buffer_bytes + sampler + (b.link.buffer_bytes if b.link else 0)
        return Footprint(b.loader.bytes, buffers, b.states.bytes)


def emit_decoder(b: Builder) -> Network:
    spec = b.spec
    emit_layers(b)
    x = pre_norm(b, FINAL_NORM)
    logits = b.rows("logits", spec.vocab_size)
    head = "embedding" if spec.tied else "head"
    b.linear(x, [head], logits, scale=spec.logit_scale, cap=spec.logit_softcap)
    return Network(b, b.gather(logits, to_all=False))


def emit_layers(b: Builder) -> None:
    _embed(b)
    for index, layer in enumerate(b.spec.layers):
        b.enter(index)
        for block in layer:
            b.add_block(block)
    b.enter(None)


def _embed(b: Builder) -> None:
    spec, hidden = b.spec, b.spec.hidden_size
    table = b.projection("embedding")
    found = b.rows("found", b.shard.ranks * hidden)
    b.add(
        LookUp(
            step=b.step,
            weights=table.weights,
            reader=row_reader(table.weights.method.format),
            first_token=table.first_output,
            out=found,
            column=b.shard.rank * hidden,
        )
    )
    b.add(
        Embed(
            step=b.step,
            found=b.gather(found, hidden),
            token_bounds=np.array(b.shard.bounds(spec.vocab_size), np.int32),
            scale=spec.embedding_scale,
            positions=b.array("positions")[spec.first_position :] if spec.positions else None,
            out=b.residual,
        )
    )
