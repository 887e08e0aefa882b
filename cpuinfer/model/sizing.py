"""The sizes of a runner's buffers and KV pool, from the settings and the memory at hand."""

from dataclasses import dataclass, replace

from cpuinfer.config import EngineConfig
from cpuinfer.errors import CpuinferError
from cpuinfer.kernels.layout import PAGE_TOKENS, Element
from cpuinfer.kernels.ops.kv import block_bytes
from cpuinfer.model.shard import Shard
from cpuinfer.model.spec import ModelSpec

KV_ELEMENTS = {"fp16": Element.FP16, "int8": Element.INT8}

_MOST_ROWS = 1024  # Larger steps are no faster, and stall running streams for longer.
_SCORED_ROWS = 64  # Logit rows that a step can always hold, for scoring prompts.
_RESERVE = 256 << 20  # For the compiler, the tokenizer and requests in flight.


@dataclass(frozen=True)
class Limits:
    max_rows: int  # Tokens in a step.
    max_outputs: int  # Rows of logits in a step.
    context_length: int
    pages: int
    kv_element: Element

    def page_bytes(self, spec: ModelSpec, shard: Shard) -> int:
        """Of one layer, on one rank."""
        return len(shard.kv_heads(spec)) * block_bytes(spec.head_size, self.kv_element)

    def kv_bytes(self, spec: ModelSpec, shard: Shard, pages: int) -> int:
        return pages * len(spec.layers) * self.page_bytes(spec, shard)

    def widest_gather(self, spec: ModelSpec, ranks: int) -> int:
        """In floats."""
        widths = (ranks * spec.hidden_size, spec.heads * spec.head_size, _routed(spec)[1])
        return max(self.max_rows * max(widths), self.max_outputs * spec.vocab_size)

    def buffer_bytes(self, spec: ModelSpec, ranks: int) -> int:
        """An upper estimate of the activations of a full step."""
        hidden, inner = _routed(spec)
        row = 4 * (hidden + spec.hidden_size + spec.heads * spec.head_size) + 2 * inner
        gathers = 2 * self.widest_gather(spec, ranks) if ranks > 1 else 0
        return 4 * (self.max_rows * row + 3 * self.max_outputs * spec.vocab_size + gathers)


def _routed(spec: ModelSpec) -> tuple[int, int]:
    """A token's floats on the way into its MLPs, and inside them."""
    chosen = [layer.experts.chosen if layer.experts else 1 for layer in spec.layers]
    inner = (count * layer.mlp_size for count, layer in zip(chosen, spec.layers, strict=True))
    return max(chosen) * spec.hidden_size, max(inner)


def wanted_limits(config: EngineConfig, model_context: int, kv_dtype: str) -> Limits:
    """What the settings ask for, whatever the memory."""
    rows = min(config.max_num_batched_tokens, _MOST_ROWS)
    context = config.max_model_len or model_context
    tokens = config.kv_cache_tokens or config.max_num_seqs * _pages(context) * PAGE_TOKENS
    outputs = min(rows, max(config.max_num_seqs, _SCORED_ROWS))
    return Limits(rows, outputs, context, _pages(tokens), KV_ELEMENTS[kv_dtype])


def affordable_pages(
    limits: Limits, config: EngineConfig, spec: ModelSpec, shard: Shard, weights: int, memory: int
) -> int:
    """This rank's pool: half of the memory left, or more if one full context needs it."""
    fixed = weights + limits.buffer_bytes(spec, shard.ranks) + _RESERVE
    required = limits.pages if config.kv_cache_tokens else _pages(config.max_model_len or 1)
    if fixed + limits.kv_bytes(spec, shard, required) > memory:
        kv = limits.kv_bytes(spec, shard, required)
        flag = "--kv-cache-tokens" if config.kv_cache_tokens else "--max-model-len"
        cure = f"lower {flag}" if fixed < memory else "try --dtype int8 or int4, or more hosts"
        raise CpuinferError(
            f"Not enough memory: {fixed + kv:,} bytes are needed ({size_text(weights)} of weights, "
            f"{size_text(fixed - weights)} to work in, {size_text(kv)} of KV cache) and "
            f"{max(memory, 0):,} are available; {cure}."
        )
    page = limits.kv_bytes(spec, shard, 1)
    fitting = (memory - fixed) // page if page else limits.pages
    pages = max(required, fitting // 2, min(_pages(limits.context_length), fitting * 9 // 10))
    return min(limits.pages, pages) if page else limits.pages


def with_pages(limits: Limits, config: EngineConfig, pages: int) -> Limits:
    """Lower the context to the pool, so that no request can block the queue."""
    tokens = pages * PAGE_TOKENS
    if config.max_model_len and config.max_model_len > tokens:
        raise CpuinferError(
            f"--max-model-len {config.max_model_len} does not fit in a KV pool of {tokens} tokens; "
            "lower it, or raise --kv-cache-tokens."
        )
    return replace(limits, pages=pages, context_length=min(limits.context_length, tokens))


def size_text(size: int) -> str:
    return f"{size / 1e9:.2f} GB" if size >= 1e9 else f"{size / 1e6:.0f} MB"


def _pages(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)
