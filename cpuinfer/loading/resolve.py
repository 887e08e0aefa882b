"""The first stage: from settings to checkpoints, tokenizers and templates.

It downloads what is missing and reads no weights. What it can refuse without the weights, it
refuses before they download.
"""

import os
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from cpuinfer.checkpoint import hub
from cpuinfer.checkpoint.adapters.files import has_adapter
from cpuinfer.checkpoint.config.checkpoint_config import read_config
from cpuinfer.checkpoint.config.generation_config import sampling_defaults
from cpuinfer.checkpoint.encoders.config import is_encoder_only
from cpuinfer.checkpoint.encoders.pipeline import MODULES
from cpuinfer.checkpoint.open import Checkpoint, open_checkpoint
from cpuinfer.config import NEAREST_DTYPES, NEAREST_KV_DTYPES, EngineConfig
from cpuinfer.errors import CpuinferError
from cpuinfer.images.known_answers import check_decoding
from cpuinfer.loading.adapters import NamedAdapter, load_adapter, named_modules, with_base_model
from cpuinfer.loading.agreement import (
    check_agreement,
    check_same_checkpoint,
    first_on_host_goes_first,
)
from cpuinfer.loading.components import Components, beside_main_model, open_components
from cpuinfer.loading.fingerprint import Numerics
from cpuinfer.loading.registry import ENCODER_SETTINGS, Role
from cpuinfer.mpi.world import World
from cpuinfer.settings import flag_of
from cpuinfer.text.chat.template import ChatTemplate, load_template
from cpuinfer.text.tokenizer.encoder_tokenizer import EncoderTokenizer
from cpuinfer.text.tokenizer.tokenizer import Tokenizer, load_tokenizer

# Besides the model and its types, these shape every rank's buffers.
_SHARED_SETTINGS = (
    "max_model_len",
    "max_num_seqs",
    "max_num_batched_tokens",
    "kv_cache_tokens",
    "runner",
    "embedding_model",
    "rerank_model",
    "language_model_only",
    "image_max_tokens",
    "enable_lora",
)


@dataclass(frozen=True)
class ResolvedModel:
    """One model, whose weights are still on disk. `config.model` names it."""

    role: Role
    config: EngineConfig
    checkpoint: Checkpoint
    dtype: str
    kv_cache_dtype: str
    flag: str | None = None  # The flag that names it, unless it is the main model.
    components: Components = field(default_factory=Components)
    experts_on_disk: bool = False

    @property
    def removal(self) -> str | None:
        """How to do without it, unless it is the main model."""
        if self.role == "vision":
            return "serve only text with --language-model-only"
        return f"leave {self.flag} out" if self.flag else None

    @property
    def takes_adapters(self) -> bool:
        return self.role == "generator" and self.config.enable_lora

    def numerics(self, weight_digests: list[str]) -> Numerics:
        return Numerics.of(self.checkpoint, weight_digests, self.dtype, self.kv_cache_dtype)


@dataclass(frozen=True)
class ResolvedModels:
    """The models that all ranks run together."""

    main: ResolvedModel  # The one that `--model` names.
    others: tuple[ResolvedModel, ...] = ()

    @property
    def all(self) -> tuple[ResolvedModel, ...]:
        """The models in the order of building: the main one's KV pool takes the memory left."""
        return (*self.others, self.main)


@dataclass(frozen=True)
class ChatFrontend:
    """What stands between a generator's token ids and the text of its requests and answers."""

    tokenizer: Tokenizer
    template: ChatTemplate
    eos_ids: frozenset[int]
    sampling_defaults: dict[str, Any]


@dataclass
class Frontend:
    """What rank 0 alone reads. On other ranks it is empty."""

    encoder_tokenizers: dict[Role, EncoderTokenizer] = field(default_factory=dict)
    chat: ChatFrontend | None = None
    draft: ResolvedModel | None = None  # It runs on rank 0 alone, and changes no output.
    adapter: NamedAdapter | None = None  # The generator's own.
    lora_modules: dict[str, NamedAdapter] = field(default_factory=dict)


def resolve_models(config: EngineConfig, world: World, quiet: bool) -> ResolvedModels:
    """Collective. Download and open the checkpoints, and check that all ranks have the same."""
    check_agreement(world, {flag_of(name): getattr(config, name) for name in _SHARED_SETTINGS})
    check_agreement(world, {"whether --weight-cache-dir is given": bool(config.weight_cache_dir)})
    named_modules(config)  # It refuses a malformed --lora-modules before anything downloads.
    with first_on_host_goes_first(world):
        folder = _download(config, quiet, check_tokenizer=world.rank == 0)
        if has_adapter(folder):
            config, folder = _find_base(config, folder, quiet)
        models = _add_encoders(_open_main(config, folder), config, quiet)
        models = _add_components(models, quiet)
    models = _agree_on_head(models, world)
    check_agreement(world, {"their number of models": len(models.all)})
    for model in models.all:
        check_agreement(world, {"--dtype": model.dtype, "--kv-cache-dtype": model.kv_cache_dtype})
        check_same_checkpoint(world, model.numerics([]))
    return models


def resolve_frontend(models: ResolvedModels, world: World, quiet: bool) -> Frontend:
    """Read the tokenizers, the chat template and the draft model, on rank 0."""
    frontend = Frontend()
    if world.rank > 0:
        return frontend
    for model in models.all:
        checkpoint = model.checkpoint
        if pooling := checkpoint.pooling_config:
            frontend.encoder_tokenizers[model.role] = EncoderTokenizer(
                checkpoint.folder, pooling.lowercase, checkpoint.spec.vocab_size
            )
        elif model.role == "generator":
            frontend.chat = _read_chat_frontend(model, quiet)
            if model.components.tower:
                check_decoding()
            load = partial(load_adapter, base=checkpoint, config=model.config, quiet=quiet)
            frontend.adapter = load(model.config.lora) if model.config.lora else None
            frontend.lora_modules = {n: load(s) for n, s in named_modules(model.config).items()}
            if not model.components.head:
                frontend.draft = _open_draft(model.config, frontend.chat.tokenizer, quiet)
    return frontend


def _download(config: EngineConfig, quiet: bool, *, check_tokenizer: bool) -> Path:
    """Return the model's folder or GGUF file. Its weights download once all else has passed."""
    found = hub.find(
        config.model,
        revision=config.revision,
        download_dir=config.download_dir,
        quiet=quiet,
        overrides=config.hf_overrides,
    )
    if not isinstance(found, hub.MissingWeights):
        return found
    if check_tokenizer and found.folder and found.vocab_size:
        _open_tokenizer(config, found.folder, found.vocab_size, quiet)
    with found.preview() as headers:
        if headers:
            checkpoint = _open_main(config, headers).main.checkpoint
            if check_tokenizer and headers.is_file():
                _open_tokenizer(config, headers, checkpoint.spec.vocab_size, quiet)
    return found.download()


def _find_base(config: EngineConfig, adapter: Path, quiet: bool) -> tuple[EngineConfig, Path]:
    """Return the settings and the folder of the base of `--model`, which is an adapter."""
    base = with_base_model(config, adapter)
    try:
        return base, _download(base, quiet, check_tokenizer=False)
    except CpuinferError as error:
        cure = f"serve another copy of it with --lora {config.model}"
        raise CpuinferError(f"the adapter's base model: {error}; or {cure}") from None


def _open_main(config: EngineConfig, folder: Path) -> ResolvedModels:
    """Open `--model`. A decoder with sentence-transformers' files may generate and encode."""
    if config.runner != "auto":
        return ResolvedModels(_open(config, folder, encoder=config.runner == "pooling"))
    if not os.path.lexists(folder / "config.json"):
        return ResolvedModels(_open(config, folder, encoder=False))
    encodes = is_encoder_only(read_config(folder, config.hf_overrides))
    if encodes or not os.path.lexists(folder / MODULES):
        return ResolvedModels(_open(config, folder, encoder=encodes))
    try:
        encoder = _open(config, folder, encoder=True)
    except CpuinferError as encoder_error:
        try:
            return ResolvedModels(_open(config, folder, encoder=False))
        except CpuinferError:
            raise encoder_error from None
    try:
        return ResolvedModels(_open(config, folder, encoder=False), (encoder,))
    except CpuinferError:
        return ResolvedModels(encoder)


def _add_encoders(models: ResolvedModels, config: EngineConfig, quiet: bool) -> ResolvedModels:
    """Add the models that `--embedding-model` and `--rerank-model` name."""
    for role, setting in ENCODER_SETTINGS.items():
        name = getattr(config, setting)
        if name is None:
            continue
        noun = "an embedder" if role == "embedder" else "a reranker"
        if any(model.role == role for model in models.all):
            raise CpuinferError(f"{config.model} is {noun} already; leave {flag_of(setting)} out")
        settings = EngineConfig(
            name, download_dir=config.download_dir, dtype=config.retrieval_dtype
        )
        with beside_main_model(flag_of(setting)):
            folder = _download(replace(settings, runner="pooling"), quiet, check_tokenizer=False)
            encoder = replace(_open(settings, folder, encoder=True), flag=flag_of(setting))
        if encoder.role != role:
            raise CpuinferError(f"{flag_of(setting)} needs {noun}, and {name} is not one")
        models = replace(models, others=(encoder, *models.others))
    return models


def _add_components(models: ResolvedModels, quiet: bool) -> ResolvedModels:
    main = models.main
    if main.role != "generator":
        if main.config.enable_lora:
            raise CpuinferError(f"{main.config.model} does not generate, so it takes no adapters")
        return models
    components = open_components(main.config, main.checkpoint, quiet)
    models = replace(models, main=replace(main, components=components))
    if components.tower is None:
        return models
    checkpoint = components.tower.checkpoint
    dtype = "int8" if main.dtype == "int4" else main.dtype
    if main.config.dtype == "auto":
        # A projector in F16 was converted from bf16, which holds its weights too.
        dtype = "w16a16" if checkpoint.folder.is_file() else _auto_dtype(checkpoint, False)
    tower = ResolvedModel("vision", main.config, checkpoint, dtype, "fp16")
    return replace(models, others=(tower, *models.others))


def _agree_on_head(models: ResolvedModels, world: World) -> ResolvedModels:
    """Collective. Drop the draft head unless every rank has the same."""
    components = models.main.components
    head = components.head
    if len(set(world.share(head and (head.spec, head.formats())))) == 1:
        return models
    if head:
        components = components.without_head("not every rank has the same one")
    return replace(models, main=replace(models.main, components=components))


def _open(config: EngineConfig, folder: Path, *, encoder: bool) -> ResolvedModel:
    if encoder:  # Its keys and values last for one layer, so nothing is saved by rounding them.
        config = replace(config, kv_cache_dtype="fp16")
    checkpoint = open_checkpoint(
        folder,
        max_model_len=config.max_model_len,
        quantization=config.quantization,
        overrides=config.hf_overrides,
        encoder=encoder,
        adapter_applied=not encoder and config.lora == str(folder),
    )
    role: Role = "generator"
    if checkpoint.pooling_config:
        role = "reranker" if checkpoint.pooling_config.scores else "embedder"
    dtype = _auto_dtype(checkpoint, encoder) if config.dtype == "auto" else config.dtype
    if dtype in NEAREST_DTYPES:
        dtype = NEAREST_DTYPES[dtype]
        notices = (*checkpoint.notices, f"--dtype {config.dtype} selects {dtype}, the nearest type")
        checkpoint = replace(checkpoint, notices=notices)
    kv_dtype = NEAREST_KV_DTYPES.get(config.kv_cache_dtype, config.kv_cache_dtype)
    return ResolvedModel(role, config, checkpoint, dtype, kv_dtype)


def _auto_dtype(checkpoint: Checkpoint, encoder: bool) -> str:
    if checkpoint.stored_dtype != "bf16":
        return "fp16"
    # w16a16 is faster, but would move the vectors that users' indexes hold.
    return "bf16" if encoder else "w16a16"


def _read_chat_frontend(generator: ResolvedModel, quiet: bool) -> ChatFrontend:
    config, checkpoint = generator.config, generator.checkpoint
    defaults = sampling_defaults(checkpoint.folder, config)
    tokenizer = _open_tokenizer(config, checkpoint.folder, checkpoint.spec.vocab_size, quiet)
    eos_ids = checkpoint.eos_ids
    if tokenizer.eos_id is not None:
        eos_ids |= {tokenizer.eos_id}
    template = load_template(
        tokenizer,
        config.chat_template,
        eos_ids=eos_ids,
        default_kwargs=config.default_chat_template_kwargs,
        reasoning_parser=config.reasoning_parser,
        tool_call_parser=config.tool_call_parser,
    )
    return ChatFrontend(tokenizer, template, eos_ids, defaults)


def _open_tokenizer(config: EngineConfig, folder: Path, vocab_size: int, quiet: bool) -> Tokenizer:
    """Load the tokenizer that `--tokenizer` names, or else the one in the model's `folder`."""
    name = config.tokenizer
    if name is None:
        path = folder
    elif os.path.isfile(os.path.expanduser(name)):
        path = Path(name).expanduser()
    else:
        path = hub.locate(name, download_dir=config.download_dir, weights=False, quiet=quiet)
    return load_tokenizer(path, vocab_size)


def _open_draft(config: EngineConfig, tokenizer: Tokenizer, quiet: bool) -> ResolvedModel | None:
    """Open `--draft-model`, whose vocabulary must be that of the generator's `tokenizer`."""
    name = config.draft_model
    if not name:
        return None
    source = EngineConfig(name, download_dir=config.download_dir, runner="generate")
    with beside_main_model("--draft-model"):
        folder = _download(source, quiet, check_tokenizer=True)
        checkpoint = open_checkpoint(folder)
        draft_tokenizer = load_tokenizer(folder, checkpoint.spec.vocab_size)
    if not _same_vocabulary(draft_tokenizer, tokenizer):
        raise CpuinferError(f"--draft-model {name} has another vocabulary than {config.model}")
    sizes = replace(config, model=name, max_model_len=None, kv_cache_tokens=None)
    return ResolvedModel("draft", sizes, checkpoint, "int8", "fp16", "--draft-model")


def _same_vocabulary(draft: Tokenizer, target: Tokenizer) -> bool:
    shared = min(draft.vocab_size, target.vocab_size)
    sample = range(0, shared, 1 + shared // 2000)
    # Sister models often name their special tokens differently, which only costs a few drafts.
    ids = [token for token in sample if token not in draft.special_ids]
    different = sum(draft.token_bytes(token) != target.token_bytes(token) for token in ids)
    return different <= len(ids) / 20
