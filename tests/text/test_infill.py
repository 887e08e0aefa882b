import json

import gguf
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cpuinfer.text.infill import SourceFile, find_infill_template
from cpuinfer.text.output.dedent import StopAtDedent
from cpuinfer.text.tokenizer.tokenizer import load_tokenizer
from tests.support.tiny import byte_tokenizer

QWEN = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"]
PROJECT = ["<|repo_name|>", "<|file_sep|>"]
FAMILIES = {
    "Qwen": QWEN,
    "StarCoder": ["<fim_prefix>", "<fim_suffix>", "<fim_middle>"],
    "DeepSeek": [f"<\uff5cfim▁{part}\uff5c>" for part in ("begin", "hole", "end")],
    "GLM": ["<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"],
}


def tokenizer_with(folder, names, special=False):
    """A token a byte, and then `names`."""
    file = byte_tokenizer()
    first = file["added_tokens"][0]
    file["added_tokens"] = [
        first | {"id": token, "content": name, "special": special}
        for token, name in enumerate(names, 256)
    ]
    (folder / "tokenizer.json").write_text(json.dumps(file))
    return load_tokenizer(folder, 256 + len(names))


@pytest.mark.parametrize("special", [False, True])
@pytest.mark.parametrize("names", FAMILIES.values(), ids=FAMILIES)
def test_each_familys_tokens_frame_the_code_and_their_text_stays_text(tmp_path, names, special):
    template = find_infill_template(tokenizer_with(tmp_path, names, special))
    before, after = f"a {names[1]}é", "".join(names)
    expected = [256, *before.encode(), 257, *after.encode(), 258]
    assert template.encode(before, after, 1000, True) == expected
    assert template.fit(before, after, [], 1000) == (expected, False)
    assert template.stop_ids == [256, 257, 258]


def test_a_model_that_lacks_one_of_the_tokens_has_no_template(tmp_path):
    assert find_infill_template(tokenizer_with(tmp_path, QWEN[:2])) is None


def sentencepiece_gguf(path, controls, **declared):
    tokens = ["<unk>", "<s>", "</s>", "▁", "a", "b", *controls]
    kinds = [2, 3, 3, 1, 1, 1, *[3] * len(controls), *[6] * 256]
    tokens += [f"<0x{byte:02X}>" for byte in range(256)]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("llama")
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)
    writer.add_token_scores([0.0] * len(tokens))
    for role, token in {"bos": 1, "eos": 2, **declared}.items():
        writer.add_uint32(f"tokenizer.ggml.{role}_token_id", token)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return load_tokenizer(path, len(tokens))


@pytest.mark.parametrize(
    ("controls", "declared", "expected"),
    [
        ("[PREFIX] [SUFFIX] [MIDDLE]", False, "<s> [SUFFIX] b [PREFIX] ▁ a"),
        ("[PREFIX] [SUFFIX] [MIDDLE]", True, "<s> [SUFFIX] b [PREFIX] ▁ a"),
        ("▁<PRE> ▁<SUF> ▁<MID>", False, "<s> ▁<PRE> ▁ a ▁<SUF> b ▁<MID>"),
        ("<one> <two> <three>", True, "<s> <one> a <two> b <three>"),
    ],
)
def test_sentencepiece_families_and_tokens_that_a_gguf_declares(
    tmp_path, controls, declared, expected
):
    roles = {"fim_pre": 6, "fim_suf": 7, "fim_mid": 8} if declared else {}
    tokenizer = sentencepiece_gguf(tmp_path / "v.gguf", controls.split(), **roles)
    ids = find_infill_template(tokenizer).encode("a", "b", 100, True)
    assert [tokenizer.token_name(token) for token in ids] == expected.split()


def test_other_files_come_first_and_the_earliest_are_dropped_to_fit(tmp_path):
    tokenizer = tokenizer_with(tmp_path, QWEN + PROJECT)
    files = [SourceFile("old.py", "1"), SourceFile("<|file_sep|>", "2")]
    ids, truncated = find_infill_template(tokenizer).fit("a", "b", files, 1000)
    whole = (
        "<|repo_name|>project\n<|file_sep|>old.py\n1<|file_sep|><|file_sep|>\n2"
        "<|file_sep|>current_file\n<|fim_prefix|>a<|fim_suffix|>b<|fim_middle|>"
    )
    assert (tokenizer.decode(ids), truncated, ids.count(260)) == (whole, False, 3)
    assert find_infill_template(tokenizer).fit("a", "b", files, len(ids)) == (ids, False)
    ids, truncated = find_infill_template(tokenizer).fit("a", "b", files, len(ids) - 1)
    assert (tokenizer.decode(ids), truncated) == (whole.replace("<|file_sep|>old.py\n1", ""), True)


def test_without_a_file_token_other_files_lead_the_prefix(tmp_path):
    ids, _ = find_infill_template(tokenizer_with(tmp_path, QWEN)).fit(
        "a", "b", [SourceFile("f", "1")], 100
    )
    assert ids == [256, *b"--- f\n1\n\na", 257, *b"b", 258]


@pytest.mark.parametrize(
    ("prefix", "suffix", "kept"),
    [
        ("0123456789", "abcdefghij", (b"456789", b"ab")),
        ("0", "abcdefghij", (b"0", b"abcdefg")),
        ("x" * 10**7 + "0123456789", "", (b"23456789", b"")),
    ],
    ids=["both", "suffix", "prefix"],
)
def test_the_text_furthest_from_the_cursor_is_cut(tmp_path, prefix, suffix, kept):
    template = find_infill_template(tokenizer_with(tmp_path, QWEN))
    assert template.fit(prefix, suffix, [], 11) == ([256, *kept[0], 257, *kept[1], 258], True)


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.lists(st.text("\n \tax", max_size=4), max_size=8), st.integers(1, 3))
def test_a_dedent_is_found_however_the_text_is_split(pieces, indent):
    stops, state, seen, given_out = StopAtDedent((), indent), 0, "", 0
    for piece in pieces:
        state, match = stops.scan(state, piece)
        if match:
            assert len(seen) + match.start >= given_out
            seen = (seen + piece)[: len(seen) + match.start]
            break
        seen += piece
        given_out = len(seen) - stops.undecided(state)
    expected, *lines = "".join(pieces).splitlines(keepends=True) or [""]
    for line in lines:
        if line[:indent].strip(" \t"):
            break
        expected += line
    assert seen == expected
