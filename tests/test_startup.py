import json
import shutil

import pytest

from cpuinfer.config import EngineConfig
from cpuinfer.errors import CpuinferError
from cpuinfer.loading import fingerprint
from cpuinfer.loading.start import start
from cpuinfer.model.run.sizing import limits_to_try
from cpuinfer.mpi.world import World
from cpuinfer.sampling_params import SamplingParams
from tests.support.memory import with_memory
from tests.support.models import SMOL
from tests.support.serving import serving
from tests.support.tiny import write_llama


def fingerprint_of(model, **settings):
    with start(EngineConfig(model=str(model), **settings), World.solo(), quiet=True) as loaded:
        return loaded.fingerprint


def test_the_fingerprint_ignores_what_changes_no_bit(tiny_model, tmp_path):
    copy = shutil.copytree(tiny_model, tmp_path / "elsewhere")
    config = json.loads((copy / "config.json").read_text()) | {"transformers_version": "9"}
    (copy / "config.json").write_text(json.dumps(config, indent=4))
    others = {"threads": 3, "max_num_seqs": 2, "max_num_batched_tokens": 7, "max_model_len": 99}
    assert fingerprint_of(copy, dtype="half", **others) == fingerprint_of(tiny_model)


def test_the_fingerprint_follows_all_that_does(tiny_model, tmp_path, monkeypatch):
    def nudge(tensors):
        tensors["model.norm.weight"][0] *= 2

    tokenizer = shutil.copytree(tiny_model, tmp_path / "tokenizer") / "tokenizer.json"
    tokenizer.write_text(tokenizer.read_text().replace("<|im_start|>", "<|start|>"))
    found = [
        fingerprint_of(tiny_model),
        fingerprint_of(tiny_model, dtype="bf16"),
        fingerprint_of(tiny_model, kv_cache_dtype="int8"),
        fingerprint_of(tiny_model, chat_template="{{ messages }}"),
        fingerprint_of(tiny_model, tokenizer=str(tokenizer)),
        fingerprint_of(write_llama(tmp_path / "weights", edit=nudge)),
        fingerprint_of(write_llama(tmp_path / "rope", rope_theta=500.0)),
        fingerprint_of(write_llama(tmp_path / "eos", eos_token_id=256)),
    ]
    monkeypatch.setitem(fingerprint.ARITHMETIC, "shared", 2)
    assert len({*found, fingerprint_of(tiny_model)}) == len(found) + 1


def test_overrides_count_as_the_config_that_they_make(tiny_model, tmp_path):
    saved = fingerprint_of(write_llama(tmp_path, rope_theta=500.0))
    assert fingerprint_of(tiny_model, hf_overrides={"rope_theta": 500.0}) == saved
    assert fingerprint_of(tiny_model, hf_overrides={"use_cache": False}) != saved
    assert fingerprint_of(tmp_path, hf_overrides={"use_cache": False}) == saved


def test_a_corrected_format_changes_only_its_own_fingerprints(tiny_model, monkeypatch):
    before = [fingerprint_of(tiny_model, dtype=dtype) for dtype in ("fp16", "bf16")]
    monkeypatch.setitem(fingerprint.ARITHMETIC, "bf16 weights", 2)
    assert fingerprint_of(tiny_model, dtype="fp16") == before[0]
    assert fingerprint_of(tiny_model, dtype="bf16") != before[1]


@pytest.mark.parametrize(
    ("asked", "said", "held"), [("fp8", "fp8", "int8"), ("bfloat16", "bf16", "fp16")]
)
def test_vllms_kv_types_select_the_nearest_with_a_notice(tiny_model, capsys, asked, said, held):
    found = fingerprint_of(tiny_model, kv_cache_dtype=asked)
    assert f"{said} selects {held}" in capsys.readouterr().err
    assert found == fingerprint_of(tiny_model, kv_cache_dtype=held)


@pytest.mark.parametrize(
    ("context", "kv_cache_dtype", "fast_dots", "tipped"),
    [(4096, "fp16", True, True), (1024, "fp16", True, False), (4096, "int8-dot", True, False),
     (4096, "fp16", False, False)],
)  # fmt: skip
def test_a_start_says_when_attention_in_integers_would_help(
    tmp_path, capsys, monkeypatch, context, kv_cache_dtype, fast_dots, tipped
):
    monkeypatch.setattr("cpuinfer.loading.banner.has_faster_dot", lambda _: fast_dots)
    write_llama(tmp_path, max_position_embeddings=context)
    with start(EngineConfig(model=str(tmp_path), kv_cache_dtype=kv_cache_dtype), World.solo()):
        assert ("int8-dot should read prompts of 2048+" in capsys.readouterr().err) == tipped


def test_experts_get_larger_steps_unless_a_size_is_given():
    def rows(has_experts, **settings):
        wanted = limits_to_try(EngineConfig(**settings), 4096, "fp16", 2, has_experts)
        return [limits.max_rows for limits in wanted]

    assert (rows(False), rows(True)) == ([256], [512, 256])
    assert rows(True, max_num_batched_tokens=300) == [300]


def test_a_small_pool_lowers_the_context_and_says_so(tiny_model, capsys):
    with start(EngineConfig(model=str(tiny_model), kv_cache_tokens=160), World.solo()) as loaded:
        assert loaded.engine.max_model_len == 160
    assert "lowered from 2048 to 160" in capsys.readouterr().err


def test_an_explicit_context_beyond_the_pool_is_refused(tiny_model):
    with pytest.raises(CpuinferError, match="--max-model-len 161 does not fit"):
        fingerprint_of(tiny_model, kv_cache_tokens=160, max_model_len=161)


@pytest.mark.parametrize(
    ("settings", "memory", "sequences", "tokens"),
    [
        ({"threads": 2}, 1 << 33, 128, 256),
        ({"threads": 31}, 1 << 33, 128, 256),
        ({"threads": 32}, 1 << 33, 256, 512),
        ({"threads": 64}, 1 << 33, 512, 1024),
        ({"threads": 64}, 286 << 20, 256, 512),
        ({"threads": 64}, 268 << 20, 128, 256),
        ({"threads": 64, "max_num_seqs": 4}, 1 << 33, 4, 1024),
        ({"threads": 64, "max_num_seqs": 4, "max_num_batched_tokens": 9}, 1 << 33, 4, 9),
    ],
)
def test_default_batch_limits_follow_threads_and_memory(
    tiny_model, settings, memory, sequences, tokens
):
    config = EngineConfig(model=str(tiny_model), speculate="off", **settings)
    with start(config, with_memory(memory), quiet=True) as loaded:
        engine, params = loaded.engine, SamplingParams(max_tokens=8, ignore_eos=True)
        assert loaded.config.batch_limits() == (sequences, tokens)
        engine.ignore_timing()
        for _ in range(sequences + 1):
            engine.add(engine.request([5], params))
        engine.step()
        assert (engine.stats().largest_batch, loaded.runner.max_rows) == (sequences, tokens)


def test_the_default_pool_fits_the_memory(tiny_model):
    with start(EngineConfig(model=str(tiny_model)), with_memory(300 << 20), quiet=True) as loaded:
        assert 10 << 20 < loaded.runner.state_bytes < 30 << 20


@pytest.mark.parametrize(
    ("memory", "tokens", "cure"),
    [(1 << 20, None, "available; free"), (1 << 30, 10**8, "--kv-cache-tokens")],
)
def test_too_little_memory_states_the_bytes_needed(tiny_model, memory, tokens, cure):
    config = EngineConfig(model=str(tiny_model), kv_cache_tokens=tokens)
    with (
        pytest.raises(CpuinferError, match=rf"Not enough memory: [\d,]+ bytes are needed.*{cure}"),
        start(config, with_memory(memory)),
    ):
        pass


def test_the_default_pool_fits_a_limit_on_address_space(tmp_path):
    model = write_llama(tmp_path, max_position_embeddings=1 << 20)  # Enough to want 68 GB.
    limited = ["sh", "-c", 'ulimit -v 3000000 && exec "$@"', "sh"]
    with serving(model, command=lambda words: [*limited, *words]) as server:
        body = {"prompt": "a", "max_tokens": 4, "response_format": {"type": "json_object"}}
        assert server.http.post("/v1/completions", json=body).status_code == 200


def test_a_draft_model_with_another_vocabulary_is_refused(tiny_model):
    with pytest.raises(CpuinferError, match="has another vocabulary"):
        fingerprint_of(tiny_model, draft_model=SMOL)
