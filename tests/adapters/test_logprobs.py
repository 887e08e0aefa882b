"""Adapters give PEFT's logprobs, whoever saved them and however the base is held."""

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from cpuinfer import LLM
from tests.adapters.checkpoints import (
    DELTA_MODULES,
    GGUF_ADAPTERS,
    GGUF_FILES,
    LLAMA_MODULES,
    ours,
    random_adapter,
    theirs,
)
from tests.checkpoint.cases import CASES
from tests.checkpoint.gguf.tiny import FILES, rounded_model
from tests.checkpoint.reference import random_model
from tests.support.models import SMOL
from tests.support.tiny import write_tokenizer

STACKS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
PATTERNS = {"rank_pattern": {"q_proj": 20, r"layers\.1\..*down_proj": 2}}
PATTERNS |= {"alpha_pattern": {r"^model.layers.0.self_attn.v_proj": 16, "v_proj": 2}}
ADAPTERS = {
    "rsLoRA and patterns": ("llama3", {"use_rslora": True, **PATTERNS}),
    "some layers": ("llama-biases", {"target_modules": ["up_proj"], "layers_to_transform": [1]}),
    "the output head": ("llama", {"target_modules": ["lm_head", "k_proj"]}),
    "a tied output head": ("gemma2", {"target_modules": ["lm_head"]}),
    "fused matrices": ("phi3", {}),
    "interleaved RoPE": ("glm4", {}),
    "transposed matrices": ("gpt2", {"fan_in_fan_out": True}),
    "a hybrid": ("qwen3.5", {"target_modules": DELTA_MODULES}),
    "a model with a tower": ("gemma3-vision", {"target_modules": r".*language.*_proj"}),
    "experts": ("qwen3-moe", {"target_modules": ["q_proj"], "target_parameters": STACKS}),
    "transposed experts": ("gpt-oss", {"target_modules": ["o_proj"], "target_parameters": STACKS}),
    "a shared expert": ("qwen3.5-moe", {"target_modules": r".*shared_expert\.\w+_proj"}),
    "latent attention": ("deepseek-v3", {"target_modules": r".*(q_[ab]|o)_proj|.*with_mqa"}),
}


def error(one, other):
    return np.quantile(np.abs(one - other), 0.9)  # A near tie between experts may go either way.


@pytest.mark.parametrize(("case", "settings"), ADAPTERS.values(), ids=ADAPTERS)
def test_an_adapter_gives_pefts_logprobs(case, settings, tmp_path):
    model = random_model(CASES[case].config)
    model.save_pretrained(write_tokenizer(tmp_path))
    plain = theirs(model)
    adapted = theirs(random_adapter(model, tmp_path / "adapter", **settings))
    with LLM(tmp_path, enable_lora=True, quiet=True) as llm:
        assert error(ours(llm, tmp_path / "adapter"), adapted) < 0.005
        assert error(ours(llm), plain) < 0.005
    assert error(plain, adapted) > 0.05


@pytest.mark.parametrize("name", GGUF_ADAPTERS)
def test_either_format_of_adapter_goes_on_either_format_of_base(name, tmp_path):
    model = rounded_model(name)
    model.save_pretrained(write_tokenizer(tmp_path))
    folder = tmp_path / "adapter"
    expected = theirs(random_adapter(model, folder, target_modules=GGUF_ADAPTERS[name]))
    for base, tolerance in ((tmp_path, 0.005), (FILES / f"{name}.gguf", 0.1)):
        with LLM(base, enable_lora=True, quiet=True) as llm:
            converted = ours(llm, GGUF_FILES / f"{name}.gguf")
            assert converted.tolist() == ours(llm, folder).tolist()
            assert error(converted, expected) < tolerance < error(ours(llm), expected) / 4


def test_experts_may_have_a_module_each(tmp_path):
    """As transformers 4 had them. The reference is the same weights in PEFT's stacks."""

    model = random_model(CASES["qwen3-moe"].config)
    model.save_pretrained(write_tokenizer(tmp_path))
    folder = tmp_path / "adapter"
    expected = theirs(
        random_adapter(model, folder, target_modules=[], target_parameters=STACKS[1:])
    )
    apart = {}
    for key, stack in load_file(folder / "adapter_model.safetensors").items():
        parts = stack.unflatten(0, (-1, 4)) if "lora_A" in key else stack.unflatten(1, (4, -1))
        for expert, part in enumerate(parts.unbind(0 if "lora_A" in key else 2)):
            apart[key.replace("experts.", f"experts.{expert}.down_proj.")] = (
                part.contiguous().clone()
            )
    save_file(apart, folder / "adapter_model.safetensors")
    with LLM(tmp_path, enable_lora=True, quiet=True) as llm:
        assert error(ours(llm, folder), expected) < 0.005


def test_a_trained_adapter_is_as_exact_as_its_base(tmp_path):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    text = "The lighthouse keeper of Quillon Bay keeps eleven purple goats and a brass telescope."
    tokens = transformers.AutoTokenizer.from_pretrained(SMOL).encode(text)
    plain, ids = theirs(model, tokens), torch.tensor([tokens])
    model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules=LLAMA_MODULES))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    for _ in range(4):
        model(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(tmp_path)
    trained = theirs(model.eval(), tokens)
    assert trained.sum() > plain.sum() + 10
    with LLM(SMOL, enable_lora=True, quiet=True) as llm:
        own_error = np.abs(ours(llm, None, tokens) - plain).max()
        adapted = ours(llm, tmp_path, tokens)
    assert np.abs(adapted - trained).max() < 2 * own_error < 0.2
    with LLM(tmp_path, quiet=True) as llm:  # It finds its base.
        assert ours(llm, None, tokens).tolist() == adapted.tolist()
