"""From tokens to logits: the embedding, each layer's blocks, and the output head."""

from typing import Literal, NamedTuple

import numpy as np

from cpuinfer.errors import CpuinferError
from cpuinfer.kernels.matmul.matrix import row_reader
from cpuinfer.kernels.ops.embeddings.embedding import Embed, LookUp
from cpuinfer.kernels.ops.vision import PlaceImages
from cpuinfer.kernels.runtime.plan import Rows
from cpuinfer.model.blocks.hyper_connections import current_streams
from cpuinfer.model.blocks.norms import pre_norm
from cpuinfer.model.builder import Builder
from cpuinfer.model.run.sizing import Footprint
from cpuinfer.model.spec import FINAL_NORM
from cpuinfer.model.weights.tensors import Matrix

STATES = "states"  # What the output head reads, or with hyper-connections, the streams.
FEATURES = "image features"  # A tower's rows.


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
        return Footprint(b.loader.resident_bytes, buffers, b.states.bytes)


def emit_decoder(b: Builder, states: Literal["outputs", "rows"] | None = None) -> Network:
    """Build a model's plan. For a draft head, it leaves the `states` of outputs or of all rows."""
    streams = b.spec.streams
    if states == "rows":
        b.keep_all_rows()
    emit_layers(b)
    x = current_streams(b, streams) if streams else pre_norm(b, FINAL_NORM)
    if states:
        b.outputs[STATES] = x
    if states == "rows":
        x = b.mixed(b.residual if streams else x)
    return Network(b, emit_logits(b, pre_norm(b, FINAL_NORM) if streams else x, b))


def emit_layers(b: Builder) -> None:
    embed(b, b, b.residual)
    _place_images(b, 0)
    emit_blocks(b)


def emit_blocks(b: Builder) -> None:
    for index, layer in enumerate(b.spec.layers):
        b.enter(index)
        for block in layer:
            b.add_block(block)
        _place_images(b, index + 1)
    b.enter(None)


def _place_images(b: Builder, part: int) -> None:
    """Put the first part of the tower's rows in place of embeddings, or add a later one."""
    if not b.images or part >= b.images.depth:
        return
    hidden, pad_token = b.spec.hidden_size, b.images.pad_token
    features = _image_token(b) if b.images.cross else b.input(FEATURES, b.images.depth * hidden)
    b.add(
        PlaceImages(
            x=b.residual, places=b.places(), features=features,
            column=part * hidden, add=part > 0,
            step_rows=b.step.output_rows if b.residual.count is b.step.outputs else None,
            tokens=None if pad_token is None else b.step.tokens, pad_token=pad_token or 0,
        )
    )  # fmt: skip


def _image_token(b: Builder) -> Rows:
    """Return the embedding of an image's marker, as the only feature of any step with places."""
    spare = b.stored("spare_tokens")
    if not isinstance(spare, Matrix):
        raise CpuinferError(f"{spare.name} is quantised; serve it with --language-model-only")
    rows = b.new_rows(1, b.spec.hidden_size, b.places().count)
    rows.data[:, : rows.width] = spare.read(0, 1)
    return rows


def emit_logits(b: Builder, x: Rows, owner: Builder) -> Rows:
    """Multiply x by the output head of `owner`, which is b or the model that it drafts for."""
    spec = owner.spec
    head = owner.projection("embedding" if spec.tied else "head")
    logits = b.rows("logits", spec.vocab_size)
    b.multiply(x, head, logits, scale=spec.logit_scale, cap=spec.logit_softcap)
    return b.gather(logits, to_all=False)


def embed(b: Builder, owner: Builder, out: Rows) -> Rows:
    """Write the embeddings of the step's tokens, from the table of `owner`."""
    spec, hidden = owner.spec, owner.spec.hidden_size
    table = owner.projection("embedding")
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
            positions=owner.array("positions")[spec.first_position :] if spec.positions else None,
            out=out,
        )
    )
    return out
