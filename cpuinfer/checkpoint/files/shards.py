"""Finds the safetensors files that hold the tensors of a checkpoint's language model."""

import os
import re
import shlex
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Literal

from cpuinfer.checkpoint.config.fields import ConfigFields
from cpuinfer.checkpoint.files.safetensors import read_headers
from cpuinfer.checkpoint.files.text import read_json, unreadable
from cpuinfer.checkpoint.gguf.choice import gguf_hint
from cpuinfer.errors import CpuinferError

Fetch = Callable[[Sequence[str]], tuple[Path, ...]]  # From names of files to their local paths.
Component = Literal["text", "draft", "vision"]

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
_NUMBERED = re.compile(r"[^/]*-\d+-of-\d+\.safetensors")
_VISION = re.compile(
    r"(^|\.)(visual|vision_(tower|model|embedder)|embed_vision|multi_modal_projector|connector)\."
)
_AUDIO = re.compile(r"(^|\.)(audio_(tower|model|embedder)|embed_audio)\.")
_MTP = re.compile(r"(^|\.)mtp\.")
_KEYS = re.compile(r"\.self_attn\.[kv]_(proj|norm)\.")
_LAYER = re.compile(r"(?:^|\.)layers\.(\d{1,9})\.")
_CONVERT = (
    "import sys, transformers as t; _, old, new = sys.argv; "
    "t.AutoModelForCausalLM.from_pretrained(old).save_pretrained(new); "
    "t.AutoTokenizer.from_pretrained(old).save_pretrained(new)"
)


def weight_files(folder: Path, config: ConfigFields) -> tuple[Path, ...]:
    def find(wanted: Sequence[str]) -> tuple[Path, ...]:
        for name in wanted:
            if not os.path.isfile(folder / name):
                raise CpuinferError(f"{folder / name} is missing; download the checkpoint again")
        return tuple(folder / name for name in wanted)

    try:
        names = os.listdir(folder)
    except OSError as error:
        raise unreadable(folder, error) from None
    return gather(folder, names, str(folder), config, find)


def gather(
    folder: Path,
    names: Collection[str],
    source: str,
    config: ConfigFields,
    fetch: Fetch,
) -> tuple[Path, ...]:
    """Calls `fetch` on the weight files among `names`, the files of `source`.

    Their index, if they have one, must be in `folder` already.
    """
    if SINGLE in names:
        return fetch([SINGLE])
    weight_map = _read_index(folder / INDEX) if INDEX in names else {}
    indexed = set(weight_map.values())
    numbered = set(filter(_NUMBERED.fullmatch, names))
    # Those who shard a model anew often leave its old index beside the new files.
    if not weight_map or (indexed.isdisjoint(names) and _is_series(numbered)):
        return fetch(_unindexed(names, source))
    needed = {t: file for t, file in weight_map.items() if component_of(t, config) == "text"}
    files = fetch(sorted(set(needed.values())))
    if len(files) < len(indexed) and not needed.keys() <= read_headers(files).keys():
        return fetch(sorted(indexed))  # The index misplaces a tensor.
    return files


def component_of(tensor: str, config: ConfigFields) -> Component | None:
    """Says what a tensor is part of. Nothing needs those of audio, or a shared-KV layer's keys."""
    if _VISION.search(tensor):
        return "vision"
    if _MTP.search(tensor):
        return "draft"
    text = config.section("text_config") if config.get("text_config") else config
    kv_shared = text.integer("num_kv_shared_layers", 0, minimum=0) if _KEYS.search(tensor) else 0
    layer = _LAYER.search(tensor) if kv_shared or text.get("num_nextn_predict_layers") else None
    if layer and int(layer[1]) >= text.integer("num_hidden_layers", 2**31 - 1) - kv_shared:
        return None if kv_shared else "draft"
    return None if _AUDIO.search(tensor) else "text"


def component_files(folder: Path, config: ConfigFields, component: Component) -> list[str]:
    """Returns the shards that the folder's index, if it has one in use, gives a component."""
    if os.path.lexists(folder / SINGLE) or not os.path.lexists(folder / INDEX):
        return []
    weight_map = _read_index(folder / INDEX)
    if not any(os.path.lexists(folder / file) for file in set(weight_map.values())):
        return []
    return sorted({file for t, file in weight_map.items() if component_of(t, config) == component})


def _is_series(numbered: Collection[str]) -> bool:
    return {int(re.findall(r"\d+", name)[-1]) for name in numbered} == {len(numbered)}


def _unindexed(names: Collection[str], source: str) -> list[str]:
    found = sorted(n for n in names if n.endswith(".safetensors") and "/" not in n)
    series = {name.rpartition("-of-")[2] for name in found}
    if len(found) == 1 or (len(series) == 1 and all(map(_NUMBERED.fullmatch, found))):
        return found
    if found:
        raise CpuinferError(f"{source} has several safetensors files, but no {SINGLE} or {INDEX}")
    if any(re.fullmatch(r"pytorch_model.*\.bin|.*\.(pt|pth)", name) for name in names):
        raise CpuinferError(
            f"{source} has only pickled weights, which can run code when read; with torch and "
            f'transformers installed, convert them: python -c "{_CONVERT}" '
            f"{shlex.quote(source)} converted"
        )
    raise CpuinferError(f"{source} has no weights in safetensors files{gguf_hint(names)}")


def _read_index(index: Path) -> dict[str, str]:
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise CpuinferError(f"{index} has no weight_map")
    for name in weight_map.values():
        if not isinstance(name, str) or Path(name).is_absolute() or ".." in Path(name).parts:
            raise CpuinferError(f"{index} names {name!r}, which is not a file in its folder")
    return weight_map
