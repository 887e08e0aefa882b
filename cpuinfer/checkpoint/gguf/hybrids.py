"""Translates the metadata of architectures with recurrent layers into their families' keys."""

from cpuinfer.checkpoint.gguf.config import (
    FULL,
    Config,
    ConfigReader,
    experts,
    rope_by_layer_type,
    windows,
)
from cpuinfer.checkpoint.gguf.decoders import granite, qwen_moe


def _mixers(gguf: ConfigReader, other: str) -> Config:
    """Gives `layer_types`, in which a layer without KV heads has the `other` type."""
    return {"layer_types": [FULL if n else other for n in gguf.sizes("attention.head_count_kv")]}


def qwen3_5(gguf: ConfigReader) -> Config:
    heads = gguf.size("ssm.time_step_rank")
    key = "attention.recurrent_layers"
    listed = gguf.sizes(key) if gguf.keys.get(key) else []
    return {
        **qwen_moe(gguf),
        "layer_types": ["linear_attention" if recurrent else FULL for recurrent in listed],
        "full_attention_interval": gguf.size("full_attention_interval", 4),
        "linear_conv_kernel_dim": gguf.size("ssm.conv_kernel"),
        "linear_key_head_dim": gguf.size("ssm.state_size"),
        "linear_num_key_heads": gguf.size("ssm.group_count"),
        "linear_num_value_heads": heads,
        "linear_value_head_dim": gguf.size("ssm.inner_size") / heads,
    }


def qwen4(gguf: ConfigReader) -> Config:
    config = {
        **qwen3_5(gguf),
        "output_gate_type": "sigmoid",
        "hc_count": gguf.size("hyper_connection.count"),
        "hc_lowrank": gguf.size("hyper_connection.low_rank"),
        "indexer_n_heads": gguf.size("attention.indexer.head_count"),
        "indexer_head_dim": gguf.size("attention.indexer.key_length"),
        "indexer_budget": gguf.size("attention.indexer.top_k"),
        "indexer_compress_ratio": gguf.size("attention.compress_ratios"),
    }
    if not (layers := gguf.keys.items("ple.layers", int)):
        return config
    if len(layers) > 1:
        raise gguf.keys.invalid("ple.layers", "one layer, as the file has one table")
    longest, heads = gguf.size("ple.ngram_size"), gguf.size("ple.heads_per_ngram")
    return {
        **config,
        "ple_layer_ids": [layers[0] + 1],
        "ngram_size": longest,
        "heads_per_ngram": heads,
        "ple_embed_dim": (longest - 1) * heads * gguf.size("embedding_length_per_layer_input"),
        "ple_conv_kernel_size": gguf.size("ple.conv_kernel"),
        "eos_token_id": gguf.keys.integer("ple.eos_token_id", minimum=0),
    }


def granite_hybrid(gguf: ConfigReader) -> Config:
    return {
        **granite(gguf),
        **_mixers(gguf, "mamba"),
        "shared_intermediate_size": gguf.size("expert_shared_feed_forward_length"),
        "position_embedding_type": "rope"
        if gguf.keys.flag("rope.scaling.finetuned", True)
        else None,
        "mamba_expand": gguf.size("ssm.inner_size") / gguf.size("embedding_length"),
        "mamba_n_heads": gguf.size("ssm.time_step_rank"),
        "mamba_n_groups": gguf.size("ssm.group_count"),
        "mamba_d_state": gguf.size("ssm.state_size"),
        "mamba_d_conv": gguf.size("ssm.conv_kernel"),
        "mamba_conv_bias": gguf.has("ssm_conv1d.bias"),
    }


def nemotron(gguf: ConfigReader) -> Config:
    other = "moe" if gguf.size("expert_count", 0) else "mlp"
    sizes = zip(
        gguf.sizes("feed_forward_length"), _mixers(gguf, "mamba")["layer_types"], strict=True
    )
    heads = gguf.size("ssm.time_step_rank")
    return {
        **experts(gguf),
        "layer_types": [other if width else kind for width, kind in sizes],
        **gguf.given(layer_norm_epsilon="attention.layer_norm_epsilon"),
        **gguf.given(layer_norm_epsilon="attention.layer_norm_rms_epsilon"),
        "moe_shared_expert_intermediate_size": gguf.size("expert_shared_feed_forward_length", 0),
        "moe_latent_size": gguf.size("moe_latent_size", gguf.outputs("ffn_latent_down.weight")),
        "mamba_num_heads": heads,
        "mamba_head_dim": gguf.size("ssm.inner_size") / heads,
        "n_groups": gguf.size("ssm.group_count"),
        "ssm_state_size": gguf.size("ssm.state_size"),
        "conv_kernel": gguf.size("ssm.conv_kernel"),
        "use_conv_bias": gguf.has("ssm_conv1d.bias"),
    }


def _lfm(gguf: ConfigReader) -> Config:
    return {
        **_mixers(gguf, "conv"),
        "norm_eps": gguf.keys.number("attention.layer_norm_rms_epsilon"),
        "conv_L_cache": gguf.size("shortconv.l_cache"),
    }


def lfm2(gguf: ConfigReader) -> Config:
    gguf.keys.refuse("attention.sliding_window")
    return {
        **experts(gguf),
        **_lfm(gguf),
        "block_auto_adjust_ff_dim": False,
        # Ollama's files give the size before it was adjusted.
        "block_ff_dim": gguf.outputs("ffn_gate.weight") or None,
        "num_dense_layers": gguf.size("leading_dense_block_count", 0),
        "use_expert_bias": gguf.has("exp_probs_b.bias"),
    }


def lfm3(gguf: ConfigReader) -> Config:
    config = _lfm(gguf)
    kinds = zip(config["layer_types"], windows(gguf, 1)["layer_types"], strict=True)
    return {
        **config,
        "layer_types": [mask if kind == FULL else kind for kind, mask in kinds],
        "rope_parameters": rope_by_layer_type(gguf),
        "use_sandwich_norm": gguf.has("post_ffw_norm.weight"),
    }
