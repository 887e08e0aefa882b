"""Each way of storing a tokenizer gives the ids of transformers."""

import base64
import json
import shutil

import pytest
from transformers import AutoTokenizer
from transformers.integrations.mistral.tokenizer import MistralConverter

from cpuinfer.errors import CpuinferError
from cpuinfer.text.tokenizer.tokenizer import load_tokenizer
from tests.support.tokenizers import write_llama_json

TEXTS = ["Hello world", " It's  2024,\n\n  cafe\u0301 😀<|endoftext|>x", "the</s>the <s> fox", ""]


def assert_same_ids(folder, size):
    ours, theirs = load_tokenizer(folder, size), AutoTokenizer.from_pretrained(folder)
    assert [ours.encode(text) for text in TEXTS] == [theirs.encode(text) for text in TEXTS]
    assert ours.eos_id == theirs.eos_token_id
    return ours


@pytest.mark.parametrize(
    ("model_type", "spaced"),
    [
        *((name, False) for name in ("llama", "idefics3", "llava_onevision")),
        *((name, True) for name in ("phi3", "mistral", "mixtral", "mistral3", "llava_next")),
    ],
)
def test_the_file_is_overruled_only_where_transformers_does_it(
    pieces_file, tmp_path, model_type, spaced
):
    write_llama_json(pieces_file, tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    ours = assert_same_ids(tmp_path, 400)
    assert ours.decode(ours.encode("</s>the")).endswith("</s> the") == spaced


@pytest.mark.parametrize("model_type", ["gpt2", "qwen2"])
def test_a_vocabulary_with_merges_needs_no_tokenizer_json(smol_folder, tmp_path, model_type):
    for name in "vocab.json", "merges.txt":
        shutil.copy(smol_folder / name, tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    (tmp_path / "added_tokens.json").write_text('{"</s>": 49152}')
    clean = assert_same_ids(tmp_path, 49153)
    merges = (tmp_path / "merges.txt").read_bytes()
    (tmp_path / "merges.txt").write_bytes(b"\xef\xbb\xbf" + merges.replace(b"\n", b"\r\n"))
    assert load_tokenizer(tmp_path, 49153).digest == clean.digest


def test_tekken_gives_the_ids_of_its_conversion_after_bos(smol, tmp_path):
    words = [data for token in range(300, 3000) if len(data := smol.token_bytes(token)) > 1]
    ranked = [*(bytes([byte]) for byte in range(256)), *words]
    file = {
        "config": {
            "pattern": r" ?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+|\s+",
            "default_vocab_size": 2500,
            "default_num_special_tokens": 30,
        },
        "vocab": [{"token_bytes": base64.b64encode(data).decode()} for data in ranked],
    }
    path = tmp_path / "tekken.json"
    path.write_text(json.dumps(file))
    unlisted = load_tokenizer(tmp_path, 2500)
    specials = [{"rank": i, "token_str": s} for i, s in enumerate(["<unk>", "<s>", "</s>"])]
    path.write_text(json.dumps(file | {"special_tokens": specials}))
    theirs = MistralConverter(str(path)).converted()
    for ours in unlisted, load_tokenizer(tmp_path, 2500):
        assert [ours.encode(text) for text in TEXTS] == [[1, *theirs.encode(t).ids] for t in TEXTS]
        assert (ours.eos_id, len(ours.special_ids)) == (2, 30)
    assert unlisted.encode("[INST][TOOL_CALLS]") == [1, 3, 9]


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"tekken.json": "{}"}, "not a Tekken tokenizer"),
        ({"vocab.json": "{}"}, "tokenizer_class"),
        ({"vocab.json": "{}", "config.json": '{"model_type": "gpt2"}'}, "merges.txt"),
        (
            {"vocab.json": "{}", "merges.txt": "a b", "config.json": '{"model_type": "gpt2"}'},
            "no BPE vocabulary",
        ),
    ],
)
def test_an_incomplete_tokenizer_is_refused_in_one_line(tmp_path, files, cause):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(CpuinferError, match=cause) as refusal:
        load_tokenizer(tmp_path, 100)
    assert "\n" not in str(refusal.value)
