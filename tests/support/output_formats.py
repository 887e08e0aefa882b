"""Each family's way of chatting: a template of its shape, and a tokenizer with its markers."""

import json
import re
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from tests.support.tiny import SPECIAL, byte_tokenizer

TEMPLATES = Path(__file__).with_name("templates")
_SPECIAL = r'<\|[\w"]+\|>|<\|\w+>|<\w+\|>|<\uff5c[^>]+>|\[/?[A-Z_]+\]'
_ADDED = r"</?(?:think|tool_call|arg_key|arg_value)>"  # Single tokens, but not special ones.
_UNWRITTEN = {"gpt_oss": "<|constrain|>", "llama3": "<|python_tag|>", "granite": "<tool_call>"}


def write_tokenizer(folder, family, words=()):
    """A token a byte, then the family's markers and `words`. Gives the number of tokens."""
    source = (TEMPLATES / f"{family}.jinja").read_text()
    markers = source + _UNWRITTEN.get(family, "")
    special = dict.fromkeys([*SPECIAL, *re.findall(_SPECIAL, markers)], True)
    added = special | dict.fromkeys([*re.findall(_ADDED, markers), *words], False)
    file = byte_tokenizer()
    file["added_tokens"] = [
        file["added_tokens"][0] | {"id": token, "content": text, "special": added[text]}
        for token, text in enumerate(added, 256)
    ]
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>"}
    folder.mkdir(exist_ok=True)
    (folder / "tokenizer.json").write_text(json.dumps(file))
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"chat_template": source}))
    return 256 + len(added)


PARAMETERS = {
    "type": "object",
    "properties": {
        "city": {"type": "string"},
        "days": {"type": "integer"},
        "exact": {"type": "boolean"},
        "place": {"$ref": "#/$defs/place"},
        "tags": {"type": "array", "items": {"type": "string"}},
        "zip": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    },
    "required": ["city"],
    "$defs": {"place": {"type": "object", "properties": {"x": {"type": "number"}}}},
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": PARAMETERS}},
    {"type": "function", "function": {"name": "now"}},
]
ARGUMENTS = {
    "city": 'Tromsø "N"',
    "days": 3,
    "exact": True,
    "place": {"x": -1.5},
    "tags": ["a", "b"],
    "zip": "9008",
}
CALLS = [("weather", ARGUMENTS), ("now", {})]

_JSON = json.dumps(ARGUMENTS, ensure_ascii=False)
_OBJECTS = [
    f'{{"name": "weather", "arguments": {_JSON}}}',
    '{"name": "now", "arguments": {}}',
]
_VALUES = ['Tromsø "N"', "3", "true", '{"x": -1.5}', '["a", "b"]', "9008"]
_PAIRS = list(zip(ARGUMENTS, _VALUES, strict=True))


def _deepseek(text):
    return re.sub(r"<([a-z ]+)>", lambda m: f"<\uff5ctool {m[1]}\uff5c>".replace(" ", "▁"), text)


# How each family writes `CALLS`, or the first if it makes one at a time.
WRITTEN = {
    "qwen3": "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in _OBJECTS),
    "qwen3_5": "<tool_call>\n<function=weather>\n"
    + "".join(f"<parameter={k}>\n{v.replace('true', 'True')}\n</parameter>\n" for k, v in _PAIRS)
    + "</function>\n</tool_call>\n<tool_call>\n<function=now>\n</function>\n</tool_call>",
    "glm": "<tool_call>weather"
    + "".join(f"<arg_key>{k}</arg_key><arg_value>{v}</arg_value>" for k, v in _PAIRS)
    + "</tool_call><tool_call>now</tool_call>",
    "gemma4": '<|tool_call>call:weather{city:<|"|>Tromsø "N"<|"|>,days:3,exact:true,place:{x:-1.5},'
    'tags:[<|"|>a<|"|>,<|"|>b<|"|>],zip:<|"|>9008<|"|>}<tool_call|>'
    "<|tool_call>call:now{}<tool_call|>",
    "gpt_oss": f" to=functions.weather<|channel|>commentary json<|message|>{_JSON}",
    "lfm2": "<|tool_call_start|>[weather(city='Tromsø \"N\"', days=3, exact=True, "
    "place={\"x\": -1.5}, tags=['a', 'b'], zip='9008'), now()]<|tool_call_end|>",
    "deepseek_v31": _deepseek(
        f"<calls begin><call begin>weather<sep>{_JSON}<call end>"
        "<call begin>now<sep>{}<call end><calls end>"
    ),
    "deepseek_r1": _deepseek(
        f"<calls begin><call begin>function<sep>weather\n```json\n{_JSON}\n```<call end>\n"
        "<call begin>function<sep>now\n```json\n{}\n```<call end><calls end>"
    ),
    "ministral": f"[TOOL_CALLS]weather[ARGS]{_JSON}[TOOL_CALLS]now[ARGS]{{}}",
    "mistral": f"[TOOL_CALLS][{', '.join(_OBJECTS)}]",
    "llama3": _OBJECTS[0].replace("arguments", "parameters"),
    "granite": f"<tool_call>[{', '.join(_OBJECTS)}]",
}
# What each writes around reasoning, after a prompt that has thinking on, and then before content.
THINKING = {
    "qwen3": ("<think>\n", "\n</think>\n\n", ""),
    "qwen3_5": ("", "\n</think>\n\n", ""),
    "glm": ("", "</think>", ""),
    "gemma4": ("<|channel>thought\n", "\n<channel|>", ""),
    "gpt_oss": (
        "<|channel|>analysis<|message|>",
        "<|end|><|start|>assistant",
        "<|channel|>final<|message|>",
    ),
    "lfm2": ("<think>", "</think>", ""),
    "deepseek_v31": ("", "</think>", ""),
    "deepseek_r1": ("", "\n</think>\n\n", ""),
    "ministral": ("[THINK]", "[/THINK]", ""),
}


def calls_of(family):
    return CALLS[:1] if family in ("gpt_oss", "llama3") else CALLS


def write_sayer(folder, size, answers):
    """A one-layer GPT-2 for `write_tokenizer`'s folder, which goes by position alone.

    `answers` maps a prompt's length to the ids that follow it. Everywhere else it ends its turn.
    """
    width, context, eos = -(-size // 32) * 32, 2048, 256 + SPECIAL.index("<|im_end|>")
    said = np.full(context, eos)
    for length, ids in answers.items():
        said[length - 1 : length - 1 + len(ids)] = ids
    basis = np.eye(width)
    tensors = {"wte.weight": basis[:size], "wpe.weight": 8 * basis[said]}
    for norm in "h.0.ln_1", "h.0.ln_2", "ln_f":
        tensors |= {f"{norm}.weight": np.full(width, 4), f"{norm}.bias": np.zeros(width)}
    for name, shape in {
        "attn.c_attn": (width, 3 * width),
        "attn.c_proj": (width, width),
        "mlp.c_fc": (width, 32),
        "mlp.c_proj": (32, width),
    }.items():
        tensors |= {f"h.0.{name}.weight": np.zeros(shape), f"h.0.{name}.bias": np.zeros(shape[1])}
    save_file({k: v.astype(np.float16) for k, v in tensors.items()}, folder / "model.safetensors")
    config = {"model_type": "gpt2", "vocab_size": size, "n_positions": context, "n_inner": 32}
    config |= {"n_embd": width, "n_head": width // 32, "n_layer": 1, "eos_token_id": eos}
    (folder / "config.json").write_text(json.dumps(config))
