"""SmolLM3: a Llama without RoPE in every fourth layer."""

from cpuinfer.checkpoint.config.fields import ConfigFields
from cpuinfer.checkpoint.config.model_config import Family, ModelConfig, with_optional_windows
from cpuinfer.checkpoint.families import llama
from cpuinfer.model.blocks.attention import Attention

_DEFAULTS = llama.DEFAULTS | {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "num_hidden_layers": 36,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "max_position_embeddings": 32768,
    "rope_theta": 2e6,
    "no_rope_layer_interval": 4,
    "tie_word_embeddings": True,
    "eos_token_id": 128001,
}


def _read(config: ConfigFields, max_len: int | None) -> ModelConfig:
    model = llama.read(config, max_len)
    count = len(model.spec.layers)
    period = config.integer("no_rope_layer_interval")
    # Despite its name, the list has a 1 for each layer that has RoPE.
    has_rope = config.items("no_rope_layers", int) or [(i + 1) % period for i in range(count)]
    if len(has_rope) < count:
        raise config.invalid("no_rope_layers", f"a list of {count}, one for each layer")
    model = model.amend_blocks(Attention, lambda layer: not has_rope[layer], rope=None)
    return with_optional_windows(model, config, lambda layer: not has_rope[layer])


FAMILIES = {"smollm3": Family(_read, llama.NAMES, _DEFAULTS)}
