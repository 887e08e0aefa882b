"""Hashed embeddings of the latest tokens, gated into each residual stream and convolved."""

from dataclasses import dataclass

import numpy as np

from cpuinfer.errors import CpuinferError
from cpuinfer.kernels.ops.embeddings.ngrams import GateNGrams, HashNGrams, ReadNGrams
from cpuinfer.model.blocks.hyper_connections import current_streams
from cpuinfer.model.blocks.recurrent import claim_slots, convolve, norm_parts, products
from cpuinfer.model.builder import BuildableBlock, Builder
from cpuinfer.model.spec import ModelSpec
from cpuinfer.model.weights.tensors import ArraySpec, MatrixSpec, Table

_NORMS = ("ngram_key_norm", "ngram_query_norm", "ngram_value_norm")


@dataclass(frozen=True)
class NGrams(BuildableBlock):
    """Qwen4's n-gram embeddings. Every rank does all of it, before a block that mixes tokens."""

    longest: int  # n runs from 2 to this, which is the convolution's dilation too.
    heads: int  # Rows of the table for each n.
    head_size: int
    taps: int
    separator: int  # No n-gram reaches back past this token.

    def tensors(self, model: ModelSpec) -> Table:
        assert model.streams
        width, heads = model.streams.count * model.hidden_size, (self.longest - 1) * self.heads
        return {
            "ngram_multipliers": ArraySpec((self.longest,), integers=True),
            **dict.fromkeys(("ngram_sizes", "ngram_offsets"), ArraySpec((heads,), integers=True)),
            "ngram_table": ArraySpec((-1, self.head_size), on_disk=True),
            "ngram_key": MatrixSpec(width, heads * self.head_size, None),
            "ngram_value": MatrixSpec(model.hidden_size, heads * self.head_size, None),
            **dict.fromkeys(_NORMS, ArraySpec((width,))),
            "ngram_convolution": ArraySpec((width, 1, self.taps)),
        }

    def emit(self, b: Builder) -> None:
        assert b.spec.streams
        streams, hidden = current_streams(b, b.spec.streams), b.spec.hidden_size
        table = b.lookup("ngram_table")
        sizes, offsets = b.array("ngram_sizes"), b.array("ngram_offsets")
        if np.any((sizes < 1) | (offsets < 0) | (sizes > table.rows - offsets)):
            raise CpuinferError(
                f"layer {b.layer}'s n-gram heads do not lie within the {table.rows:,} rows of its "
                "table; the checkpoint is damaged or lacks a part"
            )
        ids, found = b.rows("ids", 2 * len(sizes)), b.rows("ngrams", len(sizes) * self.head_size)
        key_norm, query_norm, value_norm = map(b.norm_weight, _NORMS)

        b.add(
            HashNGrams(
                slots=claim_slots(b, self.longest - 1), separator=self.separator, heads=self.heads,
                multipliers=b.array("ngram_multipliers"), sizes=sizes, offsets=offsets, out=ids,
            )
        )  # fmt: skip
        b.add_table_read(ReadNGrams(table=table, ids=ids, out=found))
        keys, value = products(b, found, "ngram_key", "ngram_value")
        norm_parts(b, keys, hidden, key_norm)
        queries = norm_parts(b, streams, hidden, query_norm, out=b.rows("normed", streams.width))
        b.add(GateNGrams(keys=keys, queries=queries, value=value, streams=streams))
        admitted = norm_parts(b, keys, hidden, value_norm)
        convolve(
            b, "ngram_convolution", admitted, ["ngram_key"], self.longest,
            silu=True, out=streams, add=True,
        )  # fmt: skip
