"""The routes that describe the server: /v1/models, llama.cpp's /props, and /version."""

from importlib import metadata

from cpuinfer.loading.registry import ChatModel
from cpuinfer.retrieval.encoder import Encoder
from cpuinfer.server.apis.context import Context
from cpuinfer.server.apis.openai import OPENAI
from cpuinfer.server.apis.route import Route
from cpuinfer.server.wire import Json
from cpuinfer.text.infill import find_infill_template

RELEASE = metadata.version("cpuinfer")


def routes() -> list[Route]:
    return [
        Route("GET", "/v1/models", models, OPENAI),
        Route("GET", "/v1/models/{name:path}", model, OPENAI),
        Route("GET", "/props", props, OPENAI),
        Route("GET", "/version", version, OPENAI),
    ]


def models(context: Context) -> Json:
    """The served models, under each of their names."""
    return {"object": "list", "data": [model(context, n) for n in context.served()]}


def model(context: Context, name: str) -> Json:
    """A served model, under one of its names."""
    adapted = context.models.adapters.get(name)
    found = adapted or context.pick(name, [context.models.main, *context.models.encoders])
    root = found.name if isinstance(found, Encoder) else context.config.model
    sees = isinstance(found, ChatModel) and found.vision
    return {
        "id": name,
        "object": "model",
        "created": context.started_at,
        "owned_by": "cpuinfer",
        "root": adapted.adapter.source if adapted and adapted.adapter else root,
        "parent": context.model_name if adapted else None,
        "max_model_len": found.runner.context_length,
        "meta": {
            "n_ctx": found.runner.context_length,
            "n_ctx_train": found.checkpoint.context_length,
        },
        "architecture": {"input_modalities": ["text", "image"] if sees else ["text"]},
        "capabilities": _capabilities(found),
    }


def props(context: Context) -> Json:
    """The main model's context and abilities, as llama.cpp's server gives them."""
    main = context.models.main
    generator = context.models.generator
    capabilities = _capabilities(main)
    named = generator.tokenizer.named if generator else {}
    return {
        "default_generation_settings": {
            "n_ctx": main.runner.context_length,
            "params": generator.sampling_defaults if generator else {},
        },
        "total_slots": context.max_sequences,
        "model_alias": context.model_name,
        "model_path": context.config.model,
        "modalities": {"vision": context.takes_images, "video": False, "audio": False},
        "chat_template": (generator and generator.template.source) or "",
        # These tell what a request may hold. Where the template lacks a form, it is fitted.
        "chat_template_caps": {
            "supports_system_role": "chat" in capabilities,
            "supports_string_content": "chat" in capabilities,
            "supports_typed_content": "chat" in capabilities,
            "supports_tools": "tools" in capabilities,
            "supports_tool_calls": "tools" in capabilities,
            "supports_parallel_tool_calls": "tools" in capabilities,
            "supports_reasoning_effort": "thinking" in capabilities,
        },
        "bos_token": named.get("bos_token", ""),
        "eos_token": named.get("eos_token", ""),
        "build_info": f"cpuinfer {RELEASE}",
    }


def version(context: Context) -> Json:
    """cpuinfer's version."""
    return {"version": RELEASE}


def _capabilities(served: ChatModel | Encoder) -> list[str]:
    if isinstance(served, Encoder):
        return ["rerank" if served.role == "reranker" else "embedding"]
    capabilities = ["completion"]
    if served.template.source:
        capabilities += ["chat", "tools"]
        if served.template.output_format.reasoning:
            capabilities.append("thinking")
        if served.vision:
            capabilities += ["vision", "multimodal"]  # Ollama's word, and llama.cpp's.
    if find_infill_template(served.tokenizer):
        capabilities.append("insert")
    return capabilities
