"""Ministral 3: a Mistral whose queries grow with each length of the context it was trained on."""

from cpuinfer.checkpoint.config.fields import ConfigFields
from cpuinfer.checkpoint.config.model_config import Family, ModelConfig, read_decoder, rope_fields
from cpuinfer.checkpoint.families import llama
from cpuinfer.model.blocks.attention import Attention, QueryGrowth

_GROWTH = "llama_4_scaling_beta"
_UNREAD = ("max_position_embeddings", "apply_yarn_scaling")  # As in transformers.
_DEFAULTS = llama.DEFAULTS | {
    "vocab_size": 131072,
    "intermediate_size": 14336,
    "num_hidden_layers": 34,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 262144,
    "rms_norm_eps": 1e-5,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 1e6,
        "factor": 16.0,
        "original_max_position_embeddings": 16384,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
        _GROWTH: 0.1,
    },
}


def _read(config: ConfigFields, max_len: int | None) -> ModelConfig:
    rope = rope_fields(config)
    growth = QueryGrowth(
        rope.number(_GROWTH, zero=True), rope.integer("original_max_position_embeddings")
    )
    rope = rope.with_values(dict.fromkeys((_GROWTH, *_UNREAD)))
    return read_decoder(config, max_len, rope=rope).amend_blocks(
        Attention, query_growth=growth, window=config.integer("sliding_window", 0, minimum=0)
    )


FAMILIES = {"ministral3": Family(_read, llama.NAMES, _DEFAULTS)}
