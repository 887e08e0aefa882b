"""Each family's tower and processor against transformers', and under cb_check."""

import re

import numpy as np
import pytest
import torch

from cpuinfer import LLM, SamplingParams
from cpuinfer.cb_check import local
from cpuinfer.cb_check.images import image_scenarios
from tests.checkpoint.checks import edited_tensors
from tests.images.checkpoints import (
    FAMILIES,
    GGUF_FAMILIES,
    GGUF_FILES,
    conversation,
    picture,
    reference_logprobs,
    write_family,
)
from tests.support.checking import check

PICTURES = [picture(150, 61), picture(19, 23, seed=1)]


def error_of(name, model, llm, pictures=PICTURES, their_pictures=None):
    messages = conversation("Compare ", pictures[0], " with ", *pictures[1:], "?")
    params = SamplingParams(
        temperature=0, max_tokens=6, ignore_eos=True, logprobs=20, allowed_token_ids=range(256)
    )
    (result,) = llm.chat(messages, params)
    prompt, answer = result.prompt_token_ids, result.outputs[0]
    theirs = reference_logprobs(name, model, prompt + answer.token_ids, their_pictures or pictures)
    return max(
        abs(ours.logprob - row[token])
        for row, top in zip(theirs[len(prompt) - 1 :], answer.logprobs, strict=False)
        for token, ours in top.items()
    )


@pytest.mark.parametrize("name", FAMILIES)
def test_logprobs_are_those_of_transformers(name, tmp_path):
    model = write_family(name, tmp_path)
    with LLM(tmp_path, quiet=True) as llm:
        assert error_of(name, model, llm) < 0.01
        mirrored = [np.asarray(PICTURES[0])[:, ::-1].copy(), PICTURES[1]]
        assert error_of(name, model, llm, PICTURES, mirrored) > 0.02


def test_llama_sees_neighbouring_images_together_also_in_fp8(tmp_path):
    model, modules = write_family("mllama", tmp_path), r"language_model.*_proj\.weight"
    for key, weight in model.state_dict().items():
        if re.search(modules, key):
            weight.copy_((weight * 64).to(torch.float8_e4m3fn).float() / 64)
    model.save_pretrained(tmp_path)
    with edited_tensors(tmp_path) as tensors:
        for key in [key for key in tensors if re.search(modules, key)]:
            tensors[key] = (tensors[key] * 64).to(torch.float8_e4m3fn)
            tensors[f"{key}_scale"] = torch.full((len(tensors[key]), 1), 1 / 64)
    weights = {"num_bits": 8, "type": "float", "strategy": "channel"}
    scheme = {"quant_method": "compressed-tensors", "format": "float-quantized"}
    scheme["config_groups"] = {"group_0": {"targets": ["Linear"], "weights": weights}}
    pictures = [picture(40, 44), picture(20, 90), picture(47, 9)]
    with LLM(tmp_path, hf_overrides={"quantization_config": scheme}, quiet=True) as llm:
        assert error_of("mllama", model, llm, pictures) < 0.01


@pytest.mark.parametrize("name", GGUF_FAMILIES)
def test_a_projector_beside_a_gguf_file_gives_the_same(name, tmp_path):
    model = write_family(name, tmp_path)
    path = GGUF_FILES / name / "model.gguf"
    tokens = {"image_max_tokens": GGUF_FAMILIES[name]}  # A projector does not have its limits.
    if name == "idefics3":  # This file's vocabulary does not show that it may have one.
        tokens["mmproj"] = path.with_name("mmproj-F16.gguf")
    with LLM(path, tokenizer=tmp_path, dtype="fp16", quiet=True, **tokens) as llm:
        assert error_of(name, model, llm, [PICTURES[0], picture(70, 90)]) < 0.01


@pytest.mark.parametrize(
    "name", ["idefics3", "qwen3", "qwen4-moe", "gemma3", "gemma4-moe", "mllama"]
)
def test_no_event_changes_a_bit(name, tmp_path, monkeypatch):
    write_family(name, tmp_path)
    monkeypatch.setattr(local, "SCENARIOS", [image_scenarios])
    status, scenarios = check("--model", tmp_path)
    assert status == 0, scenarios
    assert sum("image" in key and s["status"] == "pass" for key, s in scenarios.items()) == 3


@pytest.mark.parametrize("name", ["qwen3", "gemma4-moe", "mllama"])
def test_ranks_give_the_same_bits(name, tmp_path):
    write_family(name, tmp_path)
    status, scenarios = check("--model", tmp_path, "--ranks", "1,2,3", "--enable-lora")
    assert status == 0, scenarios
    assert scenarios["3 ranks against 1"]["status"] == "pass"


@pytest.mark.parametrize("name", ["qwen3", "mllama"])
def test_a_tower_leaves_text_its_bits(name, tmp_path):
    write_family(name, tmp_path)
    params = SamplingParams(temperature=0, logprobs=2, prompt_logprobs=1)
    with LLM(tmp_path, quiet=True) as llm:
        whole = llm.generate("Only text here.", params)[0]
    with LLM(tmp_path, quiet=True, language_model_only=True) as llm:
        text_only = llm.generate("Only text here.", params)[0]
    assert (whole.prompt_logprobs, whole.outputs) == (text_only.prompt_logprobs, text_only.outputs)
