"""The second stage: size each model's runner, compile and test its kernels, then load weights."""

import gc
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from cpuinfer.config import EngineConfig
from cpuinfer.errors import CpuinferError
from cpuinfer.kernels.layout import PAGE_TOKENS
from cpuinfer.kernels.matmul.linear import Linear
from cpuinfer.kernels.matmul.packing import Round
from cpuinfer.kernels.ops.attention.attend import Attend
from cpuinfer.kernels.ops.attention.float_segment import attend_floats
from cpuinfer.kernels.ops.attention.paging import PartitionAttention
from cpuinfer.kernels.ops.attention.store_kv import StoreKV
from cpuinfer.kernels.ops.norm import Norm
from cpuinfer.kernels.runtime.cache import cache_folder
from cpuinfer.kernels.runtime.compiler import CompileObserver, KernelSource, observed_by
from cpuinfer.kernels.runtime.plan import sources_of
from cpuinfer.kernels.runtime.pool import Pool
from cpuinfer.kernels.runtime.workers import compiling_aside
from cpuinfer.kernels.sampling.logits import Adjust, Weigh
from cpuinfer.kernels.sampling.sample import Sample
from cpuinfer.kernels.simd import target
from cpuinfer.loading.components import beside_main_model
from cpuinfer.loading.fingerprint import Numerics
from cpuinfer.loading.memory_advice import memory_advice
from cpuinfer.loading.registry import Role
from cpuinfer.loading.resolve import ResolvedModel, ResolvedModels
from cpuinfer.loading.weight_cache import load_cached
from cpuinfer.model.blocks.experts import Experts
from cpuinfer.model.blocks.mlp_with_experts import MlpWithExperts
from cpuinfer.model.builder import Builder
from cpuinfer.model.checks import selftest
from cpuinfer.model.checks.autotune import choose
from cpuinfer.model.decoder import Network, emit_decoder
from cpuinfer.model.draft_head import DraftHead, DraftHeadSpec, emit_draft_head
from cpuinfer.model.encoder import EncoderSpec, emit_encoder, emit_lanes, encoder_limits
from cpuinfer.model.run.link import connect
from cpuinfer.model.run.runner import Runner, footprint_of
from cpuinfer.model.run.sizing import (
    Footprint,
    Limits,
    NotEnoughMemoryError,
    affordable_pool,
    is_roomy,
    limits_to_try,
    size_text,
    with_image_rows,
)
from cpuinfer.model.tower import TowerSpec, emit_tower, tower_limits
from cpuinfer.model.weights.loader import Loader
from cpuinfer.mpi.world import Placement, World
from cpuinfer.terminal import notice, progress

# Every model needs these. Workers start on them while this process compiles the pool and the tiles.
_COMMON_KERNELS = (Attend, StoreKV, Linear, Round, PartitionAttention, Norm, Adjust, Weigh, Sample)
_AMPLE_CONTEXT = 32768  # A draft head must leave room for so many tokens, or the whole context.
_LEAST_CONTEXT = 4096  # If fewer tokens fit, --weight-cache-dir leaves experts on disk.

Advance = Callable[[float], None]


class _Plans(NamedTuple):
    network: Network
    head: DraftHead | None = None

    @property
    def limits(self) -> Limits:
        return self.network.builder.limits

    @property
    def needs(self) -> Footprint:
        return footprint_of(self.network, self.head)


class RunnerBuilder:
    """Builds one rank's runners, which share its threads and its memory."""

    def __init__(self, placement: Placement, quiet: bool) -> None:
        with ExitStack() as stack:
            common = [KernelSource(attend_floats), *sources_of(_COMMON_KERNELS)]
            stack.enter_context(compiling_aside(common, len(placement.cores)))
            self._pool = Pool(placement.cores, placement.pinned)
            self._compile_workers = stack.pop_all()
        self._runners: dict[Role, Runner] = {}
        self._loaders: list[tuple[ResolvedModel, Loader]] = []
        self._head_loader: Loader | None = None
        self._free_memory = placement.memory
        self._quiet = quiet

    def build(
        self, models: ResolvedModels, draft: ResolvedModel | None, world: World
    ) -> dict[Role, Runner]:
        """Collective. Return a runner for each model. They have no weights until `load`."""
        for model in models.all:
            self._add(model, world)
        if draft:
            self._add(draft, World.solo())
        return self._runners

    def load(self, cache_dir: str | None, numerics: Mapping[Role, Numerics]) -> None:
        """Pack every runner's weights. Those of the models in `numerics` go through the cache."""
        with self._loading() as advance:
            for model, loader in self._loaders:
                if cache_dir and model.role in numerics:
                    needed = loader.experts_on_disk
                    self._load_cached(model, loader, cache_dir, numerics, advance, needed)
                else:
                    self._pack(model, loader, advance)
        try:
            if self._head_loader:
                self._head_loader.fill(self._pool, lambda _: None)
        except CpuinferError as error:  # Drafts are verified, so this costs only speed.
            notice(f"Note: the draft head will guess poorly: {error}")

    def fill_cache(self, cache_dir: str, numerics: Mapping[Role, Numerics]) -> None:
        with self._loading() as advance:
            for model, loader in self._loaders:
                if model.role in numerics:
                    self._load_cached(model, loader, cache_dir, numerics, advance, needed=True)

    def _loading(self) -> AbstractContextManager[Advance]:
        total = sum(loader.bytes for _, loader in self._loaders)
        return progress("Loading", total, not self._quiet, "bytes")

    def _pack(self, model: ResolvedModel, loader: Loader, advance: Advance) -> None:
        # Weights beyond fp16's range need bf16, and a draft is always held in int8.
        cure = "choose another" if model.role == "draft" else "use --retrieval-dtype bf16"
        with beside_main_model(model.flag, cure):
            loader.fill(self._pool, advance)

    def _load_cached(
        self,
        model: ResolvedModel,
        loader: Loader,
        folder: str,
        numerics: Mapping[Role, Numerics],
        advance: Advance,
        needed: bool,
    ) -> None:
        def pack() -> None:
            self._pack(model, loader, advance)
            model.checkpoint.check_unchanged()

        digest = replace(numerics[model.role], kv_cache_dtype="").digest()
        file = load_cached(folder, digest, loader, len(self._pool.cores), pack, needed)
        self._runners[model.role].weights_file = file

    def _add(self, model: ResolvedModel, world: World) -> None:
        checkpoint, config = model.checkpoint, model.config
        is_encoder = isinstance(checkpoint.spec, EncoderSpec)
        if is_encoder or model.role == "vision":
            limits_for = encoder_limits if is_encoder else tower_limits
            limits, pages = limits_for(checkpoint.context_length)
            candidates = [limits]
            config = replace(config, max_model_len=None, kv_cache_tokens=pages * PAGE_TOKENS)
        else:
            threads = sum(world.share(len(self._pool.cores)))
            spec, context = checkpoint.spec, checkpoint.context_length
            has_experts = bool(spec.blocks(Experts) or spec.blocks(MlpWithExperts))
            wanted = limits_to_try(config, context, model.kv_cache_dtype, threads, has_experts)
            candidates = world.share(wanted)[0]  # Only rank 0 has to know of a draft model.
            if (tower := model.components.tower) and tower.rows.bidirectional != "none":
                rows = tower.processor.most_tile_tokens
                candidates = [with_image_rows(limits, rows) for limits in candidates]
        with ExitStack() as stack:
            activity = f"Compiling kernels for {target.cpu_name()}"
            advance = stack.enter_context(progress(activity, None, not self._quiet))
            report = _CompileReport(advance, len(self._pool.cores))
            stack.enter_context(observed_by(report))
            plans = self._emit_largest(model, candidates, world, report.notes)
            if plans.head and not all(world.share(self._has_room_for_head(model, plans))):
                report.notes.append("the draft head is not used: it would take too much memory")
                del plans
                gc.collect()
                model = replace(model, components=replace(model.components, head=None))
                plans = self._emit_largest(model, candidates, world, report.notes)
            if config.weight_cache_dir and any(world.share(self._must_leave_experts(model, plans))):
                del plans
                gc.collect()
                model = replace(model, experts_on_disk=True)
                plans = self._emit_largest(model, candidates, world, report.notes)
                size = size_text(plans.network.builder.loader.expert_bytes)
                report.notes.append(f"{size} of experts do not fit in memory, and stay on disk")
            builder = plans.network.builder
            lanes = emit_lanes(builder, world) if is_encoder else []
            # Ranks name operations by their index, and would hang if these differed.
            assert len(set(world.share(len(builder.operations)))) == 1
            affordable = self._affordable_pool(model, config, plans)
            pages, slots = map(min, zip(*world.share(affordable), strict=True))
            runner = Runner(plans.network, pages, self._pool, world, slots, lanes, plans.head)
            selftest.check(
                checkpoint.spec,
                builder.loader.dots,
                builder.limits.kv_element,
                self._pool,
                model.takes_adapters,
            )
        if plans.head:
            self._head_loader = plans.head.network.builder.loader
        notes = [note for rank_notes in world.share(report.notes) for note in rank_notes]
        if world.rank == 0:
            for note in notes:
                _note_once(note)
        runner.number = len(self._runners)
        self._runners[model.role] = runner
        self._loaders.append((model, builder.loader))
        self._free_memory -= runner.most_bytes

    def _has_room_for_head(self, model: ResolvedModel, plans: _Plans) -> bool:
        """Whether a head leaves room for an ample context. One that was named always stays."""
        return bool(model.config.draft_model) or self._holds(model, plans, _AMPLE_CONTEXT)

    def _must_leave_experts(self, model: ResolvedModel, plans: _Plans) -> bool:
        has_experts = plans.network.builder.loader.expert_bytes > 0
        return has_experts and not self._holds(model, plans, _LEAST_CONTEXT)

    def _holds(self, model: ResolvedModel, plans: _Plans, tokens: int) -> bool:
        """Whether memory holds the plans and so much context, or what the flags ask for."""
        config = model.config
        try:
            pages, _ = affordable_pool(plans.limits, config, plans.needs, self._free_memory)
        except NotEnoughMemoryError:
            return False
        wanted = config.kv_cache_tokens or min(plans.limits.context_length, tokens)
        return pages * PAGE_TOKENS >= wanted

    def _affordable_pool(
        self, model: ResolvedModel, config: EngineConfig, plans: _Plans
    ) -> tuple[int, int]:
        needs = plans.needs
        try:
            return affordable_pool(plans.limits, config, needs, self._free_memory)
        except NotEnoughMemoryError as error:
            others = {
                other.removal: self._runners[other.role].most_bytes
                for other, _ in self._loaders
                if other.removal
            }
            loader = plans.network.builder.loader
            advice = memory_advice(model, needs, error, others, loader)
            raise CpuinferError(f"{error}; {advice}.") from None

    def _emit_largest(
        self, model: ResolvedModel, candidates: list[Limits], world: World, notes: list[str]
    ) -> _Plans:
        """Collective. Emit with the first limits that leave all ranks ample memory, or the last."""
        *larger, smallest = candidates
        for limits in larger:
            plans = self._emit(model, limits, world, notes)
            if all(world.share(is_roomy(limits, model.config, plans.needs, self._free_memory))):
                return plans
            del plans
            gc.collect()  # It holds address space, which may be limited.
        return self._emit(model, smallest, world, notes)

    def _emit(self, model: ResolvedModel, limits: Limits, world: World, notes: list[str]) -> _Plans:
        """Collective. Lay down the model's plans, and add the autotuner's remarks to `notes`."""

        def new_loader(experts_on_disk: bool = False) -> Loader:
            return Loader(
                target.instruction_set(),
                lambda dots: choose(dots, self._pool, notes.append),
                experts_on_disk=experts_on_disk,
            )

        spec, tensors = model.checkpoint.spec, model.checkpoint.tensors
        loader = new_loader(model.experts_on_disk)
        tower = model.components.tower
        builder = Builder(
            spec, tensors, model.dtype, limits, loader, connect(world),
            images=tower.rows if tower else None, lora=model.takes_adapters,
        )  # fmt: skip
        if isinstance(spec, TowerSpec):
            return _Plans(emit_tower(builder))
        if isinstance(spec, EncoderSpec):
            return _Plans(emit_encoder(builder))
        head = model.components.head
        if head is None:
            return _Plans(emit_decoder(builder))
        assert isinstance(head.spec, DraftHeadSpec)
        network = emit_decoder(builder, "outputs" if head.spec.assistant_of else "rows")
        return _Plans(
            network, emit_draft_head(head.spec, head, builder, new_loader(), connect(world))
        )

    def close(self) -> None:
        self._compile_workers.close()
        for runner in self._runners.values():
            runner.close()
        self._pool.close()


class _CompileReport(CompileObserver):
    """Advances the progress bar as kernels compile, and collects notes for the user."""

    def __init__(self, advance: Callable[[float], object], processes: int) -> None:
        self._advance = advance
        self.processes = processes
        self.notes: list[str] = []

    def compiling(self) -> None:
        self._advance(1)

    def cannot_keep(self, error: OSError) -> None:
        self.notes.append(
            f"{cache_folder()} cannot be written ({error.strerror}), so every start compiles "
            "kernels again; XDG_CACHE_HOME moves it"
        )


@cache
def _note_once(text: str) -> None:
    notice(f"Note: {text}")
