"""What the configs and files of Gemma 4, Ministral 3 and DeepSeek may hold."""

import pytest

from cpuinfer.checkpoint.open import open_checkpoint
from cpuinfer.model.blocks.attention import Attention
from cpuinfer.model.blocks.shared_kv import SharedKVAttention
from tests.checkpoint.cases.attention import MINISTRAL3
from tests.checkpoint.cases.gemma4 import SMALL
from tests.checkpoint.cases.latent import V2, V3
from tests.checkpoint.checks import edited_tensors, refused
from tests.checkpoint.test_configs import read


@pytest.mark.parametrize(
    ("config", "key", "value"),
    [
        (SMALL, "use_bidirectional_attention", "all"),
        (SMALL, "num_kv_shared_layers", 4),
        (SMALL, "num_kv_shared_layers", 9),
        (SMALL, "vocab_size_per_layer_input", 100),
        (SMALL, "per_layer_config", {"1": {"intermediate_size": 8}}),
        (SMALL, "per_layer_config", {"5": {"head_dim": 8}}),
        (SMALL, "per_layer_config", {"4": {"head_dim": 8}}),
        (MINISTRAL3, "rope_parameters", {"rope_theta": 100.0}),
        (V2, "norm_topk_prob", True),
        (V2, "topk_method", "noaux_tc"),
        (V2, "mlp_bias", True),
        (V3, "rope_interleave", False),
        (V3, "moe_layer_freq", 2),
        (V3, "index_topk", 2048),
        (V3, "qk_rope_head_dim", 7),
        (V3 | {"model_type": "glm4_moe_lite"}, "mlp_layer_types", ["dense"]),
    ],
)
def test_a_setting_that_cannot_be_served_is_refused_by_name(config, key, value):
    with refused("config.json", key):
        read(config | {key: value})


def test_gemma4_e2b_borrows_from_the_last_layer_of_each_type_that_has_keys():
    kinds = (["sliding_attention"] * 4 + ["full_attention"]) * 7
    text = {"num_hidden_layers": 35, "num_kv_shared_layers": 20, "layer_types": kinds}
    spec = read({"model_type": "gemma4", "text_config": text}).model.spec
    assert [block.head_size for block in spec.blocks(Attention)] == [256, 256, 256, 256, 512] * 3
    assert [block.kv_layer for block in spec.blocks(SharedKVAttention)] == [13, 13, 13, 13, 14] * 4


def test_keys_that_a_borrowing_layer_stores_give_no_notice(variant):
    folder = variant("gemma4")
    with edited_tensors(folder) as tensors:
        for name in ("k_proj", "v_proj", "k_norm"):
            own = tensors[f"model.layers.2.self_attn.{name}.weight"]
            tensors[f"model.layers.3.self_attn.{name}.weight"] = own.clone()
    assert not open_checkpoint(folder).notices
