"""The names under which GGUF files keep the tensor of each role."""

from cpuinfer.checkpoint.config.moe import EXPERT_GATE_UP
from cpuinfer.checkpoint.config.names import GATE_UP, QKV, TensorName, TensorNames
from cpuinfer.checkpoint.families.deepseek import LATENT_AND_KEY
from cpuinfer.checkpoint.families.qwen3_5 import BETA_DT, GATED_Q, QKVZ
from cpuinfer.model.blocks.delta_net import DELTA_QKV
from cpuinfer.model.blocks.mamba import MAMBA_INPUTS
from cpuinfer.model.blocks.short_conv import CONV_INPUTS


def _in_block(module: str, fused: tuple[str, ...] = (), **layout: bool) -> tuple[TensorName, ...]:
    return (TensorName("blk.{layer}." + module, fused, (), **layout),)


def _heads(*roles: str, rope_interleaved: bool = False) -> TensorNames:
    return {
        r: _in_block(f"attn_{r}", rope_interleaved=rope_interleaved)
        + _in_block("attn_qkv", QKV, rope_interleaved=rope_interleaved)
        for r in roles
    }


PLAIN: TensorNames = {
    "embedding": (TensorName("token_embd"),),
    "positions": (TensorName("position_embd"),),
    "final_norm": (TensorName("output_norm"), TensorName("token_embd_norm")),
    **dict.fromkeys(("attention_norm", "mixer_norm"), _in_block("attn_norm")),
    **_heads(*QKV),
    **{role: _in_block(f"attn_{role}") for role in ("q_norm", "k_norm", "sinks")},
    "o": _in_block("attn_output"),
    "attention_output_norm": _in_block("post_attention_norm"),
    "mlp_norm": _in_block("ffn_norm"),
    **{role: _in_block(f"ffn_{role}") for role in (*GATE_UP, "down")},
    "mlp_output_norm": _in_block("post_ffw_norm"),
    "router": _in_block("ffn_gate_inp"),
    "router_correction": _in_block("exp_probs_b.bias"),
    **{
        f"expert_{part}": _in_block(f"ffn_{part}_exps", stacked=True)
        + _in_block("ffn_gate_up_exps", EXPERT_GATE_UP, stacked=True)
        for part in GATE_UP
    },
    "expert_down": _in_block("ffn_down_exps", stacked=True),
    **{f"shared_{part}": _in_block(f"ffn_{part}_shexp") for part in (*GATE_UP, "down")},
    "shared_weight": _in_block("ffn_gate_inp_shexp"),
    "convolution": _in_block("ssm_conv1d"),
    "dt_bias": _in_block("ssm_dt.bias"),
    "log_rate": _in_block("ssm_a"),
    "skip": _in_block("ssm_d"),
    "state_norm": _in_block("ssm_norm"),
    "mixer_out": _in_block("ssm_out"),
    **dict.fromkeys(MAMBA_INPUTS, _in_block("ssm_in", MAMBA_INPUTS)),
}
LLAMA: TensorNames = {**PLAIN, **_heads("q", "k", rope_interleaved=True)}
_ONE_MLP_MATRIX = dict.fromkeys(GATE_UP, _in_block("ffn_up", GATE_UP))
PHI3: TensorNames = {**PLAIN, **_ONE_MLP_MATRIX}
GLM4: TensorNames = {**LLAMA, **_ONE_MLP_MATRIX}
POST_NORM: TensorNames = {**PLAIN, "mlp_norm": _in_block("post_attention_norm")}
GPT_OSS: TensorNames = {  # The second names are Ollama's.
    **PLAIN,
    "mlp_norm": _in_block("post_attention_norm") + _in_block("ffn_norm"),
    **{
        f"expert_{part}": _in_block(f"ffn_{part}_exps", stacked=True)
        + _in_block("ffn_gate_up_exps", EXPERT_GATE_UP, stacked=True, by_row=True)
        for part in GATE_UP
    },
}

_ALL_INPUTS = _in_block("attn_qkv_gate", QKVZ) + _in_block("ssm_in", QKVZ, by_head=True)
_BOTH_GATES = _in_block("ssm_beta_alpha", BETA_DT) + _in_block("ssm_ba", BETA_DT, by_head=True)
_KV = ("k", "v")
_GATED_QKV = TensorName("blk.{layer}.attn_qkv", GATED_Q, followed_by=_KV, by_head=True)
QWEN3_5: TensorNames = {
    **POST_NORM,
    **dict.fromkeys(GATED_Q, (*_in_block("attn_q", GATED_Q, by_head=True), _GATED_QKV)),
    **{role: _in_block(f"attn_{role}") + _in_block("attn_qkv", (*GATED_Q, *_KV)) for role in _KV},
    **dict.fromkeys(DELTA_QKV, _in_block("attn_qkv", DELTA_QKV) + _ALL_INPUTS),
    "z": _in_block("attn_gate") + _ALL_INPUTS,
    "beta": _in_block("ssm_beta") + _BOTH_GATES,
    "dt": _in_block("ssm_alpha") + _BOTH_GATES,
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
    **{f"index_{part}": _in_block(f"indexer.{part}_proj") for part in ("q", "k")},
    **{f"index_{part}_norm": _in_block(f"indexer.{part}_norm") for part in ("q", "k")},
    # These three are keys of the metadata.
    "ngram_multipliers": (TensorName("ple.layer_multipliers"),),
    "ngram_sizes": (TensorName("ple.head_vocab_sizes"),),
    "ngram_offsets": (TensorName("ple.head_offsets"),),
    "ngram_table": (TensorName("per_layer_token_embd"),),
    "ngram_key": _in_block("ple_key"),
    "ngram_value": _in_block("ple_value"),
    "ngram_key_norm": _in_block("ple_norm_key"),
    "ngram_query_norm": _in_block("ple_norm_query"),
    "ngram_value_norm": _in_block("ple_norm_conv"),
    "ngram_convolution": _in_block("ple_conv1d"),
}
LFM2: TensorNames = {
    **PLAIN,
    **dict.fromkeys(CONV_INPUTS, _in_block("shortconv.in_proj", CONV_INPUTS)),
    "convolution": _in_block("shortconv.conv"),
    "mixer_out": _in_block("shortconv.out_proj"),
}
LFM3: TensorNames = {
    **LFM2,
    "attention_gate": _in_block("attn_gate"),
    "mixer_output_norm": _in_block("post_attention_norm"),
}
NEMOTRON: TensorNames = {
    **PLAIN,
    "mlp_norm": _in_block("attn_norm"),
    "latent_in": _in_block("ffn_latent_down"),
    "latent_out": _in_block("ffn_latent_up"),
}
DEEPSEEK: TensorNames = {
    **LLAMA,
    "q_latent": _in_block("attn_q_a"),
    "q_latent_norm": _in_block("attn_q_a_norm"),
    "q_up": _in_block("attn_q_b", rope_interleaved=True),
    "latent": _in_block("attn_kv_a_mqa", LATENT_AND_KEY),
    "rope_key": _in_block("attn_kv_a_mqa", LATENT_AND_KEY, rope_interleaved=True),
    "latent_norm": _in_block("attn_kv_a_norm"),
    **{f"{part}_up": _in_block(f"attn_{part}_b") for part in ("k", "v", "kv")},
}
GEMMA4: TensorNames = {
    **PLAIN,
    "layer_scalar": _in_block("layer_output_scale"),
    "inputs_table": (TensorName("per_layer_token_embd"),),
    "inputs_projection": (TensorName("per_layer_model_proj"),),
    "inputs_norm": (TensorName("per_layer_proj_norm"),),
    "input_gate": _in_block("inp_gate"),
    "input_up": _in_block("proj"),
    "input_output_norm": _in_block("post_norm"),
    "dense_output_norm": _in_block("post_ffw_norm_1"),
    "router_norm": _in_block("ffn_gate_inp.scale"),
    "expert_scales": _in_block("ffn_down_exps.scale"),
    "experts_norm": _in_block("pre_ffw_norm_2"),
    "experts_output_norm": _in_block("post_ffw_norm_2"),
}
