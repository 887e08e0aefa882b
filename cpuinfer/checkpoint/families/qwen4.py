"""Qwen4: a Qwen3.5 with hyper-connections, sparse attention and, beside experts, n-gram tables."""

from cpuinfer.checkpoint.config.fields import ConfigFields
from cpuinfer.checkpoint.config.model_config import Family, ModelConfig, Multimodal
from cpuinfer.checkpoint.config.moe import with_qwen_experts
from cpuinfer.checkpoint.config.names import TensorName, TensorNames, in_layer
from cpuinfer.checkpoint.families import qwen3_5
from cpuinfer.model.blocks.attention import Attention
from cpuinfer.model.blocks.delta_net import DeltaNet
from cpuinfer.model.blocks.ngrams import NGrams
from cpuinfer.model.blocks.sparse import BUNDLES, Indexer, SparseAttention
from cpuinfer.model.spec import HyperConnections

_READS = {
    **dict.fromkeys(("attention_norm", "mixer_norm"), "layers.{layer}.attn_hyper_connection"),
    "mlp_norm": "layers.{layer}.mlp_hyper_connection",
    "final_norm": "hyper_connection_mixer",
}
_READ_PARTS = {
    "": "hc_norm",
    "_down": "input_mix_weight_down",
    "_up": "input_mix_weight_up",
    "_shares": "block_inject_weight",
}
_INDEX_QK = ("index_q", "index_k")
_NAMES: TensorNames = {
    **qwen3_5.NAMES,
    **{
        norm + part: (TensorName(f"{module}.{name}"),)
        for norm, module in _READS.items()
        for part, name in _READ_PARTS.items()
    },
    **dict.fromkeys(_INDEX_QK, in_layer("self_attn.indexer.index_qk_proj", _INDEX_QK)),
    "index_q_norm": in_layer("self_attn.indexer.q_layernorm"),
    "index_k_norm": in_layer("self_attn.indexer.k_layernorm"),
    "ngram_multipliers": in_layer("ple.ple_embedding.layer_multipliers"),
    "ngram_sizes": in_layer("ple.ple_embedding.ngram_heads_vocab_sizes"),
    "ngram_offsets": in_layer("ple.ple_embedding.ngram_heads_offsets"),
    "ngram_table": in_layer("ple.ple_embedding.ngram_embedding"),
    "ngram_key": in_layer("ple.key_proj"),
    "ngram_value": in_layer("ple.value_proj"),
    "ngram_key_norm": in_layer("ple.norm_key"),
    "ngram_query_norm": in_layer("ple.norm_query"),
    "ngram_value_norm": in_layer("ple.norm_conv"),
    "ngram_convolution": in_layer("ple.conv1d"),
}
_DEFAULTS = qwen3_5.MOE_DEFAULTS | {
    "partial_rotary_factor": 1.0,
    "hc_count": 4,
    "hc_lowrank": 320,
    "indexer_n_heads": 16,
}
_MOE = _DEFAULTS | {
    "indexer_n_heads": 4,
    "num_experts": 512,
    "num_experts_per_tok": 10,
    "ngram_size": 3,
    "heads_per_ngram": 8,
    "ple_conv_kernel_size": 4,
}


def _sparse(config: ConfigFields, attention: Attention) -> SparseAttention:
    assert attention.rope
    config.choice("indexer_kv_heads", 1, default=1)
    bundle = int(config.choice("indexer_compress_ratio", *BUNDLES, default=4))
    heads, budget = config.integer("indexer_n_heads", 4), config.integer("indexer_budget", 2048)
    if budget % bundle:
        raise config.invalid("indexer_budget", f"a multiple of indexer_compress_ratio, {bundle}")
    size = config.integer("indexer_head_dim", 256, minimum=2 * len(attention.rope.frequencies))
    return SparseAttention(attention, Indexer(heads, size, budget, bundle))


def _ngrams(config: ConfigFields) -> NGrams:
    longest, heads = config.integer("ngram_size", minimum=2), config.integer("heads_per_ngram")
    size, rest = divmod(
        config.integer("ple_embed_dim", config.integer("hidden_size")), (longest - 1) * heads
    )
    if rest:
        raise config.invalid("ple_embed_dim", f"a multiple of the {(longest - 1) * heads} heads")
    key = "eos_token_id"
    listed = config.items(key, int) if type(config.get(key)) is list else []
    separator = listed[0] if listed else config.integer(key, minimum=0)
    return NGrams(longest, heads, size, config.integer("ple_conv_kernel_size"), separator)


def _dense(config: ConfigFields, max_len: int | None) -> ModelConfig:
    kinds = ("full_attention", "indexed_attention", "qwen_sparse_attention")
    model = qwen3_5.read_hybrid(config, max_len, *kinds)
    gate = config.choice("output_gate_type", "silu", "sigmoid", default="silu")
    model = model.amend_blocks(DeltaNet, sigmoid_gate=gate == "sigmoid")
    model = model.swap_blocks(Attention, lambda attention: _sparse(config, attention))
    streams = HyperConnections(config.integer("hc_count", minimum=2), config.integer("hc_lowrank"))
    return model.amend(streams=streams)


def _moe(config: ConfigFields, max_len: int | None) -> ModelConfig:
    model = with_qwen_experts(_dense(config, max_len), config)
    layers = list(model.spec.layers)
    for number in set(config.items("ple_layer_ids", int)):
        if not (1 <= number <= len(layers) and isinstance(layers[number - 1][0], DeltaNet)):
            raise config.invalid("ple_layer_ids", "linear_attention layers, counted from 1")
        layers[number - 1] = (_ngrams(config), *layers[number - 1])
    return model.amend(layers=tuple(layers))


FAMILIES = {
    "qwen4_text": Family(_dense, _NAMES, _DEFAULTS, {"qwen4": Multimodal()}),
    "qwen4_moe_text": Family(_moe, _NAMES, _MOE, {"qwen4_moe": Multimodal()}),
    "qwen4_exp_text": Family(_moe, _NAMES, _MOE, {"qwen4_exp": Multimodal()}),
}
