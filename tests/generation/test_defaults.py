import json

import pytest

from cpuinfer import LLM, CpuinferError, SamplingParams
from cpuinfer.checkpoint.sampling import sampling_defaults, sampling_notices
from cpuinfer.config import EngineConfig
from tests.support.tiny import write_llama

RECOMMENDED = {"do_sample": True, "temperature": 0.6, "top_k": 20, "top_p": 1.0, "pad_token_id": 0}


def defaults(folder, written=RECOMMENDED, source=None, overrides=None):
    (folder / "generation_config.json").write_text(json.dumps(written))
    config = EngineConfig(generation_config=source, override_generation_config=overrides)
    found = sampling_defaults(folder, config)
    return found, " ".join(sampling_notices(folder, config, found))


def test_a_checkpoints_values_are_only_mentioned_until_asked_for(tmp_path):
    found, said = defaults(tmp_path)
    assert found == {}
    assert "recommends temperature 0.6, top_k 20; --generation-config auto" in said
    assert defaults(tmp_path, source="vllm") == ({}, "")
    assert defaults(tmp_path, {"top_p": 7}) == ({}, "")


@pytest.mark.parametrize("source", ["auto", "{}", "{}/generation_config.json"])
def test_overrides_win_over_the_file(tmp_path, source):
    overrides = {"top_k": -1, "max_new_tokens": 9}
    found, said = defaults(tmp_path, source=source.format(tmp_path), overrides=overrides)
    assert found == {"temperature": 0.6, "max_tokens": 9}
    assert said == "requests default to temperature 0.6, max_tokens 9"


def test_a_checkpoint_that_does_not_sample_is_greedy(tmp_path):
    assert defaults(tmp_path, {"do_sample": False}, "auto")[0] == {"temperature": 0}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"written": {"top_p": 7}, "source": "auto"}, "generation_config.json: top_p must be"),
        ({"overrides": {"temperature": "hot"}}, "--override-generation-config: temperature must"),
        ({"overrides": {"temprature": 1}}, "cannot set temprature"),
        ({"source": "/no/such"}, "cannot read /no/such"),
    ],
)
def test_a_wrong_default_names_its_place(tmp_path, arguments, cause):
    with pytest.raises(CpuinferError, match=cause):
        defaults(tmp_path, **arguments)


def test_defaults_decide_answers_and_enter_the_fingerprint(tmp_path):
    defaults(write_llama(tmp_path), {"temperature": 0, "max_new_tokens": 5})
    with LLM(tmp_path, quiet=True) as plain, LLM(tmp_path, generation_config="auto") as tuned:
        explicit = plain.generate("a", SamplingParams(temperature=0, max_tokens=5))
        assert tuned.generate("a")[0].outputs == explicit[0].outputs
        assert tuned.fingerprint != plain.fingerprint
