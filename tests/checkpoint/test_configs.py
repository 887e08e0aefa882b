"""What config.json may say, and what it may not."""

import decimal
import json
from dataclasses import replace

import numpy as np
import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from cpuinfer.checkpoint.config.checkpoint_config import parse_config
from cpuinfer.checkpoint.config.fields import ConfigFields
from cpuinfer.checkpoint.families import families
from cpuinfer.checkpoint.open import open_checkpoint
from cpuinfer.errors import CpuinferError
from cpuinfer.model.blocks.attention import Attention
from tests.checkpoint.cases import CASES
from tests.checkpoint.cases.plain import GPT2, PHI3_LONG, scaled, text
from tests.checkpoint.checks import refused
from tests.checkpoint.reference import hf_config


def read(config, max_model_len=None):
    return parse_config(ConfigFields(config, "config.json"), max_model_len)


def resaved(config):
    return json.loads(hf_config(config).to_json_string())


@pytest.mark.parametrize("name", CASES)
def test_configs_of_transformers_4_and_5_describe_the_same_decoder(name):
    config = CASES[name].config
    newer = name.startswith(("ministral3", "gemma4"))  # Than transformers 4.
    assert newer or "rope_parameters" not in json.dumps(config)
    assert read(config).model == read(resaved(config)).model


@pytest.mark.parametrize("family", families())
def test_omitted_keys_take_the_defaults_of_transformers(family):
    config = {"model_type": family}
    if family == "glm4_moe":  # Half of its default head is an odd number.
        config["head_dim"] = 128
    if family == "deepseek_v2":  # It has no default.
        config["num_experts_per_tok"] = 6
    assert read(config) == read(resaved(config))


@pytest.mark.parametrize(
    "tower", ["gemma3", "llava", "qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe"]
)
def test_omitted_keys_under_a_vision_tower_take_the_defaults_of_transformers(tower):
    config = {"model_type": tower, "text_config": {"vocab_size": 1000}}
    assert read(config) == read(resaved(config))


def test_every_family_has_a_case_in_the_harness():
    configs = [case.config for case in CASES.values()]
    configs.append(CASES["mllama-vision"].config["text_config"])  # It has no release of text alone.
    assert set(families()) <= {config["model_type"] for config in configs}


LONG = {"original_max_position_embeddings": 8192}
FACTORS = {"short_factor": [1.25] * 64, "long_factor": [1 + i / 3 for i in range(64)]}


@pytest.mark.parametrize(
    ("scaling", "length"),
    [
        (scaled("linear", factor=2.5), None),
        (scaled("dynamic", factor=2.0), 200_000),
        (scaled("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **LONG), None),
        (scaled("yarn", factor=16.0, **LONG), None),
        (scaled("yarn", factor=16.0, mscale=1.0, mscale_all_dim=0.7, beta_fast=16, **LONG), None),
        (scaled("yarn", factor=16.0, attention_factor=1.5, truncate=False, **LONG), None),
        (scaled("yarn", factor=16.0, attn_factor=0.878, **LONG), None),
        (scaled("longrope", factor=16.0, **FACTORS, **LONG), 8192),
        (scaled("longrope", factor=16.0, **FACTORS, **LONG), 8193),
    ],
)
def test_rope_at_full_size_is_within_rounding_of_transformers(scaling, length):
    config = {"model_type": "llama", "rope_theta": 5e5, "max_position_embeddings": 131072}
    rope = read(config | scaling, length).model.spec.layers[0][0].rope
    compute = ROPE_INIT_FUNCTIONS[scaling["rope_scaling"]["rope_type"]]
    frequencies, amplitude = compute(hf_config(config | scaling), seq_len=length)
    assert np.array_equal(np.float32(rope.frequencies), rope.frequencies)
    np.testing.assert_array_max_ulp(np.float32(rope.frequencies), frequencies.numpy(), 2)
    assert rope.amplitude == np.float32(amplitude)


def test_rope_has_the_same_bits_on_every_machine_and_in_every_decimal_context():
    with decimal.localcontext(prec=3, rounding=decimal.ROUND_UP):
        rope = read(CASES["qwen2-yarn"].config).model.spec.layers[0][0].rope
    recorded = "0000803fc2624a3ecdcccc3ce386013c0ad7233b383e4f3a6f12833960cba5389cbe913f"
    assert np.float32([*rope.frequencies, rope.amplitude]).tobytes().hex() == recorded


def test_longrope_is_fixed_by_max_model_len_or_else_the_config():
    short, long, default = (read(PHI3_LONG, n).model.spec for n in (32, 33, None))
    assert short != long == default


@pytest.mark.parametrize("name", ["phi3-longrope", "llama-dynamic"])
def test_long_context_frequencies_come_with_a_notice_of_how_to_get_the_short_ones(name):
    short, long = (read(CASES[name].config, n).model.notices for n in (32, 33))
    assert short == () and "--max-model-len 32 " in long[0]


def test_overrides_change_a_nested_config_key_by_key(models):
    overrides = {"text_config": {"rms_norm_eps": 0.5}}
    spec = open_checkpoint(models["llava-vision"], overrides=overrides).spec
    assert spec == replace(open_checkpoint(models["llava-vision"]).spec, norm_eps=0.5)


@pytest.mark.parametrize(
    ("config", "named"),
    [
        (text("falcon", architectures=["FalconForCausalLM"]), "FalconForCausalLM"),
        (text("llama", architectures=["LlamaForSequenceClassification"]), "SequenceClassification"),
        (text("deepseek_v32"), "of this line, DeepSeek V2 to V3.1 and R1 are"),
        (text("glm_moe_dsa"), "GLM-4 to 4.7"),
        ({"model_type": "llava", "text_config": text("cohere")}, "cohere"),
        ({"model_type": "paligemma", "text_config": text("gemma")}, "paligemma"),
        (text("llama", **scaled("sideways")), "sideways"),
        (text("llama", **scaled("proportional", partial_rotary_factor=1.5)), "partial_rotary"),
        (text("llama", **scaled("yarn", factor=2, llama_4_scaling_beta=0.1)), "scaling_beta"),
        (text("llama", rope_scaling={"factor": 2.0}), "rope_scaling.factor"),
        (text("llama", **scaled("linear")), "rope_scaling.factor"),
        (text("llama", rope_interleaved=True), "rope_interleaved"),
        (text("llama", partial_rotary_factor=0.5), "partial_rotary_factor"),
        (text("llama", hidden_act="mish"), "hidden_act"),
        (text("llama", is_causal=False), "is_causal"),
        (text("llama", num_key_value_heads=3), "num_key_value_heads"),
        (text("llama", hidden_size="64"), "hidden_size"),
        (text("llama", rms_norm_eps=float("nan")), "rms_norm_eps"),
        (text("qwen2", dual_chunk_attention_config={"chunk_size": 8}), "dual_chunk"),
        (text("qwen3", layer_types=["linear_attention"] * 2), "linear_attention"),
        (text("gemma3_text", use_bidirectional_attention=True), "bidirectional"),
        (text("gemma3_text", attn_logit_softcapping=50.0), "attn_logit_softcapping"),
        (text("mixtral", num_experts_per_tok=9), "num_experts_per_tok"),
        (GPT2 | {"scale_attn_by_inverse_layer_idx": True}, "inverse_layer_idx"),
        (GPT2 | {"add_cross_attention": True}, "add_cross_attention"),
    ],
)
def test_a_setting_that_is_not_implemented_is_refused_by_name(config, named):
    with refused("config.json", named):
        read(config)


ODD = [None, True, 0, -1, 1, 3, 2**31 - 1, 10**400, 0.5, 1e38, 1e-38, "x", [], [[]], {}, {"a": 1}]


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(st.sampled_from(list(CASES)), st.sampled_from(ODD), st.data())
def test_any_value_of_any_key_is_read_or_refused_in_one_line(name, value, data):
    config = holder = json.loads(json.dumps(CASES[name].config))
    for key in ("text_config", "rope_scaling"):
        if key in holder and data.draw(st.booleans()):
            holder = holder[key]
    holder[data.draw(st.sampled_from(sorted(holder)))] = value
    try:
        spec = read(config).model.spec
    except CpuinferError as error:
        assert str(error).startswith("config.json: ") and "\n" not in str(error)
    else:
        assert all(np.isfinite(a.rope.frequencies).all() for a in spec.blocks(Attention) if a.rope)


def test_max_model_len_above_the_models_limit_is_refused(models):
    assert open_checkpoint(models["llama"], max_model_len=128).context_length == 128
    with refused("--max-model-len 129", "128"):
        open_checkpoint(models["llama"], max_model_len=129)


def test_rope_scaling_lengthens_the_context(models, variant):
    assert open_checkpoint(variant("qwen2-yarn", max_position_embeddings=32)).context_length == 128
    assert open_checkpoint(models["llama-linear"]).context_length == 128
    assert open_checkpoint(models["llama-linear"], max_model_len=512).context_length == 512


def test_eos_ids_come_from_generation_config_and_else_from_config(variant):
    folder = variant("llama", eos_token_id=7)
    transformers.GenerationConfig(eos_token_id=[3, 4, 100_000]).save_pretrained(folder)
    assert open_checkpoint(folder).eos_ids == {3, 4}
    (folder / "generation_config.json").unlink()
    assert open_checkpoint(folder).eos_ids == {7}


def test_files_saved_again_with_a_bom_and_crlf_load_the_same(variant):
    folder = variant("llama")
    before = open_checkpoint(folder)
    for path in folder.glob("*.json"):
        path.write_text(
            json.dumps(json.loads(path.read_text()), indent=1), "utf-8-sig", newline="\r\n"
        )
    after = open_checkpoint(folder)
    assert (after.spec, after.eos_ids) == (before.spec, before.eos_ids)


def test_a_config_in_another_encoding_is_refused_with_the_cure(tmp_path):
    (tmp_path / "config.json").write_text("{}", "utf-16")
    with refused("config.json", "not UTF-8", "save it as UTF-8"):
        open_checkpoint(tmp_path)


@pytest.mark.parametrize("content", [b"", b"{", b"[]", b"\xff\x00\x01", b"[" * 100_000], ids=len)
def test_a_broken_config_is_named(tmp_path, content):
    (tmp_path / "config.json").write_bytes(content)
    with refused(str(tmp_path / "config.json")):
        open_checkpoint(tmp_path)
