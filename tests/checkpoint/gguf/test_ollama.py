"""llama.cpp's tiny files, rewritten as Ollama's library has such models."""

import gguf
import numpy as np
import pytest

from cpuinfer.checkpoint.gguf.header import read_metadata
from cpuinfer.checkpoint.hub import locate
from cpuinfer.checkpoint.open import open_checkpoint
from cpuinfer.config import EngineConfig
from cpuinfer.loading.components import open_components
from cpuinfer.model.blocks.attention import Attention
from cpuinfer.text.tokenizer.tokenizer import load_tokenizer
from tests.checkpoint.checks import assert_same_model
from tests.checkpoint.gguf.tiny import FILES, edited, write_metadata

EXTRAS = ("v.blk.0.attn_out.weight", "a.conv1d.0.weight", "mm.0.weight", "mtp.fc.weight")
MISTRAL_KEYS = {
    "rope.scaling.yarn_log_multiplier": "rope.scaling.mscale_all_dim",
    "attention.temperature_scale": "rope.scaling_beta",
}
GEMMA_KEYS = {
    "rope.freq_base": "rope.global.freq_base",
    "rope.freq_base_swa": "rope.local.freq_base",
}
GLM_KEYS = {f"attention.{part}_length_mla": f"attention.{part}_length" for part in ("key", "value")}
GPT_OSS_KEYS = {"rope.scaling.type": None, "expert_feed_forward_length": None}
GPT_OSS_NAMES = {"attn_output": "attn_out", "sinks.weight": "sinks", "post_attention": "ffn"}
DT = {"ssm_dt.bias": "ssm_dt"}
LATENTS = {"latent_down": "latent_in", "latent_up": "latent_out"}
# A file, with Ollama's architecture, its keys (None if it has none), and its tensors' names.
BLOBS = {
    "gpt-oss": ("gptoss", GPT_OSS_KEYS, GPT_OSS_NAMES),
    "qwen2-vision": ("qwen25vl", {"rope.dimension_sections": "rope.mrope_section"}, {}),
    "qwen3-moe": ("qwen3vlmoe", {}, {}),
    "qwen3.5": ("qwen35", {}, DT),
    "qwen3-next": ("qwen3next", {}, DT),
    "gemma3": ("gemma3", GEMMA_KEYS, {}),
    "gemma4-moe": ("gemma4", {}, {"ffn_down_exps.scale": "ffn_gate_inp.per_expert_scale"}),
    "ministral3": ("mistral3", MISTRAL_KEYS, {}),
    "glm4-moe-lite": ("glm4moelite", GLM_KEYS, {}),
    "nemotron-latent-stacked": ("nemotron_h_omni", {"moe_latent_size": None}, LATENTS),
}


def write_blob(name, folder, change_tensors=list):
    architecture, keys, names = BLOBS[name]
    reader = gguf.GGUFReader(FILES / f"{name}.gguf")
    values = {key: f.contents() for key, f in reader.fields.items() if not key.startswith("GGUF.")}
    prefix = values["general.architecture"] + "."
    inner = {key.removeprefix(prefix): values.pop(key) for key in list(values) if prefix in key}
    for old, new in keys.items():
        value = inner.pop(old)
        if new:
            inner[new] = value
    values |= {f"{architecture}.{key}": value for key, value in inner.items()}
    tensors = change_tensors(reader.tensors)
    for old, new in names.items():
        assert any(old in tensor.name for tensor in tensors)
        tensors = [tensor._replace(name=tensor.name.replace(old, new)) for tensor in tensors]
    tensors += [tensors[0]._replace(name=extra) for extra in EXTRAS]
    values["general.architecture"] = architecture
    return write_metadata(folder / f"sha256-{'0f' * 32}", values, tensors)


@pytest.mark.parametrize("name", BLOBS)
def test_a_blob_is_the_model_that_llama_cpps_file_is(name, tmp_path):
    blob = open_checkpoint(locate(str(write_blob(name, tmp_path))))
    assert_same_model(blob, open_checkpoint(FILES / f"{name}.gguf"))
    assert blob.has_tower


def test_a_tower_inside_a_blob_is_left_out_with_a_notice(tmp_path):
    path = write_blob("gemma3", tmp_path)
    components = open_components(EngineConfig(str(path)), open_checkpoint(path), quiet=True)
    (notice,) = components.notices
    assert not components.tower and "no images" in notice and "--mmproj" in notice


def test_gpt_oss_may_keep_gate_and_up_interleaved(tmp_path):
    def interleave(tensors):
        by_name = {tensor.name: tensor for tensor in tensors}
        for name in [name for name in by_name if "ffn_gate_exps" in name]:
            gate, up = by_name.pop(name), by_name.pop(name.replace("gate", "up"))
            experts, rows, *rest = gate.data.shape
            data = np.stack([gate.data, up.data], 2).reshape(experts, 2 * rows, *rest)
            by_name[name] = gate._replace(name=name.replace("gate", "gate_up"), data=data)
        return list(by_name.values())

    blob = open_checkpoint(write_blob("gpt-oss", tmp_path, interleave))
    assert_same_model(blob, open_checkpoint(FILES / "gpt-oss.gguf"))


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("lfm2", {"lfm2.feed_forward_length": 12288}),
        ("qwen3", {"qwen3.rope.scaling.type": "default", "qwen3.rope.scaling.factor": 0.0}),
    ],
)
def test_keys_that_ollama_fills_in_loosely_change_nothing(name, changes, tmp_path):
    blob = open_checkpoint(edited(name, tmp_path / "blob", changes))
    assert blob.spec == open_checkpoint(FILES / f"{name}.gguf").spec


def test_gemma3_gets_the_corrections_that_ollama_makes(tmp_path):
    def ropes(changes):
        changes = {f"gemma3.{key}": value for key, value in changes.items()}
        changes["gemma3.context_length"] = 131072
        spec = open_checkpoint(edited("gemma3", tmp_path / "blob", changes)).spec
        return [attention.rope for attention in spec.blocks(Attention)]

    unscaled = {"rope.scaling.type": None, "rope.scaling.factor": None}
    assert ropes(unscaled | {"mm.tokens_per_image": 256}) == ropes({}) != ropes(unscaled)
    small = {"block_count": 26, "final_logit_softcapping": 30.0, "rope.local.freq_base": 1e4}
    values = {f"gemma3.{key}": value for key, value in small.items()}
    path = write_metadata(tmp_path / "1b", values | {"general.architecture": "gemma3"})
    assert read_metadata(path).get("gemma3.final_logit_softcapping") is None


def test_yarns_keys_have_other_names(tmp_path):
    def spec(key):
        changes = {f"mistral3.rope.scaling.{key}_{end}": 0.5 for end in ("fast", "slow")}
        return open_checkpoint(edited("ministral3", tmp_path / "blob", changes)).spec

    assert spec("beta") == spec("yarn_beta") != spec("unknown")


def test_all_listed_end_tokens_end_an_answer(tmp_path):
    path = edited("llama3", tmp_path / "blob", {"tokenizer.ggml.eos_token_ids": [2, 77]})
    assert open_checkpoint(path).eos_ids == open_checkpoint(FILES / "llama3.gguf").eos_ids | {77}


@pytest.mark.parametrize(
    ("architecture", "given", "meant"),
    [
        ("gptoss", "default", "gpt-4o"),
        ("mistral3", None, "tekken"),
        ("glm4moelite", "default", "glm4"),
        ("qwen25vl", "default", "qwen2"),
        ("llama", "default", "default"),
        ("mistral3", "llama-bpe", "llama-bpe"),
    ],
)
def test_a_default_pre_tokenizer_is_the_architectures(architecture, given, meant, tmp_path):
    values = {"general.architecture": architecture, "tokenizer.ggml.pre": given}
    assert read_metadata(write_metadata(tmp_path / "b", values)).get("tokenizer.ggml.pre") == meant


def test_gemma4s_tokenizer_is_not_the_sentencepiece_that_it_claims(tmp_path):
    claims = {"tokenizer.ggml.model": "llama", "tokenizer.ggml.pre": "gemma4"}
    blob = edited(
        "vocabulary-gemma4", tmp_path / "blob", claims | {"general.architecture": "gemma4"}
    )
    text = "<|turn>the  cat\n\nsat"
    expected = load_tokenizer(FILES / "vocabulary-gemma4.gguf", 2000).encode(text)
    assert load_tokenizer(blob, 2000).encode(text) == expected
