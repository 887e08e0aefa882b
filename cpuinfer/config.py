"""The settings of loading and of inference, for the command line, the Python API and the docs."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

from cpuinfer.errors import CpuinferError
from cpuinfer.settings import Settings, parse_count, setting

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"

# xFasterTransformer's other types. A pair is one for prompts and one for answers.
NEAREST_DTYPES = {
    "nf4": "int4",
    "bf16_fp16": "w16a16",
    "bf16_int8": "int8",
    **dict.fromkeys(("bf16_w8a8", "w8a8_int8"), "w8a8"),
    **dict.fromkeys(("bf16_int4", "bf16_nf4", "w8a8_int4", "w8a8_nf4"), "int4"),
}
NEAREST_KV_DTYPES = {"bf16": "fp16", "fp8": "int8"}  # For vLLM's other types of KV cache.

_DTYPES = ("auto", "fp16", "bf16", "w16a16", "int8", "w8a8", "int4")
_DTYPE_ALIASES = {"float16": "fp16", "half": "fp16", "bfloat16": "bf16"}


class BatchLimits(NamedTuple):
    sequences: int
    tokens: int


@dataclass(frozen=True)
class LoadConfig(Settings):
    """Which checkpoint to load, how to read its text, and in what types to hold it."""

    model: str = setting(DEFAULT_MODEL, "A Hugging Face name, a folder or a GGUF file.")
    tokenizer: str | None = setting(
        None, "A tokenizer file, folder or Hugging Face name. Default: the model's."
    )
    revision: str | None = setting(None, "The model's branch, tag or commit on Hugging Face.")
    hf_overrides: dict[str, Any] | None = setting(
        None, "Values that replace those in the model's config.json."
    )
    download_dir: str | None = setting(
        None, "Where downloads are kept. Default: Hugging Face's cache."
    )
    chat_template: str | None = setting(
        None, "A Jinja chat template, as a file or as text. Default: the model's."
    )
    default_chat_template_kwargs: dict[str, Any] | None = setting(
        None, "Variables for the chat template, as JSON; a request's own win."
    )
    reasoning_parser: str | None = setting(
        None,
        "How the model marks its reasoning, by vLLM's name. Default: as its template does.",
    )
    tool_call_parser: str | None = setting(
        None, "How the model writes calls, by vLLM's name. Default: as its template does."
    )
    generation_config: str = setting(
        "auto",
        "The generation_config.json that gives sampling defaults: auto for the model's, "
        "a file or folder, or vllm for none.",
    )
    override_generation_config: dict[str, Any] | None = setting(
        None, 'Sampling defaults as JSON, such as {"temperature": 0.6}.'
    )
    dtype: str = setting(
        "auto",
        "How weights are held. auto is w16a16 for a bf16 checkpoint that generates, bf16 for one "
        "that embeds or reranks, and fp16 for fp16 and fp32. "
        "xFasterTransformer's other names select the nearest type.",
        choices=(*_DTYPES, *NEAREST_DTYPES),
        hidden_choices=tuple(NEAREST_DTYPES),
        aliases=_DTYPE_ALIASES,
    )
    kv_cache_dtype: str = setting(
        "fp16",
        "How keys and values are held. int8-dot also attends in integers, which is faster on long "
        "prompts. bf16 selects fp16, and fp8 selects int8.",
        choices=("fp16", "int8", "int8-dot", "bf16", "fp8"),
        aliases={
            "bfloat16": "bf16",
            **dict.fromkeys(("auto", "float16", "half"), "fp16"),
            **dict.fromkeys(("fp8_e4m3", "fp8_e5m2"), "fp8"),
        },
    )
    quantization: str | None = setting(
        None, "The scheme of a quantised checkpoint. It is detected; this only checks it."
    )
    language_model_only: bool = setting(
        False, "Serve only text: load and download no vision tower."
    )
    mmproj: str | None = setting(
        None, "A GGUF model's vision projector. Default: the one beside the model."
    )
    image_max_tokens: int | None = setting(
        None,
        "The most tokens that an image becomes; fewer are faster. "
        "Default: the model's, but at most 4096. Gemma 3 and Llama 3.2 Vision ignore it.",
        minimum=1,
        parse=parse_count,
    )
    allowed_media_domains: tuple[str, ...] = setting(
        (), "Hosts from which images may be downloaded. Default: none; images come inline."
    )
    lora: str | None = setting(
        None, "A LoRA adapter for the model itself: PEFT's folder or name, or a GGUF file."
    )
    lora_modules: tuple[str, ...] = setting(
        (), "Adapters to serve beside the model, each as NAME=PATH. A request's model picks one."
    )
    enable_lora: bool = setting(
        False, "Allow LoRA adapters. --lora, --lora-modules and --lora-dir imply it."
    )
    weight_cache_dir: str | None = setting(
        None,
        "A folder for packed weights, which later starts map. "
        "Experts that do not fit in memory stay there.",
    )


@dataclass(frozen=True)
class SchedulerConfig(Settings):
    """How a loaded generator batches, caches and speculates."""

    max_model_len: int | None = setting(
        None,
        "The longest prompt plus answer, in tokens, such as 4096, 32k or 32K. "
        "Default, and auto or -1: the model's, or what fits in memory.",
        aliases={"auto": None, "-1": None},
        minimum=2,
        parse=parse_count,
    )
    max_num_seqs: int | None = setting(
        None, "The most sequences that run at once. Default: 128 to 512, by the machine.", minimum=1
    )
    max_num_batched_tokens: int | None = setting(
        None,
        "The most tokens in a step. Default: 256 to 1024, by the machine, "
        "and at least twice --max-num-seqs.",
        minimum=1,
        parse=parse_count,
    )
    kv_cache_tokens: int | None = setting(
        None,
        "The KV pool's size in tokens. Default: from free memory, touched only as used.",
        minimum=1,
        parse=parse_count,
    )
    enable_prefix_caching: bool = setting(True, "Reuse the KV pages of equal prompt prefixes.")
    kv_cache_dir: str | None = setting(
        None, "A folder that keeps the prefix cache across restarts. It reveals what users asked."
    )
    kv_cache_dir_size: int = setting(
        16 * 2**30,
        "The most bytes in --kv-cache-dir, such as 500M or 64G.",
        minimum=1,
        parse=parse_count,
    )
    speculate: str = setting(
        "auto",
        "Guess tokens ahead, and verify them; it changes no bit. ngram guesses from a sequence's "
        "own text, and auto also from the model's draft head, if it has one.",
        choices=("auto", "ngram", "off"),
    )

    def batch_limits(self, scale: int = 1) -> BatchLimits:
        """Return the limits of a step. Those not given are `scale` times a small machine's."""
        sequences = self.max_num_seqs or 128 * scale
        tokens = self.max_num_batched_tokens or max(256 * scale, 2 * sequences)
        return BatchLimits(sequences, tokens)


@dataclass(frozen=True)
class EngineConfig(SchedulerConfig, LoadConfig):
    """All settings of a job: its main model's, the models beside that, and its threads."""

    draft_model: str | None = setting(
        None, "For speculative decoding: a small model with the same vocabulary, or a draft head."
    )
    embedding_model: str | None = setting(None, "An embedder to serve beside the main model.")
    rerank_model: str | None = setting(None, "A reranker to serve beside the main model.")
    retrieval_dtype: str = setting(
        "auto",
        "--dtype for --embedding-model and --rerank-model.",
        choices=_DTYPES,
        aliases=_DTYPE_ALIASES,
    )
    auto_truncate: bool = setting(
        False, "Cut a text to an embedder's or reranker's limit, instead of refusing it."
    )
    runner: str = setting(
        "auto",
        "Whether the main model generates, or embeds or reranks. auto is all that it is made for.",
        choices=("auto", "generate", "pooling"),
    )
    threads: int | None = setting(
        None, "Threads per rank. Default: one per physical core that the rank has.", minimum=1
    )
    seed: int | None = setting(
        None, "Seeds the generator that draws seeds for requests that bring none."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.draft_model is not None and self.speculate == "off":
            raise CpuinferError("--draft-model cannot be combined with --speculate off")
        if self.lora or self.lora_modules:
            object.__setattr__(self, "enable_lora", True)
        if self.mmproj and self.language_model_only:
            raise CpuinferError("--mmproj cannot be combined with --language-model-only")
        if self.kv_cache_dir and not self.enable_prefix_caching:
            raise CpuinferError("--kv-cache-dir cannot be combined with --no-enable-prefix-caching")

    def generator_only(self) -> Self:
        """Return these settings for a job that serves no embedder and no reranker."""
        return replace(self, runner="generate", embedding_model=None, rerank_model=None)
