"""Where GGUF files keep the tensor of each role."""

from cpuinfer.checkpoint.config.moe import EXPERT_GATE_UP
from cpuinfer.checkpoint.config.names import GATE_UP, QKV, TensorName, TensorNames
from cpuinfer.checkpoint.families.deepseek import LATENT_AND_KEY
from cpuinfer.checkpoint.families.qwen3_5 import BETA_DT, GATED_Q, QKVZ
from cpuinfer.model.blocks.delta_net import DELTA_QKV
from cpuinfer.model.blocks.mamba import MAMBA_INPUTS
from cpuinfer.model.blocks.short_conv import CONV_INPUTS


def _at(module: str, fused: tuple[str, ...] = (), **layout: bool) -> tuple[TensorName, ...]:
    return (TensorName("blk.{layer}." + module, fused, **layout),)


def _heads(*roles: str, rope_interleaved: bool = False) -> TensorNames:
    return {
        r: _at(f"attn_{r}", rope_interleaved=rope_interleaved)
        + _at("attn_qkv", QKV, rope_interleaved=rope_interleaved)
        for r in roles
    }


PLAIN: TensorNames = {
    "embedding": (TensorName("token_embd"),),
    "positions": (TensorName("position_embd"),),
    "final_norm": (TensorName("output_norm"), TensorName("token_embd_norm")),
    **dict.fromkeys(("attention_norm", "mixer_norm"), _at("attn_norm")),
    **_heads(*QKV),
    **{role: _at(f"attn_{role}") for role in ("q_norm", "k_norm", "sinks")},
    "o": _at("attn_output"),
    "attention_output_norm": _at("post_attention_norm"),
    "mlp_norm": _at("ffn_norm"),
    **{role: _at(f"ffn_{role}") for role in (*GATE_UP, "down")},
    "mlp_output_norm": _at("post_ffw_norm"),
    "router": _at("ffn_gate_inp"),
    "router_correction": _at("exp_probs_b.bias"),
    **{
        f"expert_{part}": _at(f"ffn_{part}_exps", stacked=True)
        + _at("ffn_gate_up_exps", EXPERT_GATE_UP, stacked=True)
        for part in GATE_UP
    },
    "expert_down": _at("ffn_down_exps", stacked=True),
    **{f"shared_{part}": _at(f"ffn_{part}_shexp") for part in (*GATE_UP, "down")},
    "shared_weight": _at("ffn_gate_inp_shexp"),
    "convolution": _at("ssm_conv1d"),
    "dt_bias": _at("ssm_dt.bias"),
    "log_rate": _at("ssm_a"),
    "skip": _at("ssm_d"),
    "state_norm": _at("ssm_norm"),
    "mixer_out": _at("ssm_out"),
    **dict.fromkeys(MAMBA_INPUTS, _at("ssm_in", MAMBA_INPUTS)),
}
PAIRED: TensorNames = {**PLAIN, **_heads("q", "k", rope_interleaved=True)}
_ONE_MLP_MATRIX = dict.fromkeys(GATE_UP, _at("ffn_up", GATE_UP))
PHI3: TensorNames = {**PLAIN, **_ONE_MLP_MATRIX}
GLM4: TensorNames = {**PAIRED, **_ONE_MLP_MATRIX}
POST_NORM: TensorNames = {**PLAIN, "mlp_norm": _at("post_attention_norm")}

_ALL_INPUTS = _at("attn_qkv_gate", QKVZ) + _at("ssm_in", QKVZ, by_head=True)
_BOTH_GATES = _at("ssm_beta_alpha", BETA_DT) + _at("ssm_ba", BETA_DT, by_head=True)
QWEN3_5: TensorNames = {
    **POST_NORM,
    **dict.fromkeys(GATED_Q, _at("attn_q", GATED_Q, by_head=True)),
    **dict.fromkeys(DELTA_QKV, _at("attn_qkv", DELTA_QKV) + _ALL_INPUTS),
    "z": _at("attn_gate") + _ALL_INPUTS,
    "beta": _at("ssm_beta") + _BOTH_GATES,
    "dt": _at("ssm_alpha") + _BOTH_GATES,
}


def _stream_read(norm: str, module: str) -> TensorNames:
    both = TensorName(f"{module}_down_inject", (f"{norm}_down", f"{norm}_shares"))
    return {
        norm: (TensorName(f"{module}_norm"),),
        f"{norm}_down": (TensorName(f"{module}_down"), both),
        f"{norm}_shares": (TensorName(f"{module}_inject"), both),
        f"{norm}_up": (TensorName(f"{module}_up"),),
    }


QWEN4: TensorNames = {
    **QWEN3_5,
    **_stream_read("attention_norm", "blk.{layer}.hc_attn"),
    **_stream_read("mixer_norm", "blk.{layer}.hc_attn"),
    **_stream_read("mlp_norm", "blk.{layer}.hc_ffn"),
    **_stream_read("final_norm", "output_hc"),
    **{f"index_{part}": _at(f"indexer.{part}_proj") for part in ("q", "k")},
    **{f"index_{part}_norm": _at(f"indexer.{part}_norm") for part in ("q", "k")},
    # These three are keys of the metadata.
    "ngram_multipliers": (TensorName("ple.layer_multipliers"),),
    "ngram_sizes": (TensorName("ple.head_vocab_sizes"),),
    "ngram_offsets": (TensorName("ple.head_offsets"),),
    "ngram_table": (TensorName("per_layer_token_embd"),),
    "ngram_key": _at("ple_key"),
    "ngram_value": _at("ple_value"),
    "ngram_key_norm": _at("ple_norm_key"),
    "ngram_query_norm": _at("ple_norm_query"),
    "ngram_value_norm": _at("ple_norm_conv"),
    "ngram_convolution": _at("ple_conv1d"),
}
LFM2: TensorNames = {
    **PLAIN,
    **dict.fromkeys(CONV_INPUTS, _at("shortconv.in_proj", CONV_INPUTS)),
    "convolution": _at("shortconv.conv"),
    "mixer_out": _at("shortconv.out_proj"),
}
LFM3: TensorNames = {
    **LFM2,
    "attention_gate": _at("attn_gate"),
    "mixer_output_norm": _at("post_attention_norm"),
}
NEMOTRON: TensorNames = {
    **PLAIN,
    "mlp_norm": _at("attn_norm"),
    "latent_in": _at("ffn_latent_down"),
    "latent_out": _at("ffn_latent_up"),
}
DEEPSEEK: TensorNames = {
    **PAIRED,
    "q_latent": _at("attn_q_a"),
    "q_latent_norm": _at("attn_q_a_norm"),
    "q_up": _at("attn_q_b", rope_interleaved=True),
    "latent": _at("attn_kv_a_mqa", LATENT_AND_KEY),
    "rope_key": _at("attn_kv_a_mqa", LATENT_AND_KEY, rope_interleaved=True),
    "latent_norm": _at("attn_kv_a_norm"),
    **{f"{part}_up": _at(f"attn_{part}_b") for part in ("k", "v", "kv")},
}
GEMMA4: TensorNames = {
    **PLAIN,
    "layer_scalar": _at("layer_output_scale"),
    "inputs_table": (TensorName("per_layer_token_embd"),),
    "inputs_projection": (TensorName("per_layer_model_proj"),),
    "inputs_norm": (TensorName("per_layer_proj_norm"),),
    "input_gate": _at("inp_gate"),
    "input_up": _at("proj"),
    "input_output_norm": _at("post_norm"),
    "dense_output_norm": _at("post_ffw_norm_1"),
    "router_norm": _at("ffn_gate_inp.scale"),
    "expert_scales": _at("ffn_down_exps.scale"),
    "experts_norm": _at("pre_ffw_norm_2"),
    "experts_output_norm": _at("post_ffw_norm_2"),
}
