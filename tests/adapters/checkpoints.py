"""Random adapters that PEFT makes and saves, and the logprobs that it computes with them."""

import zlib

import numpy as np
import peft
import torch

from cpuinfer import LoRARequest, SamplingParams
from tests.checkpoint.cases import TOKENS
from tests.checkpoint.gguf.tiny import FILES

GGUF_FILES = FILES / "adapters"
LLAMA_MODULES = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]
DELTA_MODULES = [*LLAMA_MODULES, "out_proj", *(f"in_proj_{x}" for x in ("qkv", "z", "a", "b"))]
GGUF_ADAPTERS = {"llama3": LLAMA_MODULES, "qwen3.5": DELTA_MODULES}


def random_adapter(model, folder, seed=0, **settings):
    """Wrap the model, and save its adapter."""
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | settings)
    adapted = peft.get_peft_model(model, config)
    for name, parameter in adapted.named_parameters():
        if "lora_" in name:
            random = np.random.default_rng([seed, zlib.crc32(name.encode())])
            values = 0.1 * random.standard_normal(parameter.shape)
            parameter.data = torch.from_numpy(values).half().float()
    adapted.save_pretrained(folder)
    return adapted.eval()


def theirs(model, tokens=TOKENS):
    ids = torch.tensor([tokens])
    with torch.no_grad():
        logprobs = model(input_ids=ids, use_cache=False).logits[0, :-1].log_softmax(-1)
    return logprobs.gather(1, ids[0, 1:, None])[:, 0].numpy()


def ours(llm, path=None, tokens=TOKENS):
    request = path and LoRARequest("adapter", 1, path)
    return np.array(llm.score(tokens, lora_request=request)[0].logprobs)


def greedy(tokens=8):
    return SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, logprobs=1)
