"""`python -m tests.checkpoint.gguf.make_vocabularies LLAMA_CPP/models` writes llama.cpp's ids."""

import json
import sys
import tempfile
from pathlib import Path

import llama_cpp
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from cpuinfer.checkpoint.gguf.header import read_metadata
from cpuinfer.text.tokenizer.gguf import PRE_TOKENIZERS
from tests.checkpoint.gguf.tiny import FILES, edited, write_metadata

TEXTS = [
    "Hello world! I'm sure THEY'LL say it's camelCase, isn't it?",
    " leading,   three spaces\tand a tab \n\n\n  then\r\nlines  ",
    "1234567 + 89 = 3.14159;  42 x٣٤ Ⅻ a/b//\n/c",
    "def f(x):\n        return {'a': x[0]}  # done...\n",
    "Grüße, naïve cafe\u0301. Привет, 世界。こんにちは हिन्दी ไทย 🦙👍🏽",
    "<s>one</s> two<|im_end|>\n<think>three<bos><turn|><|tool_response>",
]
KEY = "tokenizer.ggml."


def write_bytes():
    """Trained without splitting, so that any other cut gives other ids."""
    made, alphabet = Tokenizer(models.BPE()), pre_tokenizers.ByteLevel.alphabet()
    made.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    texts = [text[at : at + size] for text in TEXTS for size in (2, 3) for at in range(len(text))]
    made.train_from_iterator(texts, trainers.BpeTrainer(vocab_size=900, initial_alphabet=alphabet))
    model = json.loads(made.to_str())["model"]
    tokens = [*sorted(model["vocab"], key=model["vocab"].get), "Ġleading"]  # No merge makes it.
    added = {"<s>": 3, "</s>": 3, "<|im_end|>": 3, "<think>": 4}
    values = {
        "model": "gpt2",
        "tokens": [token for token in tokens if token not in added] + list(added),
        "merges": [" ".join(pair) for pair in model["merges"]],
    }
    count = len(values["tokens"]) - len(added)
    values |= {"token_type": [1] * count + [*added.values()]}
    write("bytes", values | {"bos_token_id": count, "eos_token_id": count + 1})


def write_part(name, source):
    """Those tokens of a real vocabulary that the texts can use."""
    own = {k.removeprefix(KEY): v for k, v in read_metadata(source).values.items() if KEY in k}
    text = " ".join(["", *TEXTS, *(t.replace(">", "> ") for t in TEXTS)]).replace(" ", "▁")
    pairs = enumerate(zip(own["tokens"], own["token_type"], strict=True))
    kept = [i for i, (token, kind) in pairs if i < 5 or kind == 6 or token in text]
    own |= {key: [own[key][i] for i in kept] for key in ("tokens", "token_type", "scores")}
    own |= {key: kept.index(i) for key, i in own.items() if key.endswith("_id") and i in kept}
    if tokens := "merges" in own and set(own["tokens"]):
        own["merges"] = [pair for pair in own["merges"] if pair.replace(" ", "") in tokens]
    write(name, own)


def write(name, values):
    values = {"general.architecture": "llama"} | {KEY + key: v for key, v in values.items()}
    write_metadata(FILES / f"vocabulary-{name}.gguf", values)


def main(real):
    write_bytes()
    write_part("pieces", real / "ggml-vocab-llama-spm.gguf")
    write_part("gemma4", real / "ggml-vocab-gemma-4.gguf")
    cases = {pre: ("bytes", {KEY + "pre": pre}) for pre in PRE_TOKENIZERS}
    cases |= {"pieces": ("pieces", {}), "gemma4": ("gemma4", {})}
    cases["unspaced"] = "pieces", {KEY + "add_space_prefix": False, KEY + "add_bos_token": False}
    lines = []
    with tempfile.TemporaryDirectory() as folder:
        for case, (name, changes) in cases.items():
            path = edited(f"vocabulary-{name}", Path(folder, "v.gguf"), changes)
            params = llama_cpp.llama_model_default_params()
            params.vocab_only = True
            model = llama_cpp.llama_model_load_from_file(bytes(path), params)
            vocab, room, ids = (
                llama_cpp.llama_model_get_vocab(model),
                llama_cpp.llama_token * 999,
                [],
            )
            for data in map(str.encode, TEXTS):
                count = llama_cpp.llama_tokenize(vocab, data, len(data), out := room(), 999, 1, 1)
                ids.append(out[:count])
            lines.append(f'"{case}": {json.dumps([name, changes, ids], separators=",:")}')
    cases = ",\n".join(lines)
    (FILES / "ids.json").write_text(f'{{"texts": {json.dumps(TEXTS)}, "cases": {{\n{cases}\n}}}}\n')


if __name__ == "__main__":
    main(Path(sys.argv[1]))
