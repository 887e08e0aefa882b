import json
import pickle
from dataclasses import replace

import pytest

from cpuinfer import LLM, CpuinferError, SamplingParams
from cpuinfer.checkpoint.config.generation_config import sampling_defaults, sampling_notices
from cpuinfer.config import EngineConfig
from tests.support.tiny import write_llama

RECOMMENDED = {"do_sample": True, "temperature": 0.6, "top_k": 20, "top_p": 1.0, "pad_token_id": 0}


def defaults(folder, written=RECOMMENDED, source=None, overrides=None):
    (folder / "generation_config.json").write_text(json.dumps(written))
    config = EngineConfig(generation_config=source, override_generation_config=overrides)
    found = sampling_defaults(folder, config)
    return found, " ".join(sampling_notices(found))


def test_a_checkpoints_values_apply_unless_they_are_turned_off(tmp_path):
    found, said = defaults(tmp_path)
    assert found == {"temperature": 0.6, "top_k": 20, "top_p": 1.0}
    assert said == "requests default to temperature 0.6, top_k 20"
    assert defaults(tmp_path, source="vllm") == ({}, "")
    assert defaults(tmp_path, {"top_p": 7}, source="vllm") == ({}, "")


@pytest.mark.parametrize("source", ["auto", "{}", "{}/generation_config.json"])
def test_overrides_win_over_the_file(tmp_path, source):
    overrides = {"top_k": -1, "max_new_tokens": 9}
    found, said = defaults(tmp_path, source=source.format(tmp_path), overrides=overrides)
    assert found == {"temperature": 0.6, "top_p": 1.0, "top_k": 0, "max_tokens": 9}
    assert said == "requests default to temperature 0.6, max_tokens 9"


def test_a_checkpoint_that_does_not_sample_is_greedy(tmp_path):
    assert defaults(tmp_path, {"do_sample": False})[0] == {"temperature": 0}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"written": {"top_p": 7}}, "config.json: top_p must be.*--generation-config vllm"),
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
    with LLM(tmp_path, generation_config="vllm") as plain, LLM(tmp_path) as tuned:

        def tokens(llm, params=None):
            return llm.generate("a", params)[0].outputs[0].token_ids

        greedy = tokens(plain, SamplingParams(temperature=0, max_tokens=5))
        assert tokens(tuned) == greedy
        assert tokens(tuned, SamplingParams(seed=1)) == greedy
        assert tokens(tuned, [SamplingParams(max_tokens=3)]) == greedy[:3]
        # Values that are given win, also where they equal the fields' own defaults.
        usual = SamplingParams(seed=1, temperature=1.0, max_tokens=16)
        assert tokens(tuned, usual) == tokens(plain, SamplingParams(seed=1)) != greedy
        assert tuned.fingerprint != plain.fingerprint


def test_suppressed_tokens_are_masked_and_enter_the_fingerprint_only_where_set(tmp_path):
    def load(**written):
        defaults(tmp_path, {"temperature": 0, **written})
        with LLM(tmp_path) as llm:
            results = llm.generate(
                ["a", "a"], [SamplingParams(), SamplingParams(suppress_tokens=[])]
            )
            return llm.fingerprint, *(result.outputs[0].token_ids for result in results)

    write_llama(tmp_path)
    fingerprint, usual, _ = plain = load()
    assert load(suppress_tokens=[], begin_suppress_tokens=None) == plain
    other, masked, unmasked = load(suppress_tokens=[*usual, -1, 10**12])
    assert other != fingerprint and not set(masked) & set(usual) and unmasked == usual
    other, masked, _ = load(begin_suppress_tokens=[usual[0]])
    assert other != fingerprint and masked[0] != usual[0]


def test_a_mask_can_be_overridden_and_a_damaged_one_is_named(tmp_path):
    found, said = defaults(tmp_path, {"suppress_tokens": list(range(1000))})
    assert len(found["suppress_tokens"]) == 1000 and len(said) < 80
    assert defaults(tmp_path, {"suppress_tokens": [1]}, overrides={"suppress_tokens": []})[0] == {}
    with pytest.raises(CpuinferError, match="json: suppress_tokens must be a list of token ids"):
        defaults(tmp_path, {"suppress_tokens": ["<eoi>"]})


def test_a_field_stays_unset_in_a_copy():
    params = pickle.loads(pickle.dumps(replace(SamplingParams(top_k=0), top_p=1.0)))
    filled = params.with_defaults({"temperature": 0.6, "top_k": 20, "top_p": 0.9})
    assert (filled.temperature, filled.top_k, filled.top_p) == (0.6, 0, 1.0)
