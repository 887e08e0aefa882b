"""Translates the metadata that GGUF architectures share into the keys of a `config.json`."""

from collections.abc import Mapping
from typing import Any

from cpuinfer.checkpoint.config.fields import ConfigFields
from cpuinfer.checkpoint.config.model_config import read_layer_count
from cpuinfer.checkpoint.files.stored import TensorFiles

Config = dict[str, Any]

FULL, SLIDING = "full_attention", "sliding_attention"
_LARGEST = 1 << 20
_YARN = ("beta_fast", "beta_slow", "truncate")


class ConfigReader:
    """Reads a model's settings from a GGUF file. `keys` are those below the architecture's name."""

    def __init__(self, metadata: ConfigFields, architecture: str, store: TensorFiles) -> None:
        self.store = store
        prefix = f"{architecture}."
        values = {
            k.removeprefix(prefix): v for k, v in metadata.values.items() if k.startswith(prefix)
        }
        self.keys = ConfigFields(values, metadata.file, prefix)
        self.blocks = read_layer_count(self.keys, "block_count")
        # The last ones may predict further tokens.
        self.layers = self.blocks - self.keys.integer("nextn_predict_layers", 0, minimum=0)
        if self.layers < 1:
            raise self.keys.invalid("nextn_predict_layers", "less than block_count")

    def sizes(self, key: str, default: int | None = None) -> list[int]:
        """Reads a value for each layer. A flag counts as 0 or 1."""
        if type(values := self.keys.get(key)) is not list:
            values = [self.keys.integer(key, default, minimum=0)] * self.blocks
        is_valid = all(isinstance(value, int) and 0 <= value <= _LARGEST for value in values)
        if len(values) != self.blocks or not is_valid:
            raise self.keys.invalid(key, f"at most {_LARGEST}, or a list with that for each layer")
        return [int(value) for value in values[: self.layers]]

    def size(self, key: str, default: int | None = None) -> int:
        """Reads the one size of the layers that have any. Only a default of 0 allows none."""
        sizes = set(self.sizes(key, default)) - {0}
        if len(sizes) > 1 or not (sizes or default == 0):
            raise self.keys.invalid(key, "one positive size")
        return max(sizes, default=0)

    def given(self, **keys: str) -> Config:
        """Returns those of the values that the file has, each under its new key."""
        return {new: self.keys.get(old) for new, old in keys.items() if old in self.keys.values}

    def has(self, tensor: str) -> bool:
        """Tells whether any layer has this tensor."""
        return any(f"blk.{layer}.{tensor}" in self.store for layer in range(self.layers))

    def outputs(self, tensor: str) -> int:
        """Returns this matrix's rows in the first layer that has it, or else 0."""
        names = (f"blk.{layer}.{tensor}" for layer in range(self.layers))
        return next((self.store[name].shape[0] for name in names if name in self.store), 0)

    def divisors(self, module: str, count: int) -> list[float]:
        """Reads a tensor of divisors for RoPE's frequencies."""
        return list(self.store.weight(module).expect((count,)).finite().tolist())


def shared_config(gguf: ConfigReader, specific: Mapping[str, Any]) -> Config:
    """Builds the config: the keys `specific` to an architecture, and what they leave open."""
    keys = gguf.keys
    hidden = gguf.size("embedding_length")
    keys.refuse("attention.max_alibi_bias", "attention.clamp_kqv", "pooling_type")
    keys.choice("attention.causal", True, default=True)
    heads = gguf.size("attention.head_count")
    size = gguf.size("attention.key_length", hidden // heads or None)
    if heads * size > _LARGEST:
        raise keys.invalid("attention.head_count", f"at most {_LARGEST // size}")
    config: Config = {
        "vocab_size": gguf.store["token_embd.weight"].shape[0],
        "hidden_size": hidden,
        "num_hidden_layers": gguf.layers,
        "num_attention_heads": heads,
        "head_dim": size,
        "max_position_embeddings": keys.integer("context_length", minimum=2),
        "tie_word_embeddings": True,  # Unless the file has a head.
        "attention_bias": gguf.has("attn_q.bias") or gguf.has("attn_qkv.bias"),
        "sliding_window": gguf.size("attention.sliding_window", 0),
        "eos_token_id": None,
        **gguf.given(rms_norm_eps="attention.layer_norm_rms_epsilon"),
    }
    if "num_key_value_heads" not in specific:
        config["num_key_value_heads"] = gguf.size("attention.head_count_kv", heads)
    if "intermediate_size" not in specific:
        config["intermediate_size"] = gguf.size("feed_forward_length", 0) or 1
    if "rope_parameters" not in specific:
        rotary_size = gguf.size("rope.dimension_count", size)
        config["partial_rotary_factor"] = rotary_size / size
        config |= gguf.given(rope_theta="rope.freq_base")
        config["rope_scaling"] = rope_scaling(gguf, rotary_size // 2) | specific.get(
            "rope_scaling", {}
        )
    return {**config, **specific, "rope_scaling": config.get("rope_scaling")}


def rope_scaling(gguf: ConfigReader, pairs: int) -> Config:
    keys = gguf.keys
    kind = keys.choice("rope.scaling.type", "none", "linear", "yarn", "longrope", default="linear")
    factor = keys.number("rope.scaling.factor", keys.get("rope.scale_linear", 1), zero=True) or 1
    scaled = kind in ("linear", "yarn") and factor != 1
    if "rope_factors_long.weight" in gguf.store:
        return {
            "rope_type": "longrope",
            "long_factor": gguf.divisors("rope_factors_long", pairs),
            "short_factor": gguf.divisors("rope_factors_short", pairs),
            "attention_factor": keys.number("rope.scaling.attn_factor", 1),
            "original_max_position_embeddings": original_length(gguf),
        }
    if "rope_freqs.weight" in gguf.store and not scaled:  # Llama 3's, as a table.
        table = gguf.divisors("rope_freqs", pairs)
        return {"rope_type": "longrope", "short_factor": table, "long_factor": table, "factor": 1}
    if not scaled:
        return {"rope_type": "default"}
    if kind == "linear":
        return {"rope_type": "linear", "factor": factor}
    # Below 1 it was `attn_factor`, which transformers ignores.
    amplitude = keys.number("rope.scaling.yarn_attn_factor", 0, zero=True)
    return {
        "rope_type": "yarn",
        "factor": factor,
        "attention_factor": amplitude if amplitude >= 1 else None,
        "original_max_position_embeddings": original_length(gguf),
        **gguf.given(**{key: f"rope.scaling.yarn_{key}" for key in _YARN}),
    }


def original_length(gguf: ConfigReader) -> int:
    usual = gguf.keys.integer("context_length")
    return gguf.keys.integer("rope.scaling.original_context_length", usual, minimum=2)


def experts(gguf: ConfigReader) -> Config:
    """Translates the experts' settings, under the keys of every family."""
    if not (count := gguf.size("expert_count", 0)):
        return {"num_local_experts": 0}
    size = gguf.size("expert_feed_forward_length", 0) or gguf.size("feed_forward_length")
    return {
        **dict.fromkeys(("num_local_experts", "num_experts", "n_routed_experts"), count),
        **dict.fromkeys(("num_experts_per_tok", "top_k_experts"), gguf.size("expert_used_count")),
        "moe_intermediate_size": size,
        "norm_topk_prob": gguf.keys.flag("expert_weights_norm", True),
        "routed_scaling_factor": gguf.keys.number("expert_weights_scale", 1),
        "n_group": gguf.size("expert_group_count", 0) or 1,
        "topk_group": gguf.size("expert_group_used_count", 0) or 1,
    }


def windows(gguf: ConfigReader, period: int) -> Config:
    """Gives `layer_types`: as the file lists them, or else full attention last in each period."""
    key = "attention.sliding_window_pattern"
    sliding = gguf.sizes(key, period)
    if type(gguf.keys.get(key)) is not list:
        sliding = [not every or (layer + 1) % every for layer, every in enumerate(sliding)]
    return {"layer_types": [SLIDING if slides else FULL for slides in sliding]}


def rope_by_layer_type(gguf: ConfigReader) -> Config:
    """Gives `rope_parameters`: proportional under full attention, and plain under a window."""
    size = gguf.size("attention.key_length")
    divisors = gguf.divisors("rope_freqs", size // 2)  # 1 for the rotary pairs, else 1e30.
    pairs = sum(divisor == 1 for divisor in divisors)
    if not all(divisor > 1e20 for divisor in divisors[pairs:]):
        raise gguf.keys.unsupported("rope.freq_base", "with this rope_freqs.weight")
    full = {"rope_type": "proportional", "rope_theta": gguf.keys.number("rope.freq_base")}
    full["partial_rotary_factor"] = min((2 * pairs + 1) / size, 1)  # It is rounded down.
    return {FULL: full, SLIDING: {"rope_theta": gguf.keys.number("rope.freq_base_swa", 1e4)}}
