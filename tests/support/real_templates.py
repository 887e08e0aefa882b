"""Models' own chat templates, from the installed `trl`, and conversations that clients send."""

import json
import re
from importlib.metadata import distribution
from pathlib import Path

from cpuinfer.text.chat.template import load_template
from cpuinfer.text.tokenizer.tokenizer import load_tokenizer
from tests.support.tiny import byte_tokenizer

FOLDER = Path(distribution("trl").locate_file("trl/chat_templates"))
_SUPPORTED = re.compile(
    r"deepseek_r1|deepseekv3|gemma|glm4|gptoss|idefics3|lfm2|llama3|llava|mistral(?!_large_4)"
    r"|nemotron|phi3|phi4|qwen|smollm|smolvlm"
)
NAMES = sorted(
    path.stem
    for path in FOLDER.glob("*.jinja")
    if _SUPPORTED.match(path.stem) and not path.stem.endswith("_training")
)
DATE = {"current_date": "2025-01-31"}

_SPECIAL = r'<\|[\w"]+\|>|<\|\w+>|<\w+\|>|<\uff5c[^>]+>|\[/?[A-Z_]{3,}\]|<\w+_of_\w+>'
_ADDED = r"</?(?:think|tool_call|tool_response|arg_key|arg_value)>"


def load_real(source, folder):
    """Load a template with a tokenizer that has a token for each byte and each of its markers."""
    added = dict.fromkeys(["<s>", "</s>", *re.findall(_SPECIAL, source)], True)
    if "<|tool_list_start|>" in source or "keep_past_thinking" in source:  # LFM2's vocabulary.
        added |= {"<|tool_call_start|>": True, "<|tool_call_end|>": True}
    added |= dict.fromkeys(re.findall(_ADDED, source), False)
    file = byte_tokenizer()
    file["added_tokens"] = [
        file["added_tokens"][0] | {"id": token, "content": text, "special": added[text]}
        for token, text in enumerate(added, 256)
    ]
    config = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": source}
    (folder / "tokenizer.json").write_text(json.dumps(file))
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return load_template(load_tokenizer(folder, 256 + len(added)), default_kwargs=DATE)


def conversation(letters):
    """Make messages from letters, each with a word of its own that matches `w\\d+w`.

    S, D, U and A are the system, developer, user and assistant; in lower case, they say nothing.
    C is a call, B a call with text beside it, and P two calls. R is the result of the first call
    that has none.
    """
    roles = {"S": "system", "D": "developer", "U": "user", "R": "tool"}
    messages, waiting = [], []
    for i, letter in enumerate(letters):
        content = f"w{i}w" if letter in "SDUABR" else ""
        message = {"role": roles.get(letter.upper(), "assistant"), "content": content}
        if letter in "BCP":
            numbers = [100 + i, 200 + i] if letter == "P" else [100 + i]
            message["tool_calls"] = [
                {
                    "id": f"toolu_0123456789{number}",
                    "type": "function",
                    "function": {"name": "weather", "arguments": {"city": f"w{number}w"}},
                }
                for number in numbers
            ]
            waiting = [call["id"] for call in message["tool_calls"]]
        if letter in "Rr":
            message["tool_call_id"] = waiting.pop(0) if waiting else "call_unknown"
        messages.append(message)
    return messages


def words(value):
    return set(re.findall(r"w\d+w|777\d", str(value)))


def _tool(name, parameters, **more):
    return {"type": "function", "function": {"name": name, **more, "parameters": parameters}}


def _object(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)[:1]}


WEATHER = _tool(
    "weather", _object(city={"type": "string", "description": "Where."}), description="w99w"
)
_ITEM = _object(w1w={"type": "string", "description": "w2w"}, w3w={"enum": ["w4w", "w5w"]})
# Schemas of the kinds that coding agents and MCP servers send.
SCHEMAS = {
    "default beside enum": _object(w1w={"type": "integer", "enum": [7771, 7772], "default": 7772}),
    "null default": _object(w1w={"type": "string", "enum": ["w2w", None], "default": None}),
    "oneOf": _object(w1w={"oneOf": [{"const": "w2w"}, {"type": "number"}], "default": 1}),
    "anyOf": _object(w6w={"anyOf": [_ITEM, {"type": "null"}], "default": None}),
    "optional": _object(w1w={"anyOf": [{"type": "string"}, {"type": "null"}], "title": "T"}),
    "ref": _object(w6w={"$ref": "#/$defs/item"}) | {"$defs": {"item": _ITEM}},
    "recursive": _object(w1w={"type": "array", "items": {"$ref": "#"}, "description": "w2w"}),
    "list of types": _object(w1w={"type": ["string", "null"], "description": "w2w"}),
    "list of item types": _object(w1w={"type": "array", "items": {"type": ["string", "number"]}}),
    "array of objects": _object(w6w={"type": "array", "items": _ITEM, "description": "w7w"}),
    "array of anything": _object(w1w={"type": "array"}, w2w={"type": "array", "items": {}}),
    "tuple": _object(w1w={"type": "array", "items": [{"type": "string"}, {"type": "number"}]}),
    "nested": _object(w6w=_ITEM) | {"additionalProperties": False, "$schema": "draft-07"},
    "map": _object(w6w={"type": "object", "additionalProperties": _ITEM}),
    "anything": _object(w1w={}, w2w=True, w3w={"description": "w4w"}),
    "keywords as names": _object(
        **{
            name: {"type": "string", "description": f"w{i}w"}
            for i, name in enumerate(["type", "description", "items", "properties", "required"])
        }
    ),
    "union at the top": {"anyOf": [_ITEM, _object(w6w={"type": "boolean"})]},
    "no properties": {"type": "object"},
    "empty": {},
    "null": None,
}


def schema_tools():
    """Each schema as a tool without a description, and a tool that has only a name."""
    tools = {name: _tool("w90w", schema) for name, schema in SCHEMAS.items()}
    tools["described"] = _tool("w90w", SCHEMAS["ref"], description="w91w\nw92w")
    return tools | {"bare": {"type": "function", "function": {"name": "w90w"}}}
