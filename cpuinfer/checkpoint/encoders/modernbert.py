"""ModernBERT: a pre-norm encoder with RoPE and a gated MLP, whose layers mostly have a window."""

from dataclasses import replace

from cpuinfer.checkpoint.config.fields import ConfigFields
from cpuinfer.checkpoint.config.model_config import (
    Family,
    ModelConfig,
    layer_types,
    read_activation,
    read_attention,
    read_layer_count,
)
from cpuinfer.checkpoint.config.names import GATE_UP, QKV, TensorName, TensorNames, in_layer
from cpuinfer.checkpoint.encoders.bert import is_reranker
from cpuinfer.model.blocks.attention import Attention
from cpuinfer.model.blocks.mlp import Mlp
from cpuinfer.model.blocks.norms import NoPreNorm, Normalize
from cpuinfer.model.blocks.pooling import Dense
from cpuinfer.model.encoder import EncoderSpec

_NAMES: TensorNames = {
    "embedding": (TensorName("embeddings.tok_embeddings"),),
    "embedding_norm": (TensorName("embeddings.norm"),),
    "attention_norm": in_layer("attn_norm"),
    **dict.fromkeys(QKV, in_layer("attn.Wqkv", QKV)),
    "o": in_layer("attn.Wo"),
    "mlp_norm": in_layer("mlp_norm"),
    **dict.fromkeys(GATE_UP, in_layer("mlp.Wi", GATE_UP)),
    "down": in_layer("mlp.Wo"),
    "final_norm": (TensorName("final_norm"),),
    "pooler": (TensorName("head.dense", outside=True),),
    "pooler_norm": (TensorName("head.norm", outside=True),),
    "score": (TensorName("classifier", outside=True),),
}
_DEFAULTS = {
    "vocab_size": 50368,
    "hidden_size": 768,
    "intermediate_size": 1152,
    "num_hidden_layers": 22,
    "num_attention_heads": 12,
    "hidden_activation": "gelu",
    "max_position_embeddings": 8192,
    "norm_eps": 1e-5,
    "local_attention": 128,
    "global_attn_every_n_layers": 3,
    "global_rope_theta": 160000.0,
    "local_rope_theta": 10000.0,
    "classifier_pooling": "cls",
    "classifier_activation": "gelu",
}


def _attention(
    config: ConfigFields, max_len: int | None, kind: str, theta: str, window: int
) -> Attention:
    rope = (
        config.section("rope_parameters")
        .section(kind)
        .with_defaults({"rope_theta": config.get(theta)})
    )
    bias = config.flag("attention_bias")
    attention = read_attention(config, max_len, rope)
    return replace(attention, bidirectional=True, window=window, qkv_bias=bias, output_bias=bias)


def _read(config: ConfigFields, max_len: int | None) -> ModelConfig:
    config.refuse("rope_scaling")
    count = read_layer_count(config, "num_hidden_layers")
    hidden = config.integer("hidden_size")
    window = config.integer("local_attention") // 2 + 1
    full = _attention(config, max_len, "full_attention", "global_rope_theta", 0)
    local = _attention(config, max_len, "sliding_attention", "local_rope_theta", window)
    period = config.integer("global_attn_every_n_layers")
    kinds = layer_types(config, count, "full_attention", "sliding_attention")
    sliding = [kind == "sliding_attention" for kind in kinds]
    sliding = sliding or [layer % period > 0 for layer in range(count)]
    first, *others = (local if slides else full for slides in sliding)
    activation = read_activation(config, "hidden_activation")
    mlp = Mlp(config.integer("intermediate_size"), activation, bias=config.flag("mlp_bias"))
    spec = EncoderSpec(
        vocab_size=config.integer("vocab_size"),
        hidden_size=hidden,
        layers=(
            (Normalize("embedding_norm"), NoPreNorm(first), mlp),
            *((attention, mlp) for attention in others),
        ),
        norm_eps=config.number("norm_eps"),
        norm="layer",
        norm_bias=config.flag("norm_bias"),
    ).closed_by(Normalize("final_norm"))
    if is_reranker(config):
        activation = read_activation(config, "classifier_activation")
        spec = spec.pooled(config.choice("classifier_pooling", "cls", "mean")).closed_by(
            Dense("pooler", hidden, hidden, config.flag("classifier_bias"), activation),
            Normalize("pooler_norm"),
            Dense("score", hidden, 1),
        )
    positions = config.integer("max_position_embeddings", minimum=2)
    return ModelConfig(spec, positions, positions)


FAMILIES = {"modernbert": Family(_read, _NAMES, _DEFAULTS)}
