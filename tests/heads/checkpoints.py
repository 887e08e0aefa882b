"""Tiny checkpoints with draft heads, and the heads' logits in transformers."""

import numpy as np
import torch
import transformers
from transformers.modeling_layers import MtpModel

from tests.checkpoint.cases import TOKENS, gemma4
from tests.checkpoint.cases.plain import text
from tests.checkpoint.cases.recurrent import DELTA
from tests.checkpoint.checks import edited_tensors
from tests.checkpoint.gguf.tiny import CONFIGS
from tests.checkpoint.reference import hf_config, random_model, randomized
from tests.support.tiny import write_tokenizer

TARGETS = {
    "qwen3.5": CONFIGS["qwen3.5"],
    "qwen3.5-moe": CONFIGS["qwen3.5-moe"],
    "qwen4-moe": CONFIGS["qwen4-moe"] | {"model_type": "qwen4_moe_text"},
    "glm4-moe": CONFIGS["glm4-moe"],
    "deepseek-v3": CONFIGS["deepseek-v3"],
}
GEMMA4 = CONFIGS["gemma4"] | {"sliding_window": 100}
ASSISTANT = {
    "model_type": "gemma4_assistant",
    "backbone_hidden_size": 64,
    "text_config": GEMMA4
    | {"hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 2}
    | {"layer_types": [gemma4.SLIDING, gemma4.FULL], "use_double_wide_mlp": False}
    | {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0},
}
_QWEN = {
    "enorm": "pre_fc_norm_embedding",
    "hnorm": "pre_fc_norm_hidden",
    "eh_proj": "fc",
    "e_proj": "fc_embedding",
    "h_proj": "fc_hidden",
    "post_norm": "norm",
    "mtp_block": "layers.0",
}


def released_name(name, config):
    module, _, rest = name.partition(".")
    if config["model_type"].startswith("qwen"):
        return f"mtp.{_QWEN.get(module, module)}.{rest}"
    inner = name.removeprefix("mtp_block.").replace("post_norm", "shared_head.norm")
    return f"model.layers.{config['num_hidden_layers']}.{inner}"


def with_prediction_layer(name):
    """The target, the head's tensors, and its logits after each token but the first."""
    config = TARGETS[name]
    model = random_model(config)
    settings = model.config = hf_config(config)  # The layers that exist keep the first.
    settings.num_mtp_layers = 1
    if kinds := getattr(settings, "layer_types", None):
        settings.mtp_layer_types = kinds[-1:]
    settings.first_k_dense_replace = 0
    settings.ple_layer_ids = []
    head = MtpModel(model, 1)
    randomized(head.layers[0], config["model_type"])
    model.config = model.model.config
    tokens, states = torch.tensor([TOKENS]), []
    if "qwen4" in name:  # It reads the streams before they are mixed.
        model.model.layers[-1].register_forward_hook(lambda *call: states.append(call[-1]))
    with torch.no_grad():
        states.append(model.model(input_ids=tokens, use_cache=False).last_hidden_state)
        positions = torch.arange(len(TOKENS) - 1)[None]
        rows = head.eval().forward_layer(0, states[0][:, :-1], positions, None, tokens[:, 1:])
        logits = model.lm_head(rows)[0].numpy()
    tensors = {released_name(k, config): v for k, v in head.layers[0].state_dict().items()}
    return model, tensors, logits


def write_prediction_layer(name, folder):
    model, head, logits = with_prediction_layer(name)
    model.save_pretrained(folder)
    with edited_tensors(folder) as tensors:
        tensors |= head
    write_tokenizer(folder)
    return logits


def assistant_model():
    config = ASSISTANT | {"text_config": ASSISTANT["text_config"] | {"num_kv_shared_layers": 2}}
    model = transformers.AutoModelForCausalLM.from_config(hf_config(config), dtype=torch.float32)
    return randomized(model, "gemma4")


def write_assistant(target_folder, folder):
    """Returns the assistant's logits for two guesses after all of `TOKENS`."""
    target, assistant = random_model(GEMMA4), assistant_model()
    target.save_pretrained(target_folder)
    write_tokenizer(target_folder)
    assistant.save_pretrained(folder)
    logits = []
    with torch.no_grad():
        read = target.model(torch.tensor([TOKENS[:-1]]), return_shared_kv_states=True)
        state, token = read.last_hidden_state[:, -1:], torch.tensor([TOKENS[-1:]])
        for _ in range(2):
            guess = assistant(
                inputs_embeds=torch.cat([target.get_input_embeddings()(token), state], -1),
                position_ids=torch.tensor([[len(TOKENS) - 1]]),
                shared_kv_states=read.shared_kv_states,
            )
            state, token = guess.last_hidden_state, guess.logits.argmax(-1)
            logits.append(guess.logits[0, 0].numpy())
    return np.stack(logits)


def write_right_head(folder, **saving):
    """A hybrid whose head is a copy of its one layer that matters, and so needs its own keys."""
    config = text("qwen3_5_text", **DELTA | {"num_hidden_layers": 2}, max_position_embeddings=1024)
    model = random_model(config)
    weights = model.state_dict()
    for name in ("linear_attn.out_proj", "mlp.down_proj"):
        weights[f"model.layers.0.{name}.weight"].mul_(1e-3)
    embedding = weights["model.embed_tokens.weight"]
    embedding /= embedding.square().mean(-1, keepdim=True).sqrt()
    weights["model.layers.1.self_attn.o_proj.weight"].mul_(4)
    weights["model.layers.1.self_attn.q_norm.weight"].fill_(-0.5)
    weights["lm_head.weight"].mul_(4)
    size = config["hidden_size"]
    head = {k.replace("model.layers.1", "mtp.layers.0"): v for k, v in weights.items()}
    head = {name: tensor.clone() for name, tensor in head.items() if name.startswith("mtp.")}
    head["mtp.norm.weight"] = weights["model.norm.weight"].clone()
    head["mtp.fc.weight"] = torch.eye(size, 2 * size)
    head |= {f"mtp.pre_fc_norm_{x}.weight": torch.zeros(size) for x in ("embedding", "hidden")}
    model.save_pretrained(folder, state_dict=weights | head, **saving)
    write_tokenizer(folder)
    return folder
