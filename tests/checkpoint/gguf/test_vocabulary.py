import json

import pytest

from cpuinfer.checkpoint.gguf.header import read_metadata
from cpuinfer.checkpoint.gguf.tokens import end_ids
from cpuinfer.text.tokenizer.gguf import PRE_TOKENIZERS
from cpuinfer.text.tokenizer.tokenizer import load_tokenizer
from tests.checkpoint.checks import refused
from tests.checkpoint.gguf.tiny import FILES, edited

RECORD = json.loads((FILES / "ids.json").read_text())


@pytest.mark.parametrize("case", [*PRE_TOKENIZERS, "pieces", "unspaced", "gemma4"])
def test_ids_equal_llama_cpps_and_spell_the_text(case, tmp_path):
    name, changes, expected = RECORD["cases"][case]
    tokenizer = load_tokenizer(edited(f"vocabulary-{name}", tmp_path / "v.gguf", changes), 2000)
    for text, ids in zip(RECORD["texts"], expected, strict=True):
        doubled = ids[:2] == [tokenizer.bos_id] * 2  # We add no second one.
        assert tokenizer.encode(text) == ids[doubled:]
    for text in RECORD["texts"][:-1]:
        assert tokenizer.decode(tokenizer.encode(text), skip_special_tokens=True) == text


@pytest.mark.parametrize(("key", "value"), [("pre", "chameleon"), ("pre", None), ("model", "t5")])
def test_an_unknown_tokenizer_is_refused(key, value, tmp_path):
    path = edited("llama3", tmp_path / "m.gguf", {f"tokenizer.ggml.{key}": value})
    with refused(f"tokenizer.ggml.{key}", value or "null", "--tokenizer"):
        load_tokenizer(path, 300)


@pytest.mark.parametrize(
    ("tokens", "kinds", "ends"),
    [
        (["<|end|>", "</s>", "a", "<|eot_id|>"], [4, 3, 1, 3], {0, 1, 2, 3}),
        (["<|end|>", "<|call|>", "a", "<|return|>"], [3, 3, 1, 3], {1, 2, 3}),
        (["<eos>", "</s>", "a", "<|im_start|>"], [1, 4, 1, 3], {2}),
    ],
)
def test_end_tokens_are_those_named_and_those_spelled_so(tokens, kinds, ends, tmp_path):
    changes = {"tokenizer.ggml.tokens": tokens, "tokenizer.ggml.token_type": kinds}
    assert end_ids(read_metadata(edited("llama3", tmp_path / "m.gguf", changes))) == ends
