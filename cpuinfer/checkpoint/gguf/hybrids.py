"""The metadata of architectures with recurrent layers, under their families' keys."""

from cpuinfer.checkpoint.gguf.config import (
    FULL,
    Config,
    ConfigReader,
    experts,
    ropes_by_kind,
    windows,
)
from cpuinfer.checkpoint.gguf.decoders import granite, qwen_moe


def _mixers(s: ConfigReader, other: str) -> Config:
    """A layer without KV heads has the `other` kind."""
    return {"layer_types": [FULL if n else other for n in s.sizes("attention.head_count_kv")]}


def qwen3_5(s: ConfigReader) -> Config:
    heads, key = s.size("ssm.time_step_rank"), "attention.recurrent_layers"
    listed = s.sizes(key) if s.keys.get(key) else []
    return {
        **qwen_moe(s),
        "layer_types": ["linear_attention" if recurrent else FULL for recurrent in listed],
        "full_attention_interval": s.size("full_attention_interval", 4),
        "linear_conv_kernel_dim": s.size("ssm.conv_kernel"),
        "linear_key_head_dim": s.size("ssm.state_size"),
        "linear_num_key_heads": s.size("ssm.group_count"),
        "linear_num_value_heads": heads,
        "linear_value_head_dim": s.size("ssm.inner_size") / heads,
    }


def qwen4(s: ConfigReader) -> Config:
    config = {
        **qwen3_5(s),
        "output_gate_type": "sigmoid",
        "hc_count": s.size("hyper_connection.count"),
        "hc_lowrank": s.size("hyper_connection.low_rank"),
        "indexer_n_heads": s.size("attention.indexer.head_count"),
        "indexer_head_dim": s.size("attention.indexer.key_length"),
        "indexer_budget": s.size("attention.indexer.top_k"),
        "indexer_compress_ratio": s.size("attention.compress_ratios"),
    }
    if not (layers := s.keys.items("ple.layers", int)):
        return config
    if len(layers) > 1:
        raise s.keys.invalid("ple.layers", "one layer, as the file has one table")
    longest, heads = s.size("ple.ngram_size"), s.size("ple.heads_per_ngram")
    return {
        **config,
        "ple_layer_ids": [layers[0] + 1],
        "ngram_size": longest,
        "heads_per_ngram": heads,
        "ple_embed_dim": (longest - 1) * heads * s.size("embedding_length_per_layer_input"),
        "ple_conv_kernel_size": s.size("ple.conv_kernel"),
        "eos_token_id": s.keys.integer("ple.eos_token_id", minimum=0),
    }


def granite_hybrid(s: ConfigReader) -> Config:
    return {
        **granite(s),
        **_mixers(s, "mamba"),
        "shared_intermediate_size": s.size("expert_shared_feed_forward_length"),
        "position_embedding_type": "rope" if s.keys.flag("rope.scaling.finetuned", True) else None,
        "mamba_expand": s.size("ssm.inner_size") / s.size("embedding_length"),
        "mamba_n_heads": s.size("ssm.time_step_rank"),
        "mamba_n_groups": s.size("ssm.group_count"),
        "mamba_d_state": s.size("ssm.state_size"),
        "mamba_d_conv": s.size("ssm.conv_kernel"),
        "mamba_conv_bias": s.has("ssm_conv1d.bias"),
    }


def nemotron(s: ConfigReader) -> Config:
    other = "moe" if s.size("expert_count", 0) else "mlp"
    sizes = zip(s.sizes("feed_forward_length"), _mixers(s, "mamba")["layer_types"], strict=True)
    heads = s.size("ssm.time_step_rank")
    return {
        **experts(s),
        "layer_types": [other if width else kind for width, kind in sizes],
        **s.given(layer_norm_epsilon="attention.layer_norm_epsilon"),
        **s.given(layer_norm_epsilon="attention.layer_norm_rms_epsilon"),
        "moe_shared_expert_intermediate_size": s.size("expert_shared_feed_forward_length", 0),
        "moe_latent_size": s.size("moe_latent_size", 0),
        "mamba_num_heads": heads,
        "mamba_head_dim": s.size("ssm.inner_size") / heads,
        "n_groups": s.size("ssm.group_count"),
        "ssm_state_size": s.size("ssm.state_size"),
        "conv_kernel": s.size("ssm.conv_kernel"),
        "use_conv_bias": s.has("ssm_conv1d.bias"),
    }


def _lfm(s: ConfigReader) -> Config:
    return {
        **_mixers(s, "conv"),
        "norm_eps": s.keys.number("attention.layer_norm_rms_epsilon"),
        "conv_L_cache": s.size("shortconv.l_cache"),
    }


def lfm2(s: ConfigReader) -> Config:
    s.keys.refuse("attention.sliding_window")
    return {
        **experts(s),
        **_lfm(s),
        "block_auto_adjust_ff_dim": False,
        "num_dense_layers": s.size("leading_dense_block_count", 0),
        "use_expert_bias": s.has("exp_probs_b.bias"),
    }


def lfm3(s: ConfigReader) -> Config:
    config = _lfm(s)
    kinds = zip(config["layer_types"], windows(s, 1)["layer_types"], strict=True)
    return {
        **config,
        "layer_types": [mask if kind == FULL else kind for kind, mask in kinds],
        "rope_parameters": ropes_by_kind(s),
        "use_sandwich_norm": s.has("post_ffw_norm.weight"),
    }
