"""Files from llama.cpp's converter and quantiser, through the kernels."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest

from cpuinfer import LLM, SamplingParams
from cpuinfer.checkpoint.config.generation_config import sampling_defaults
from cpuinfer.checkpoint.open import open_checkpoint
from cpuinfer.config import EngineConfig
from cpuinfer.loading.start import start
from cpuinfer.mpi.launcher import launcher_command
from cpuinfer.mpi.world import World
from tests.checkpoint import run_models
from tests.checkpoint.cases import TOKENS
from tests.checkpoint.checks import assert_same_model
from tests.checkpoint.gguf.tiny import CONFIGS, FILES, SPLIT, WIDE, edited, fp8_model, rounded_model
from tests.checkpoint.reference import logits_of, random_model

ON_RANKS = ("qwen3.5", "gemma4", "mixtral", "deepseek-v2", "qwen4-moe")


def logits(path):
    config = EngineConfig(str(path), kv_cache_tokens=512, threads=1)
    with start(config, World.solo(), quiet=True) as loaded:
        return run_models.logits_in_chunks(loaded.runner, TOKENS, [len(TOKENS)])


def error_of(found, expected):
    """Of the median token, as 8-bit activations tip a few to other experts."""
    return np.median(np.abs(found - expected).max(-1)) / expected.std()


def as_floats(tensors):
    for tensor in tensors:
        data = gguf.dequantize(tensor.data, tensor.tensor_type)
        yield tensor._replace(data=data, tensor_type=gguf.GGMLQuantizationType.F32)


@pytest.mark.parametrize("name", CONFIGS)
def test_logits_agree_with_transformers_on_the_dequantised_weights(name, tmp_path):
    expected = logits_of(rounded_model(name))
    assert error_of(logits(FILES / f"{name}.gguf"), expected) < 0.15
    # Without 8-bit activations, a far smaller misreading shows.
    assert error_of(logits(edited(name, tmp_path / "f.gguf", {}, as_floats)), expected) < 0.015


def test_qwen4_in_fp8_with_an_mtp_layer_agrees_with_transformers():
    assert error_of(logits(FILES / "qwen4-fp8.gguf"), logits_of(fp8_model())) < 0.015


def with_whole_heads(tensors):
    """As the converter wrote latent attention at first."""
    floats, kind = {t.name: t.data for t in as_floats(tensors)}, gguf.GGMLQuantizationType.Q8_0
    for tensor in tensors:
        if "attn_k_b" in tensor.name:
            halves = floats[tensor.name].swapaxes(1, 2), floats[tensor.name.replace("k_b", "v_b")]
            data = gguf.quantize(np.vstack(np.concatenate(halves, 1)), kind)
            yield tensor._replace(
                name=tensor.name.replace("k_b", "kv_b"), data=data, tensor_type=kind
            )
        elif "attn_v_b" not in tensor.name:
            yield tensor


def test_an_older_file_of_latent_attention_agrees_too(tmp_path):
    sizes = {"key_length": 40, "value_length": 20, "key_length_mla": None, "value_length_mla": None}
    changes = {f"deepseek2.attention.{key}": size for key, size in sizes.items()}
    path = edited("deepseek-v2", tmp_path / "m.gguf", changes, with_whole_heads)
    assert error_of(logits(path), logits_of(rounded_model("deepseek-v2"))) < 0.15


def with_fused_qkv(tensors):
    """As the converter's --fuse-qkv leaves the layers that have all three."""
    by_name = {tensor.name: tensor for tensor in tensors}
    for name in [name for name in by_name if name.endswith("attn_v.weight")]:
        parts = [by_name.pop(name.replace("attn_v", f"attn_{role}")) for role in "qkv"]
        data = np.concatenate([part.data for part in parts])
        by_name[name] = parts[0]._replace(name=name.replace("attn_v", "attn_qkv"), data=data)
    assert len(by_name) < len(tensors)
    return list(by_name.values())


@pytest.mark.parametrize("name", ["llama3", "qwen3.5", "qwen4-moe", "gemma4"])
def test_queries_keys_and_values_may_be_one_tensor(name, tmp_path):
    fused = open_checkpoint(edited(name, tmp_path / "m.gguf", {}, with_fused_qkv))
    assert_same_model(fused, open_checkpoint(FILES / f"{name}.gguf"))


def test_a_split_file_of_mixed_types_is_read_from_any_part():
    parts = sorted(FILES.glob("wide-*"))
    checkpoint = open_checkpoint(parts[1])
    assert checkpoint.weight_files == tuple(parts)
    assert checkpoint.quantization == "GGUF Q4_K, Q5_0, Q6_K, Q8_0"
    stored = {t.name: t for part in parts for t in gguf.GGUFReader(part).tensors}
    for role, name in {"v": "attn_v", "o": "attn_output", "up": "ffn_up"}.items():
        matrix, tensor = checkpoint.tensors.matrix(role, 0), stored[f"blk.0.{name}.weight"]
        assert matrix.kind == tensor.tensor_type.name
        assert np.array_equal(matrix.read(0, matrix.shape[0]), tensor.data)
    unquantised = logits_of(random_model(WIDE))
    assert np.corrcoef(logits(SPLIT).ravel(), unquantised.ravel())[0, 1] > 0.95


def test_ranks_and_batches_give_the_same_bits(tmp_path):
    jobs = {name: {"model": str(FILES / f"{name}.gguf")} for name in ON_RANKS}
    (tmp_path / "jobs.json").write_text(json.dumps({"tokens": TOKENS, "jobs": jobs}))
    program = [sys.executable, run_models.__file__, tmp_path / "jobs.json", tmp_path / "out.json"]
    subprocess.run([*launcher_command(3), *program], timeout=500, check=True)
    for name, digests in json.loads((tmp_path / "out.json").read_text()).items():
        assert isinstance(digests, list) and len(set(digests)) == 1, digests
        assert np.array_equal(np.load(tmp_path / f"{name}.npy"), logits(jobs[name]["model"]))


def chat(path, **settings):
    with LLM(str(path), kv_cache_tokens=512, threads=1, **settings) as llm:
        params = SamplingParams(max_tokens=6, temperature=0)
        (result,) = llm.chat([{"role": "user", "content": "the"}], params)
        return list(result.prompt_token_ids), list(result.outputs[0].token_ids)


def test_a_file_chats_by_its_own_template_whatever_lies_beside_it(tmp_path):
    prompt, answer = chat(FILES / "llama3.gguf")
    assert prompt[0] == 0 and prompt[6:9:2] == [259, 1] and answer
    path = Path(shutil.copy(FILES / "llama3.gguf", tmp_path / "no suffix"))
    for name in ("config", "generation_config", "modules", "tokenizer", "tokenizer_config"):
        (tmp_path / f"{name}.json").write_text("another model's")
    (tmp_path / "chat_template.jinja").write_text("another model's")
    draft = str(FILES / "qwen3.gguf")
    assert chat(path, generation_config="auto", draft_model=draft) == (prompt, answer)


def test_another_tokenizer_stands_in_for_an_unknown_one(tmp_path):
    path = edited("llama3", tmp_path / "m.gguf", {"tokenizer.ggml.pre": "unheard-of"})
    assert chat(path, tokenizer=str(FILES / "qwen3.gguf")) == chat(FILES / "llama3.gguf")


def test_sampling_defaults_come_from_the_metadata(tmp_path):
    path = edited("llama3", tmp_path / "m.gguf", {"general.sampling.temp": 0.6})
    config = EngineConfig(str(path), generation_config="auto")
    assert sampling_defaults(path, config) == {"temperature": 0.6}


def test_the_tokens_that_a_file_suppresses_are_not_generated(tmp_path):
    def tokens(path):
        with LLM(path) as llm:
            (result,) = llm.generate("a", SamplingParams(temperature=0, ignore_eos=True))
        return set(result.outputs[0].token_ids)

    usual = tokens(FILES / "llama3.gguf")
    path = edited("llama3", tmp_path / "m.gguf", {"tokenizer.ggml.suppress_tokens": sorted(usual)})
    assert not tokens(path) & usual


def test_the_fingerprint_covers_every_part(tmp_path):
    def fingerprint(path):
        with start(EngineConfig(str(path), threads=1), World.solo(), quiet=True) as loaded:
            return loaded.fingerprint

    first, last = (Path(shutil.copy(part, tmp_path)) for part in sorted(FILES.glob("wide-*")))
    assert fingerprint(first) == fingerprint(SPLIT)
    data = bytearray(last.read_bytes())
    data[-40] ^= 1
    last.write_bytes(data)
    assert fingerprint(first) != fingerprint(SPLIT)
