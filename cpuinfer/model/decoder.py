"""The one decoder, laid down as a plan. Every family is a `ModelSpec` for it."""

from typing import Any

import numpy as np

from cpuinfer.kernels.layout import LANES
from cpuinfer.kernels.matmul.linear import ACTIVATIONS, Linear
from cpuinfer.kernels.matmul.prepare import prepare, prepared_width
from cpuinfer.kernels.ops.attention import Attend, Merge, piece_tokens
from cpuinfer.kernels.ops.embedding import Embed, LookUp
from cpuinfer.kernels.ops.experts import Combine, Group, Route, Routes, make_routes
from cpuinfer.kernels.ops.gather import Exchange, Link, Receive, Send
from cpuinfer.kernels.ops.kv import Angles, StoreKV, make_cache
from cpuinfer.kernels.ops.norm import Norm, NormWeights
from cpuinfer.kernels.ops.paging import PARTIALS, Cut, make_paging
from cpuinfer.kernels.ops.step import KeepOutputs, ReadMessage, make_step
from cpuinfer.kernels.runtime.memory import allocate
from cpuinfer.kernels.runtime.plan import Operation, Rows, make_rows
from cpuinfer.kernels.simd.native import Null
from cpuinfer.model.sizing import Limits
from cpuinfer.model.spec import LayerSpec, Rope
from cpuinfer.model.weights import DecoderWeights, Layer, Projection


class Decoder:
    """`operations` take `step.message` to `logits`, which every rank ends up with."""

    def __init__(
        self, weights: DecoderWeights, limits: Limits, kv_pool: np.ndarray, link: Link | None
    ) -> None:
        self._spec, self._shard = spec, shard = weights.spec, weights.shard
        self._limits, self._link, self._instruction_set = limits, link, weights.instruction_set
        self._heads = heads = shard.heads(spec)
        self._partials = allocate((PARTIALS, heads.count, heads.padded_size + LANES), np.float32)
        self._buffers: dict[tuple[str, int, int], Rows] = {}
        self._angles: dict[Rope, Rows] = {}
        self._routes: dict[tuple[int, int], Routes] = {}
        self.step = make_step(limits.max_rows)
        self.step.set(message=allocate(limits.max_rows * (8 + limits.context_length), np.int32))
        self._paging = make_paging(0, limits.max_rows, piece_tokens(heads.per_kv))
        self.operations: list[Operation] = [
            ReadMessage(step=self.step),
            Cut(step=self.step, paging=self._paging),
        ]

        self._count, self._capacity = self.step.rows, limits.max_rows
        self._residual = self._embed(weights)
        for layer, shape, pages in zip(weights.layers, spec.layers, kv_pool, strict=True):
            attended = self._attention(layer, shape, pages)
            if layer is weights.layers[-1]:  # From here on, a row serves only its own logits.
                self._count, self._capacity = self.step.outputs, limits.max_outputs
                attended = self._outputs_of(attended, "attended")
                self._residual = self._outputs_of(self._residual, "residual")
            self._gather(attended, unit=spec.head_size)
            self._project_back(attended, layer.o, layer.attention_output_norm)
            if shape.experts:
                self._experts(layer, shape)
            else:
                self._mlp(layer, shape)
        self.logits = self._head(weights)

    def _embed(self, weights: DecoderWeights) -> Rows:
        spec, shard, step = self._spec, self._shard, self.step
        found = self._rows("found", shard.ranks * spec.hidden_size)
        residual = self._rows("residual", spec.hidden_size)
        table, column = weights.embedding, shard.rank * spec.hidden_size
        self._add(
            LookUp(
                step=step, weights=table.weights, first_token=table.column, out=found, column=column
            )
        )
        self._gather(found, unit=spec.hidden_size)
        self._add(
            Embed(
                step=step,
                found=found,
                token_bounds=np.array(shard.bounds(spec.vocab_size), np.int32),
                scale=spec.embedding_scale,
                positions=weights.positions,
                out=residual,
            )
        )
        return residual

    def _attention(self, layer: Layer, shape: LayerSpec, pages: np.ndarray) -> Rows:
        spec, step, heads, element = self._spec, self.step, self._heads, self._limits.kv_element
        cache = make_cache(pages, heads, element, self._instruction_set)
        qkv = self._rows("qkv", layer.qkv.weights.panels * LANES)
        attended = self._rows("attended", spec.heads * spec.head_size)
        angles = self._angles_of(shape.rope) if shape.rope else Null
        shared: dict[str, Any] = {"paging": self._paging, "heads": heads}
        results: dict[str, Any] = {
            "window": shape.window,
            "partials": self._partials,
            "out": attended,
        }

        self._linear(self._normed(layer.attention_norm), layer.qkv._replace(column=0), qkv)
        self._add(
            StoreKV(
                step=step,
                pages=self._paging.pages,
                heads=heads,
                qkv=qkv,
                cache=cache,
                angles=angles,
                q_norm=layer.q_norm or Null,
                k_norm=layer.k_norm or Null,
            )
        )
        self._add(
            Attend(
                **shared,
                **results,
                qkv=qkv,
                cache=cache,
                scale=spec.attention_scale,
                cap=spec.attention_softcap,
            )
        )
        self._add(Merge(**shared, **results))
        return attended

    def _mlp(self, layer: Layer, shape: LayerSpec) -> None:
        inner = self._rows("inner", shape.mlp_size)
        activation = ACTIVATIONS[self._spec.activation]
        self._linear(self._normed(layer.mlp_norm), layer.up, inner, activation=activation)
        self._gather(inner)
        self._project_back(inner, layer.down, layer.mlp_output_norm)

    def _experts(self, layer: Layer, shape: LayerSpec) -> None:
        assert shape.experts and layer.router and not layer.mlp_output_norm
        spec, experts, max_rows = self._spec, shape.experts, self._limits.max_rows
        key = (experts.count, experts.chosen)
        routes = self._routes.setdefault(key, make_routes(max_rows, *key))
        scores = self._rows("scores", experts.count)
        grouped, inner, results = (
            self._rows(name, width, routes.count, max_rows * experts.chosen)
            for name, width in (
                ("grouped", spec.hidden_size),
                ("inner", shape.mlp_size),
                ("results", spec.hidden_size),
            )
        )
        activation, own = ACTIVATIONS[spec.activation], self._shard.columns(spec.hidden_size)

        x = self._normed(layer.mlp_norm)
        self._linear(x, layer.router, scores)
        self._add(Route(logits=scores, routes=routes, normalize=experts.normalize))
        self._add(Group(x=x, routes=routes, out=grouped))
        self._linear(grouped, layer.up, inner, activation=activation, experts=routes.blocks)
        self._gather(inner)
        self._linear(inner, layer.down, results, experts=routes.blocks)
        self._add(
            Combine(
                results=results,
                routes=routes,
                out=self._residual,
                start=own.start,
                stop=own.stop,
                scale=spec.residual_scale,
            )
        )
        self._gather(self._residual)

    def _head(self, weights: DecoderWeights) -> Rows:
        spec, final = self._spec, self._normed(weights.final_norm)
        logits = self._rows("logits", spec.vocab_size)
        self._linear(final, weights.head, logits, scale=spec.logit_scale, cap=spec.logit_softcap)
        self._gather(logits)
        return logits

    def _outputs_of(self, x: Rows, name: str) -> Rows:
        out = self._rows(name, x.width)
        self._add(KeepOutputs(step=self.step, x=x, out=out))
        return out

    def _project_back(self, x: Rows, projection: Projection, norm: NormWeights | None) -> None:
        """residual += norm(x @ projection)"""
        out = self._rows("block", self._spec.hidden_size) if norm else self._residual
        assert not norm or self._spec.residual_scale == 1
        self._linear(x, projection, out, scale=self._spec.residual_scale, add=not norm)
        self._gather(out)
        if norm:
            self._add(Norm(x=out, weights=norm, out=self._residual, add=True))

    def _normed(self, weights: NormWeights) -> Rows:
        out = self._rows("normed", self._spec.hidden_size)
        self._add(Norm(x=self._residual, weights=weights, out=out))
        return out

    def _linear(self, x: Rows, projection: Projection, out: Rows, **then: Any) -> None:
        weights, bias, column, gated = projection
        if weights.group:
            prepared = self._rows("prepared", prepared_width(weights), x.count, len(x.data))
            self._add(prepare(x, prepared, weights))
            x = prepared
        self._add(
            Linear(x=x, weights=weights, bias=bias, gated=gated, out=out, column=column, **then)
        )

    def _gather(self, x: Rows, unit: int = LANES) -> None:
        if self._link:
            bounds = np.array(self._shard.bounds(x.width, unit), np.int32)
            for stage in (Send, Exchange, Receive):
                self._add(stage(link=self._link, x=x, bounds=bounds))

    def _angles_of(self, rope: Rope) -> Rows:
        if rope not in self._angles:
            frequencies = np.array(rope.frequencies, np.float32)
            out = make_rows(self._limits.max_rows, 2 * len(frequencies), self.step.rows)
            self._add(
                Angles(step=self.step, frequencies=frequencies, amplitude=rope.amplitude, out=out)
            )
            self._angles[rope] = out
        return self._angles[rope]

    def _rows(
        self, name: str, width: int, count: np.ndarray | None = None, capacity: int = 0
    ) -> Rows:
        """A buffer that all layers share. By default it has a row for each token still needed."""
        count = self._count if count is None else count
        key = (name, width, id(count))
        if key not in self._buffers:
            self._buffers[key] = make_rows(capacity or self._capacity, width, count)
        return self._buffers[key]

    def _add(self, operation: Operation) -> None:
        self.operations.append(operation)
