"""What the configs and files of mixtures, and of OPT, may hold."""

import pytest

from cpuinfer.checkpoint.open import open_checkpoint
from tests.checkpoint.cases.gpt_oss import GPT_OSS
from tests.checkpoint.cases.mixtures import GLM4_MOE
from tests.checkpoint.cases.opt import OPT
from tests.checkpoint.checks import edited_tensors, refused
from tests.checkpoint.test_configs import read


@pytest.mark.parametrize(
    ("config", "key", "value"),
    [
        (GLM4_MOE, "n_group", 3),
        (GLM4_MOE, "n_group", 20),
        (GLM4_MOE, "topk_group", 5),
        (GLM4_MOE, "num_experts_per_tok", 11),
        (GLM4_MOE, "scoring_func", "softmax"),
        (GLM4_MOE, "topk_method", "greedy"),
        (GPT_OSS, "swiglu_limit", 0),
        (OPT, "do_layer_norm_before", False),
        (OPT, "word_embed_proj_dim", 32),
        (OPT, "_remove_final_layer_norm", True),
        (OPT, "layer_norm_elementwise_affine", False),
    ],
)
def test_a_setting_that_cannot_be_served_is_refused_by_name(config, key, value):
    with refused("config.json", key):
        read(config | {key: value})


def test_a_layer_that_predicts_ahead_is_skipped_without_a_notice(variant):
    folders = [variant("glm4-moe", num_nextn_predict_layers=count) for count in (0, 1)]
    for folder in folders:
        with edited_tensors(folder) as tensors:
            tensors["model.layers.2.eh_proj.weight"] = tensors["lm_head.weight"].clone()
    unexpected, expected = (open_checkpoint(folder).notices for folder in folders)
    assert "eh_proj" in unexpected[0] and not expected
