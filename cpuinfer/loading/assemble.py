"""The last stage: rank 0 joins each runner with its tokenizer, engine and fingerprint."""

from dataclasses import replace

from cpuinfer.engine.cache.disk import DiskStore
from cpuinfer.engine.cache.entry_files import EntryFiles
from cpuinfer.engine.encoding import EncodingQueue
from cpuinfer.engine.engine import Engine
from cpuinfer.loading.adapters import NamedAdapter
from cpuinfer.loading.fingerprint import (
    Numerics,
    encoder_parts,
    fingerprint_of,
    generator_parts,
    vision_parts,
)
from cpuinfer.loading.registry import ChatModel, ModelRegistry, Role, Vision
from cpuinfer.loading.resolve import ChatFrontend, Frontend, ResolvedModel, ResolvedModels
from cpuinfer.model.run.runner import Runner
from cpuinfer.mpi.world import World
from cpuinfer.retrieval.encoder import Encoder


def assemble_registry(
    models: ResolvedModels,
    frontend: Frontend,
    runners: dict[Role, Runner],
    numerics: dict[Role, Numerics],
    kv_files: EntryFiles | None,
    world: World,
) -> ModelRegistry:
    auto_truncate = models.main.config.auto_truncate
    generator = None
    adapters: dict[str, ChatModel] = {}
    encoders: dict[Role, Encoder] = {}
    for model in models.all:
        role, checkpoint = model.role, model.checkpoint
        if pooling := checkpoint.pooling_config:
            tokenizer = frontend.encoder_tokenizers[role]
            parts = numerics[role].parts()
            parts |= encoder_parts(tokenizer, pooling, checkpoint.context_length, auto_truncate)
            encoders[role] = Encoder(
                name=model.config.model,
                checkpoint=checkpoint,
                runner=runners[role],
                queue=EncodingQueue(runners[role]),
                tokenizer=tokenizer,
                pooling_config=pooling,
                auto_truncate=auto_truncate,
                fingerprint=fingerprint_of(parts),
                fingerprint_parts=parts,
            )
        elif frontend.chat and role == "generator":
            generator = _chat_model(
                model, frontend.chat, frontend.adapter, runners, numerics, kv_files, world
            )
            adapters = {n: generator.with_adapter(a) for n, a in frontend.lora_modules.items()}
    return ModelRegistry(
        world=world,
        main=generator or encoders[models.main.role],
        generator=generator,
        embedder=encoders.get("embedder"),
        reranker=encoders.get("reranker"),
        adapters=adapters,
    )


def _chat_model(
    model: ResolvedModel,
    chat: ChatFrontend,
    adapter: NamedAdapter | None,
    runners: dict[Role, Runner],
    numerics: dict[Role, Numerics],
    kv_files: EntryFiles | None,
    world: World,
) -> ChatModel:
    runner, draft = runners["generator"], runners.get("draft")
    parts = numerics["generator"].parts() | generator_parts(
        model.config, chat.tokenizer, chat.template, chat.eos_ids, chat.sampling_defaults
    )
    vision = None
    if tower := model.components.tower:
        vision = Vision(runners["vision"], tower.processor)
        parts |= vision_parts(numerics["vision"], tower.processor)
    config = replace(
        model.config,
        max_num_seqs=runner.max_sequences,
        max_num_batched_tokens=model.config.max_num_batched_tokens or runner.max_rows,
    )
    store = None
    if kv_files:
        store = DiskStore(kv_files, numerics["generator"].digest() + parts.get("vision", ""))
    chat_model = ChatModel(
        config=config,
        world=world,
        checkpoint=model.checkpoint,
        dtype=model.dtype,
        kv_cache_dtype=model.kv_cache_dtype,
        runner=runner,
        draft=draft,
        engine=Engine(
            runner,
            config,
            chat.eos_ids,
            draft=draft,
            tower=runners.get("vision"),
            adapter=adapter.weights if adapter else None,
            disk_store=store,
        ),
        tokenizer=chat.tokenizer,
        template=chat.template,
        sampling_defaults=chat.sampling_defaults,
        fingerprint=fingerprint_of(parts),
        fingerprint_parts=parts,
        vision=vision,
    )
    return chat_model.with_adapter(adapter) if adapter else chat_model
