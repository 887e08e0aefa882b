"""What decides a model's arithmetic, in one vocabulary for every family.

Specs enter the fingerprint, so a new class or field follows `loading/stable_form.py`.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Literal, TypeVar

from cpuinfer.model.weights.tensors import ArraySpec, MatrixSpec, Table

FINAL_NORM = "final_norm"


@dataclass(frozen=True)
class Rope:
    """Rotary embedding: dimension i of a head rotates with i + len(frequencies); the rest stay."""

    frequencies: tuple[float, ...]  # Radians per position. fp32 values, equal on every machine.
    amplitude: float = 1.0  # Multiplies cos and sin.


class Block(ABC):
    """The spec of a part of a layer, which reads the residual and adds to it.

    Each kind is a frozen dataclass in `blocks/`, and derives from `builder.BuildableBlock`.
    """

    mixes_tokens: ClassVar[bool] = False  # If so, its `emit` calls `Builder.mixed`.

    @abstractmethod
    def tensors(self, model: "ModelSpec") -> Table: ...


Layer = tuple[Block, ...]
B = TypeVar("B", bound=Block)


@dataclass(frozen=True)
class HyperConnections:
    """Several residual streams. In place of its input norm, a block reads a gated mean of them."""

    count: int
    gate_rank: int

    def tensors(self, model: "ModelSpec", table: Table) -> Table:
        """Return `table` with the tensors of such a read in place of each input norm."""
        width = self.count * model.hidden_size
        changed = dict(table)
        norms = {FINAL_NORM} & table.keys()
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
            if norm != FINAL_NORM:
                changed[f"{norm}_shares"] = MatrixSpec(self.count, width, None, high_precision=True)
        return changed


@dataclass(frozen=True)
class ImageRows:
    """How a decoder takes a tower's rows. It is apart from its spec, as text keeps its bits."""

    depth: int = 1  # A row's first part replaces the embedding; the next ones follow a layer each.
    rope_axes: tuple[int, ...] = ()  # M-RoPE: what each pair follows, of time, row and column.
    bidirectional: Literal["none", "sliding", "all"] = "none"  # The layers where it sees itself.
    pad_token: int | None = None  # Stands for its tokens in tables other than the embedding.
    bundle: int = 1  # Of the decoder's sparse attention.
    cross: bool = False  # It cross-attends to the rows; see `LeadingImages`.


@dataclass(frozen=True)
class ModelSpec:
    vocab_size: int
    hidden_size: int
    layers: tuple[Layer, ...]
    norm_eps: float
    norm: Literal["rms", "layer"] = "rms"  # LayerNorm has a bias.
    norm_offset: float = 0.0  # Added to every norm's weight.
    positions: int = 0  # How many learned position embeddings there are.
    first_position: int = 0  # Which of them a sequence starts with.
    embedding_scale: float = 1.0
    residual_scale: float = 1.0  # Multiplies a block's output before it joins the residual.
    logit_scale: float = 1.0  # Multiplies logits, before soft-capping.
    logit_softcap: float = 0.0  # cap * tanh(x / cap); 0 is off.
    tied: bool = False  # The embedding is the output head too.
    streams: HyperConnections | None = None
    spare_tokens: int = 0  # Embeddings beyond the vocabulary. The first is that of an image.

    def blocks(self, kind: type[B]) -> list[B]:
        return [block for layer in self.layers for block in layer if isinstance(block, kind)]

    def norm_over(self, size: int) -> ArraySpec:
        return ArraySpec((size,), bias=self.norm == "layer")

    def tensors(self, layer: int | None) -> Table:
        """Return the table of a layer's tensors, or of those outside the layers."""
        table = self._plain_tensors(layer)
        return self.streams.tensors(self, table) if self.streams else table

    def _plain_tensors(self, layer: int | None) -> Table:
        if layer is not None:
            tables = (block.tensors(self) for block in self.layers[layer])
            return {role: tensor for table in tables for role, tensor in table.items()}
        vocabulary = MatrixSpec(self.vocab_size, self.hidden_size, high_precision=True)
        spare = MatrixSpec(self.spare_tokens, self.hidden_size, adaptable=False)
        positions = ArraySpec((self.positions, self.hidden_size))
        return {
            "embedding": vocabulary,
            **({"positions": positions} if self.positions else {}),
            **({"spare_tokens": spare} if self.spare_tokens else {}),
            FINAL_NORM: self.norm_over(self.hidden_size),
            **({} if self.tied else {"head": vocabulary}),
        }
