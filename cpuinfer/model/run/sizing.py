"""The sizes of a runner's buffers and KV pool, from the settings and the memory at hand."""

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from cpuinfer.config import EngineConfig
from cpuinfer.errors import CpuinferError
from cpuinfer.kernels.layout import PAGE_TOKENS, Element

KV_ELEMENTS = {"fp16": Element.FP16, "int8": Element.INT8, "int8-dot": Element.UINT8}

_MOST_ROWS = 1024  # Larger steps are no faster, and stall running streams for longer.
_EXPERT_ROWS = 512  # A step reads nearly every expert, and each gets few of its rows.
_SCALES, _THREADS_A_SCALE = (4, 2, 1), 16  # Of default limits: 8 sequences and 16 tokens a thread.
_SCORED_ROWS = 64  # Logit rows that a step can always hold, for scoring prompts.
_SLOTS, _MORE_SLOTS = 3, 16  # A running sequence has one; the rest hold snapshots and drafts.
_RESERVE = 256 << 20  # For the compiler, the tokenizer and requests in flight.


@dataclass(frozen=True)
class Limits:
    """The batch and context limits that the settings ask for, whatever the memory."""

    max_rows: int  # Tokens in a step.
    max_outputs: int  # Rows of logits in a step.
    max_sequences: int
    context_length: int
    kv_element: Element
    pool_is_fixed: bool = True  # Or else it is sized from the memory.
    image_rows: int = 0  # So many of `max_rows` only let a step finish an image that sees itself.


def with_image_rows(limits: Limits, rows: int) -> Limits:
    return replace(limits, max_rows=limits.max_rows + rows, image_rows=rows)


class Footprint(NamedTuple):
    """The memory that a model takes on one rank, in bytes."""

    weights: int
    buffers: int
    state: Callable[[int, int], int]  # By the pool's pages and recurrent slots.

    def plus(self, other: "Footprint") -> "Footprint":
        """Add a plan that keeps its state in the same pool."""
        return Footprint(self.weights + other.weights, self.buffers + other.buffers, self.state)


class NotEnoughMemoryError(CpuinferError):
    """A model that does not fit. Loading adds the advice, which depends on the model's role."""

    def __init__(self, message: str, *, kv_bytes: int, missing: int) -> None:
        super().__init__(message)
        self.kv_bytes = kv_bytes
        self.missing = missing


def wanted_limits(
    config: EngineConfig, model_context: int, kv_dtype: str, scale: int = 1
) -> Limits:
    sequences, tokens = config.batch_limits(scale)
    rows = min(tokens, max(_MOST_ROWS, 2 * sequences))
    outputs = min(rows, max(sequences, _SCORED_ROWS))
    context = config.max_model_len or model_context
    fixed = bool(config.kv_cache_tokens)
    return Limits(rows, outputs, sequences, context, KV_ELEMENTS[kv_dtype], fixed)


def limits_to_try(
    config: EngineConfig, model_context: int, kv_dtype: str, threads: int, has_experts: bool
) -> list[Limits]:
    """Return limits for the threads of all ranks, largest first. The last need not be roomy."""
    # A draft model is sized later, from what is left.
    most = 1 if config.draft_model else max(threads // _THREADS_A_SCALE, 1)
    scales = [scale for scale in _SCALES if scale <= most]
    wanted = [wanted_limits(config, model_context, kv_dtype, scale) for scale in scales]
    if has_experts and not (config.max_num_batched_tokens or config.draft_model):
        wanted.insert(0, replace(wanted[0], max_rows=max(wanted[0].max_rows, _EXPERT_ROWS)))
    return list(dict.fromkeys(wanted))


def is_roomy(limits: Limits, config: EngineConfig, needs: Footprint, memory: int) -> bool:
    """Whether buffers are small beside what the weights and the whole context or pool leave."""
    state = needs.state(pages_for(config.kv_cache_tokens or limits.context_length), 1)
    # `affordable_pool` gives one context at least two thirds of its memory.
    spare = memory - needs.weights - _RESERVE - state * (1 if limits.pool_is_fixed else 1.5)
    return needs.buffers <= spare / 4


def affordable_pool(
    limits: Limits, config: EngineConfig, needs: Footprint, memory: int
) -> tuple[int, int]:
    """Return the pages and recurrent slots that this rank's memory allows.

    Slots take up to a quarter of the memory left. Pages take half of the rest, or more if one full
    context needs it.
    """
    if config.max_model_len and config.kv_cache_tokens:
        _check_context_fits(config.max_model_len, pages_for(config.kv_cache_tokens) * PAGE_TOKENS)
    work = needs.buffers + _RESERVE
    left = memory - needs.weights - work
    required = pages_for(config.kv_cache_tokens or config.max_model_len or 1)
    kv = needs.state(required, 1)
    if kv > left:
        raise NotEnoughMemoryError(
            f"Not enough memory: {needs.weights + work + kv:,} bytes are needed "
            f"({size_text(needs.weights)} of weights, {size_text(work)} to work in, "
            f"{size_text(kv)} of KV cache) and {max(memory, 0):,} are available",
            kv_bytes=kv,
            missing=kv - left,
        )
    slot = needs.state(0, 1)
    slots = min(_SLOTS * limits.max_sequences + _MORE_SLOTS, 1 + (left - kv) // (4 * slot or 1))
    if config.kv_cache_tokens:
        return required, slots
    left -= slots * slot
    context = pages_for(limits.context_length)
    useful = range(1, limits.max_sequences * context + 1)
    half, most = (
        bisect_right(useful, left * share, key=lambda pages: needs.state(pages, 0))
        for share in (0.5, 0.9)
    )
    return max(required, half, min(context, most)), slots


def _check_context_fits(context: int, pool: int) -> None:
    if context > pool:
        raise CpuinferError(
            f"--max-model-len {context} does not fit in a KV pool of {pool} tokens; "
            "lower it, or raise --kv-cache-tokens."
        )


def size_text(size: int) -> str:
    return f"{size / 1e9:.2f} GB" if size >= 1e9 else f"{size / 1e6:.0f} MB"


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)
