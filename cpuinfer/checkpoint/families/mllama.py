"""Llama 3.2 Vision: a Llama with further layers that attend to images, and that text skips."""

from dataclasses import replace

from cpuinfer.checkpoint.config.fields import ConfigFields
from cpuinfer.checkpoint.config.model_config import Family, ModelConfig, Multimodal, read_decoder
from cpuinfer.checkpoint.config.names import QKV, TensorName, in_layer
from cpuinfer.checkpoint.families import llama
from cpuinfer.model.blocks.attention import Attention
from cpuinfer.model.blocks.cross import AfterImages, CrossAttention, Gated
from cpuinfer.model.spec import Layer

_EMBEDDINGS = ("embedding", "spare_tokens")
_MODULES = {**{r: f"{r}_proj" for r in (*QKV, "o")}, "q_norm": "q_norm", "k_norm": "k_norm"}
_NAMES = {
    **llama.NAMES,
    **dict.fromkeys(_EMBEDDINGS, (TensorName("embed_tokens", _EMBEDDINGS),)),
    **{r: llama.NAMES[r] + in_layer(f"cross_attn.{module}") for r, module in _MODULES.items()},
    "attention_weight": in_layer("cross_attn_attn_gate"),
    "mlp_weight": in_layer("cross_attn_mlp_gate"),
}
_DEFAULTS = llama.DEFAULTS | {
    "vocab_size": 128256,
    "intermediate_size": 14336,
    "num_hidden_layers": 40,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500000.0,
    "eos_token_id": 128001,
    "cross_attention_layers": [3, 8, 13, 18, 23, 28, 33, 38],
}


def _read(config: ConfigFields, max_len: int | None) -> ModelConfig:
    model = read_decoder(config, max_len)
    layers, crossing = model.spec.layers, config.items("cross_attention_layers", int)
    if len(layers) - 1 in crossing:
        raise config.invalid("cross_attention_layers", "layers before the last")
    layers = tuple(_cross(each) if i in crossing else each for i, each in enumerate(layers))
    return model.amend(layers=layers, spare_tokens=8)


def _cross(layer: Layer) -> Layer:
    attention, mlp = layer
    assert isinstance(attention, Attention)
    cross = CrossAttention(replace(attention, rope=None, head_norms=True))
    return (AfterImages((Gated(cross, "attention_weight"), Gated(mlp, "mlp_weight"))),)


FAMILIES = {"mllama_text_model": Family(_read, _NAMES, _DEFAULTS, {"mllama": Multimodal()})}
