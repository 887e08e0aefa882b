"""A spec as the fingerprint hashes it, which holds no name of a class or of a field.

As in Protocol Buffers, a class is known by its tag and a field by its position, and a field at its
default is left out. So names may change freely, but tags, positions and defaults may not. A new
field goes last in its class, with a default that keeps the bits.
"""

from dataclasses import MISSING, Field, fields, is_dataclass
from typing import Any

from cpuinfer.model.blocks.attention import Attention, QueryGrowth, ValueSpec
from cpuinfer.model.blocks.canvas import Canvas, ClearBlanks, Collect, SquarePositions
from cpuinfer.model.blocks.clipped import ClippedAttention, ClippedMlp
from cpuinfer.model.blocks.cross import AfterImages, CrossAttention, Gated
from cpuinfer.model.blocks.delta_net import DeltaNet
from cpuinfer.model.blocks.experts import Clamp, ExpertGroups, Experts, Router, SharedExpert
from cpuinfer.model.blocks.latent import LatentAttention
from cpuinfer.model.blocks.layer_inputs import AddInput, LayerInputs, Rescale
from cpuinfer.model.blocks.mamba import Mamba
from cpuinfer.model.blocks.mlp import Mlp
from cpuinfer.model.blocks.mlp_with_experts import MlpWithExperts
from cpuinfer.model.blocks.ngrams import NGrams
from cpuinfer.model.blocks.norms import NoPreNorm, Normalize
from cpuinfer.model.blocks.pooling import Dense, Pooling, TokenTypes
from cpuinfer.model.blocks.shared_kv import SharedKVAttention
from cpuinfer.model.blocks.short_conv import ShortConv
from cpuinfer.model.blocks.sparse import Indexer, SparseAttention
from cpuinfer.model.blocks.vision import (
    LearnedStatistics,
    MergePatches,
    Pixels,
    Positions,
    Projector,
    TowerNorm,
)
from cpuinfer.model.encoder import EncoderSpec
from cpuinfer.model.spec import HyperConnections, ImageRows, ModelSpec, Rope
from cpuinfer.model.tower import TowerSpec

# A new class takes the next number. None is ever used again.
TAGS: dict[type, int] = {
    ModelSpec: 1,
    EncoderSpec: 2,
    Rope: 3,
    Attention: 4,
    ValueSpec: 5,
    QueryGrowth: 6,
    SharedKVAttention: 7,
    LatentAttention: 8,
    SparseAttention: 9,
    Indexer: 10,
    Mlp: 11,
    Experts: 12,
    Router: 13,
    ExpertGroups: 14,
    SharedExpert: 15,
    Clamp: 16,
    MlpWithExperts: 17,
    DeltaNet: 18,
    Mamba: 19,
    ShortConv: 20,
    LayerInputs: 21,
    AddInput: 22,
    Rescale: 23,
    NGrams: 24,
    HyperConnections: 25,
    Normalize: 26,
    NoPreNorm: 27,
    TokenTypes: 28,
    Pooling: 29,
    Dense: 30,
    TowerSpec: 31,
    ImageRows: 32,
    Pixels: 33,
    Positions: 34,
    TowerNorm: 35,
    MergePatches: 36,
    LearnedStatistics: 37,
    Projector: 38,
    ClippedAttention: 39,
    ClippedMlp: 40,
    Gated: 41,
    CrossAttention: 42,
    AfterImages: 43,
    Canvas: 44,
    ClearBlanks: 45,
    SquarePositions: 46,
    Collect: 47,
}


def stable_form(value: Any) -> Any:
    """A spec, or any value in one, as JSON."""
    if is_dataclass(value):
        return {str(TAGS[type(value)]): numbered_fields(value)}
    if isinstance(value, tuple):
        return [stable_form(item) for item in value]
    return value


def numbered_fields(instance: Any) -> dict[str, Any]:
    """The fields of a dataclass that are not at their default, by their numbers."""
    return {
        number: stable_form(value)
        for number, field in field_numbers(type(instance)).items()
        if (value := getattr(instance, field.name)) != default_of(field)
    }


def field_numbers(kind: type) -> dict[str, Field[Any]]:
    """Such as "1.0" for the first field that a subclass adds, so that its base can grow too."""
    numbered: dict[str, Field[Any]] = {}
    lineage = [base for base in reversed(kind.__mro__) if is_dataclass(base)]
    for depth, base in enumerate(lineage):
        added = fields(base)[len(numbered) :]
        numbered |= {f"{depth}.{position}": field for position, field in enumerate(added)}
    return numbered


def default_of(field: Field[Any]) -> Any:
    return field.default if field.default_factory is MISSING else field.default_factory()
