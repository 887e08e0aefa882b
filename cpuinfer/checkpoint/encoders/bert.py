"""BERT and its relatives: post-norm layers over learned positions."""

from dataclasses import replace

from cpuinfer.checkpoint.config.fields import ConfigFields
from cpuinfer.checkpoint.config.model_config import (
    Family,
    ModelConfig,
    read_activation,
    read_layer_count,
    read_plain_attention,
)
from cpuinfer.checkpoint.config.names import TensorName, TensorNames
from cpuinfer.model.blocks.mlp import Mlp
from cpuinfer.model.blocks.norms import NoPreNorm, Normalize
from cpuinfer.model.blocks.pooling import Dense, TokenTypes
from cpuinfer.model.encoder import EncoderSpec


def _in_layer(modules: dict[str, str]) -> TensorNames:
    return {role: (TensorName("encoder.layer.{layer}." + name),) for role, name in modules.items()}


_BERT: TensorNames = {
    "embedding": (TensorName("embeddings.word_embeddings"),),
    "positions": (TensorName("embeddings.position_embeddings"),),
    "token_types": (TensorName("embeddings.token_type_embeddings"),),
    "embedding_norm": (TensorName("embeddings.LayerNorm"),),
    **_in_layer(
        {"q": "attention.self.query", "k": "attention.self.key", "v": "attention.self.value"}
        | {"o": "attention.output.dense", "after_attention": "attention.output.LayerNorm"}
        | {"up": "intermediate.dense", "down": "output.dense", "after_mlp": "output.LayerNorm"}
    ),
    "pooler": (TensorName("pooler.dense"),),
    "score": (TensorName("classifier", outside=True),),
}
_ROBERTA: TensorNames = {
    **_BERT,
    "pooler": (TensorName("classifier.dense", outside=True),),
    "score": (TensorName("classifier.out_proj", outside=True),),
}
_MPNET: TensorNames = {
    **_ROBERTA,
    **_in_layer({role: f"attention.attn.{role}" for role in "qkvo"}),
    **_in_layer({"after_attention": "attention.LayerNorm"}),
    "distance_bias": (TensorName("encoder.relative_attention_bias"),),
}
_DEFAULTS = {
    "vocab_size": 30522,
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "hidden_act": "gelu",
    "max_position_embeddings": 512,
    "type_vocab_size": 2,
    "layer_norm_eps": 1e-12,
}


def is_reranker(config: ConfigFields) -> bool:
    """Tells whether the model has a head that scores a pair."""
    return any(a.endswith("ForSequenceClassification") for a in config.items("architectures", str))


def _read(
    config: ConfigFields, first_position: int, types: int, distance_bias: bool = False
) -> ModelConfig:
    config.refuse("is_decoder", "add_cross_attention", "pruned_heads")
    config.choice("position_embedding_type", "absolute", default="absolute")
    attention = read_plain_attention(config, "hidden_size", "num_attention_heads", bias=True)
    attention = replace(attention, bidirectional=True, distance_bias=distance_bias)
    hidden = config.integer("hidden_size")
    activation = read_activation(config, "hidden_act")
    mlp = Mlp(config.integer("intermediate_size"), activation, gated=False, bias=True)
    layer = (
        NoPreNorm(attention),
        Normalize("after_attention"),
        NoPreNorm(mlp),
        Normalize("after_mlp"),
    )
    positions = config.integer("max_position_embeddings", minimum=first_position + 2)
    spec = EncoderSpec(
        vocab_size=config.integer("vocab_size"),
        hidden_size=hidden,
        layers=(layer,) * read_layer_count(config, "num_hidden_layers"),
        norm_eps=config.number("layer_norm_eps"),
        norm="layer",
        norm_bias=True,
        positions=positions,
        first_position=first_position,
    ).opened_by(*([TokenTypes(types)] if types else []), Normalize("embedding_norm"))
    if is_reranker(config):
        head = (Dense("pooler", hidden, hidden, activation="tanh"), Dense("score", hidden, 1))
        spec = spec.pooled("cls").closed_by(*head)
    return ModelConfig(spec, positions - first_position, positions - first_position)


def _bert(config: ConfigFields, max_len: int | None) -> ModelConfig:
    return _read(config, first_position=0, types=config.integer("type_vocab_size"))


def _roberta(config: ConfigFields, max_len: int | None) -> ModelConfig:
    first = config.integer("pad_token_id", 1, minimum=0) + 1
    return _read(config, first_position=first, types=config.integer("type_vocab_size"))


def _mpnet(config: ConfigFields, max_len: int | None) -> ModelConfig:
    config.choice("relative_attention_num_buckets", 32, default=32)
    return _read(config, first_position=2, types=0, distance_bias=True)


FAMILIES = {
    "bert": Family(_bert, _BERT, _DEFAULTS),
    "roberta": Family(_roberta, _ROBERTA, _DEFAULTS | {"vocab_size": 50265}),
    "xlm-roberta": Family(_roberta, _ROBERTA, _DEFAULTS),
    "mpnet": Family(_mpnet, _MPNET, _DEFAULTS | {"vocab_size": 30527}),
}
