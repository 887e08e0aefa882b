"""What is particular to models with recurrent layers: their configs, tables and memory."""

import math

import pytest
import torch

from cpuinfer.checkpoint.open import open_checkpoint
from cpuinfer.config import EngineConfig
from cpuinfer.errors import CpuinferError
from cpuinfer.model.run.batch import Span
from cpuinfer.model.run.sizing import Footprint, affordable_pool, wanted_limits
from tests.checkpoint.cases import CASES, TOKENS
from tests.checkpoint.checks import edited_tensors
from tests.checkpoint.test_configs import read
from tests.support.runners import all_logits, make_runner, same_bits

TABLE = "model.layers.0.ple.ple_embedding."


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("qwen3.5", "hidden_act", "gelu"),
        ("qwen3.5", "attn_output_gate", False),
        ("qwen3.5", "output_gate_type", "sigmoid"),
        ("qwen3.5", "linear_num_key_heads", 4),
        ("qwen3.5", "layer_types", ["sliding_attention"] * 3),
        ("qwen4", "indexer_kv_heads", 2),
        ("qwen4", "indexer_budget", 30),
        ("qwen4", "indexer_head_dim", 6),
        ("qwen4-moe", "ple_layer_ids", [2]),
        ("qwen4-moe", "ple_embed_dim", 64),
        ("qwen4-moe", "eos_token_id", None),
        ("lfm2", "layer_types", ["conv"]),
        ("granite4", "time_step_limit", [0.0, 100.0]),
        ("granite4", "time_step_limit", [0.001, 1e308]),
        ("granite4", "mamba_d_head", 16),
        ("granite4", "mamba_n_groups", 3),
        ("granite4", "position_embedding_type", "alibi"),
        ("nemotron", "hybrid_override_pattern", "MX*"),
        ("nemotron", "hybrid_override_pattern", "-E"),
        ("nemotron", "sliding_window", 16),
        ("nemotron", "mlp_bias", True),
    ],
)
def test_a_setting_that_cannot_be_served_is_refused_by_name(name, key, value):
    with pytest.raises(CpuinferError, match=f"config.json: {key} "):
        read(CASES[name].config | {key: value})


@pytest.mark.parametrize("name", ["granite4", "nemotron"])
@pytest.mark.parametrize("limit", [math.inf, 1e308, 3.4e38, "Infinity", {"__float__": "Infinity"}])
def test_an_infinite_step_limit_is_none(name, limit):
    config = CASES[name].config
    assert read(config | {"time_step_limit": [0.0, limit]}) == read(config)


def test_the_first_lfm3_releases_have_proportional_rope_under_another_name():
    full = {"rope_type": "default", "rope_theta": 1e6, "partial_rotary_factor": 0.5}
    ropes = {"full_attention": full, "sliding_attention": {"rope_theta": 1e4}}
    assert read(CASES["lfm3"].config | {"rope_parameters": ropes}) == read(CASES["lfm3"].config)


def logits_of(folder, dtype="fp16"):
    checkpoint = open_checkpoint(folder)
    assert not checkpoint.notices
    return all_logits(make_runner(checkpoint.spec, checkpoint.tensors, dtype), TOKENS)


@pytest.mark.parametrize("name", ["qwen4-moe", "lfm2", "granite4"])
def test_weights_that_both_types_hold_give_the_same_bits_in_fp16_and_bf16(models, name):
    assert same_bits(logits_of(models[name]), logits_of(models[name], "bf16"))


def test_qwen4_goes_on_from_the_state_after_any_token_with_the_same_bits(models):
    checkpoint = open_checkpoint(models["qwen4-moe"])
    runner = make_runner(checkpoint.spec, checkpoint.tensors)
    whole = all_logits(runner, TOKENS)

    def run(start, slots):
        tables = [slots if group.recurrent else range(64) for group in runner.groups]
        runner.run([Span(TOKENS[start : start + len(slots) - 1], start, tables, len(slots) - 1)])
        return runner.logits

    run(0, [*[-1] * 28, *range(1, 7)])  # Around a separator, which is token 30.
    for slot, start in enumerate(range(28, 34), 1):
        assert same_bits(run(start, [slot, *[-1] * 11, 0]), whole[start : start + 12])


def test_layers_that_predict_ahead_give_no_notice(variant):
    with edited_tensors(folder := variant("qwen3.5", mtp_num_hidden_layers=1)) as tensors:
        tensors["mtp.layers.0.input_layernorm.weight"] = torch.ones(64)
    assert open_checkpoint(folder).notices == ()


def table_parts(tensors):
    return sorted(name for name in tensors if name.startswith(TABLE + "ngram_embedding.shard_"))


def test_an_fp8_table_gives_the_bits_of_the_values_that_it_stands_for(variant):
    plain, quantized = variant("qwen4-moe"), variant("qwen4-moe")
    with edited_tensors(plain) as values, edited_tensors(quantized) as codes:
        codes[TABLE + "ngram_embedding.weight_scale"] = scale = torch.tensor([0.011]).bfloat16()
        for name in table_parts(values):
            codes[name] = (values[name] / scale).to(torch.float8_e4m3fn)
            values[name] = codes[name].float() * scale.float()
    assert same_bits(logits_of(plain), logits_of(quantized))


def test_a_table_without_its_last_part_is_refused(variant):
    with edited_tensors(folder := variant("qwen4-moe")) as tensors:
        del tensors[table_parts(tensors)[-1]]
    with pytest.raises(CpuinferError, match="n-gram heads do not lie within"):
        logits_of(folder)


def test_a_table_with_a_short_part_in_its_midst_is_refused(variant):
    with edited_tensors(folder := variant("qwen4-moe")) as tensors:
        tensors[name] = tensors[name := table_parts(tensors)[1]][1:]
    with pytest.raises(CpuinferError, match=r"shard_1\.weight has shape"):
        open_checkpoint(folder)


@pytest.mark.parametrize("tokens", [None, 4096])
@pytest.mark.parametrize(("gigabytes", "slots"), [(0.5, 1), (8, 39), (1000, 208)])
def test_slots_and_pages_fit_the_memory_together(gigabytes, slots, tokens):
    config = EngineConfig(model="any", max_num_seqs=64, kv_cache_tokens=tokens)
    needs = Footprint(0, 0, lambda pages, slots: 500_000 * pages + 50_000_000 * slots)
    pool = affordable_pool(
        wanted_limits(config, 262144, "fp16"), config, needs, int(gigabytes * 1e9)
    )
    assert pool[0] >= 256 and abs(pool[1] - slots) <= 1
    assert needs.state(*pool) < gigabytes * 1e9 - (256 << 20)
