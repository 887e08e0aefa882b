from pathlib import Path

import pytest

from cpuinfer.cli.flags import read_settings
from cpuinfer.cli.main import make_parser
from cpuinfer.config import EngineConfig
from cpuinfer.errors import CpuinferError


def from_flags(*words):
    return read_settings(make_parser("chat").parse_args(words), EngineConfig)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"enable_prefix_caching": "false"}, "enable_prefix_caching must be a valid boolean"),
        ({"max_num_seqs": "4"}, "max_num_seqs must be a valid integer, not '4'"),
        ({"threads": True}, "threads must be a valid integer"),
        ({"seed": 1.5}, "seed must be a valid integer"),
        ({"revision": 7}, "revision must be a valid string"),
        ({"dtype": ["int8"]}, "--dtype must be one of auto, fp16"),
        ({"max_num_seqs": 0}, "--max-num-seqs must be a number of at least 1, not 0"),
        ({"max_model_len": -2}, "--max-model-len must be a number of at least 2"),
        ({"max_model_len": "1.5"}, "--max-model-len must be a whole number, such as"),
        ({"kv_cache_tokens": "lots"}, "--kv-cache-tokens must be a whole number"),
    ],
)
def test_a_wrong_value_names_its_setting(settings, message):
    with pytest.raises(CpuinferError, match=message):
        EngineConfig(**settings)


def test_values_that_can_mean_one_thing_are_taken():
    given = EngineConfig(model=Path("a/b"), enable_prefix_caching=0, dtype=None, max_model_len=-1)
    assert given == EngineConfig(model="a/b", enable_prefix_caching=False)


@pytest.mark.parametrize(
    ("word", "tokens"),
    [
        ("4096", 4096),
        ("32k", 32_000),
        ("32K", 32_768),
        ("25.6k", 25_600),
        ("1M", 2**20),
        ("auto", None),
        ("-1", None),
    ],
)
def test_the_context_is_spelled_as_in_vllm(word, tokens):
    assert from_flags("--max-model-len", word).max_model_len == tokens


def test_overrides_are_a_json_object(capsys):
    assert from_flags("--hf_overrides", '{"a_b": [1]}').hf_overrides == {"a_b": [1]}
    with pytest.raises(SystemExit):
        from_flags("--hf-overrides", "{a_b: 1}")
    assert "--hf-overrides: expected a JSON object" in capsys.readouterr().err
