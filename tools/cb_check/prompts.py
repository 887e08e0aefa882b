"""The texts that the checks run on."""

import json
from pathlib import Path
from typing import Any

from cpuinfer.checkpoint.files.text import read_text
from cpuinfer.errors import CpuinferError

_TEXT_KEYS = ("system", "instructions", "prompt", "messages", "input", "content", "text")

DEFAULT_INPUT = "Once upon a time, there existed a little girl who liked to have adventures."

DEFAULT_PROMPTS = (
    "The three primary colours are",
    "def fibonacci(n):\n    if n < 2:",
    "Der Zug nach München fährt um 7:45 ab, und",
    "Q: Why does ice float on water?\nA:",
    "To bake bread, first",
)

PROSE = (
    "The ferry left the island at six, before the fog had lifted, and most of its passengers went "
    "straight below to sleep. Marta stayed on deck. She had made the crossing every week for nine "
    "years, carrying eggs and cheese to the market on the mainland, and she could tell from the "
    "sound of the engine when they were passing the reef. That morning the sound was wrong. The "
    "boat slowed, turned a little to the north, and then stopped altogether. A deckhand ran past "
    "with a coil of rope. Somewhere ahead a bell was ringing, though there was no buoy within two "
    "miles. When the fog thinned she saw a small fishing boat, low in the water, with an old man "
    "standing in the stern and striking a saucepan with a spanner. His battery had failed during "
    "the night, he told them later, and the tide had been carrying him out to sea for five hours. "
    "They gave him coffee and a blanket and towed his boat the rest of the way. The ferry arrived "
    "forty minutes late, and by then the best stalls had been taken, so Marta set up her table by "
    "the door, in the draught. She sold everything before noon, because everybody wanted to hear "
    "the story, and nobody liked to listen without buying something."
)


def read_prompts(path: Path) -> list[str]:
    """One prompt a line, as text or as JSON Lines. Blank lines are skipped."""
    # Not splitlines(), which also splits at characters that a prompt may hold, such as U+2028.
    # Files that were joined keep a byte order mark at each joint.
    numbered = enumerate((line.lstrip("\ufeff") for line in read_text(path).split("\n")), 1)
    lines = [(f"{path}, line {number}", line) for number, line in numbered if line.strip()]
    if not lines:
        raise CpuinferError(f"{path} holds no prompts.")
    suffix = path.suffix.lower()
    if suffix in (".jsonl", ".ndjson", ".json") or isinstance(_parsed(lines[0][1]), dict):
        return [checked_text(_json_prompt(line, place), place) for place, line in lines]
    return [checked_text(line, place) for place, line in lines]


def checked_text(text: str, place: str) -> str:
    if not text:
        raise CpuinferError(f"{place}: the prompt is empty.")
    if "\0" in text or any("\ud800" <= character <= "\udfff" for character in text):
        raise CpuinferError(f"{place}: the prompt is not UTF-8 text.")
    return text


def _parsed(line: str) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError):
        return None


def _request_text(body: Any) -> str | None:
    """The text of a request in a batch file: its prompts or messages, one after the other."""

    def texts(value: Any) -> list[str]:
        if isinstance(value, dict):
            value = [value.get(key) for key in _TEXT_KEYS]
        if isinstance(value, list):
            return [text for item in value for text in texts(item)]
        return [value] if isinstance(value, str) else []

    return "\n\n".join(texts(body)) or None


def _json_prompt(line: str, place: str) -> str:
    value = _parsed(line)
    if isinstance(value, dict):
        value = (
            _request_text(value["body"])
            if "body" in value
            else value.get("prompt", value.get("text"))
        )
    if not isinstance(value, str):
        raise CpuinferError(
            f'{place}: expected a JSON string, an object with a "prompt" or "text" string, '
            "or a batch request that holds text."
        )
    return value
