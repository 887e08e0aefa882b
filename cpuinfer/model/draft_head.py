"""A draft head: from a model's last state and the next token, it guesses the token after that."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from cpuinfer.kernels.ops.attention.latent import StoreLatent
from cpuinfer.kernels.ops.attention.sparse import Bundle
from cpuinfer.kernels.ops.attention.store_kv import StoreKV
from cpuinfer.kernels.runtime.slicing import PARTS
from cpuinfer.model.blocks.hyper_connections import current_streams
from cpuinfer.model.blocks.norms import pre_norm
from cpuinfer.model.builder import Builder
from cpuinfer.model.decoder import STATES, Network, emit_blocks, emit_logits
from cpuinfer.model.run.link import Link
from cpuinfer.model.spec import FINAL_NORM, ModelSpec
from cpuinfer.model.weights.loader import Loader
from cpuinfer.model.weights.tensors import MatrixSpec, Table, Tensors

STATE_PROJECTION = "state_projection"


@dataclass(frozen=True)
class DraftHeadSpec(ModelSpec):
    """A head's layers, which begin with `JoinState`. No fingerprint covers it.

    A prediction layer (MTP) has keys and values of its own, and the target's output head. Gemma 4's
    assistant reads the target's keys and values, and has an output head of its own.
    """

    assistant_of: int = 0  # For an assistant, the target's hidden size.

    def tensors(self, layer: int | None) -> Table:
        table = super().tensors(layer)
        if layer is not None:
            return table
        if self.assistant_of:
            return {**table, STATE_PROJECTION: MatrixSpec(self.assistant_of, self.hidden_size)}
        return {role: table[role] for role in table if role not in ("embedding", "head")}


class DraftHead(NamedTuple):
    """A head's plan. Its input and its further output are both called `STATES`."""

    network: Network
    # Its plan up to this position stores keys and values. It is 0 if it has none.
    stored_by: int


def emit_draft_head(
    spec: DraftHeadSpec, tensors: Tensors, target: Builder, loader: Loader, link: Link | None
) -> DraftHead:
    """Build a head beside its target's finished plan. Its keys go in the target's pages."""
    limits = target.limits
    if spec.assistant_of:
        limits = replace(limits, max_rows=limits.max_outputs)
    b = Builder(spec, tensors, target.dtype, limits, loader, link, target=target)
    b.states = target.states
    emit_blocks(b)
    x = pre_norm(b, FINAL_NORM)
    if spec.assistant_of:
        states = b.rows(STATES, spec.assistant_of)
        b.outputs[STATES] = b.gather(b.linear(x, [STATE_PROJECTION], states))
    else:
        b.outputs[STATES] = current_streams(b, spec.streams) if spec.streams else x
    logits = emit_logits(b, x, b if spec.assistant_of else target)
    stores = [
        index + 1
        for index, operation in enumerate(b.operations)
        if isinstance(operation, StoreKV | StoreLatent | Bundle)
    ]
    return DraftHead(Network(b, logits), max(stores, default=0) * PARTS)
