import codecs
import json
import shutil
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
import sentencepiece
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from cpuinfer.errors import CpuinferError, RequestError
from cpuinfer.text.tokenizer.tokenizer import load_tokenizer

FRAGMENTS = [*"a é😀\n\t1<>|\0", "  ", "the", " world", "漢字", "<|im_end|>", "<|im_", "end|>"]
texts = st.lists(st.sampled_from(FRAGMENTS), max_size=12).map("".join)
quick = settings(derandomize=True, deadline=None, max_examples=150, database=None)


@pytest.fixture(scope="module")
def library(smol_folder):
    return tokenizers.Tokenizer.from_file(str(smol_folder / "tokenizer.json"))


@pytest.fixture(scope="module")
def bare(smol_folder, tmp_path_factory):
    """The file without the config that names a class of transformers."""
    file = shutil.copy(smol_folder / "tokenizer.json", tmp_path_factory.mktemp("bare"))
    return load_tokenizer(file, 49152)


@quick
@given(text=texts)
def test_json_ids_are_the_librarys_and_decode_back(bare, library, text):
    assert bare.encode(text) == library.encode(text).ids
    assert bare.decode(bare.encode(text)) == text


def test_every_token_decodes_as_in_the_library(smol, library):
    ids = range(library.get_vocab_size())
    expected = library.decode_batch([[token] for token in ids], skip_special_tokens=False)
    assert [smol.token_text(token) for token in ids] == expected


@quick
@given(text=texts)
def test_sentencepiece_ids_are_the_librarys_after_bos(pieces, pieces_file, text):
    expected = sentencepiece.SentencePieceProcessor(str(pieces_file)).encode(text)
    assert pieces.encode(text) == [1, *expected]
    assert pieces.encode(text, add_special_tokens=False) == expected
    assert pieces.decode(pieces.encode(text), skip_special_tokens=True) == text


def test_text_that_begins_with_bos_gets_no_second(pieces):
    assert pieces.encode("<s>Hello").count(1) == 1


@pytest.mark.parametrize(("legacy", "text"), [(False, "a</s>the"), (True, "a</s> the")])
def test_only_legacy_sentencepiece_adds_a_space_after_a_special_token(pieces_with, legacy, text):
    tokenizer = pieces_with(legacy=legacy, add_bos_token=False)
    assert tokenizer.decode(tokenizer.encode("a</s>the")) == text


def test_sentencepiece_takes_added_tokens_from_both_files(pieces_with, tmp_path):
    (tmp_path / "added_tokens.json").write_text('{"<plain>": 401}')
    tokenizer = pieces_with(
        added_tokens_decoder={"400": {"content": "<|end|>", "special": True, "rstrip": True}},
        eos_token="<|end|>",
        add_eos_token=True,
    )
    assert tokenizer.encode("<|end|> \n<plain>") == [1, 400, 401, 400]
    assert tokenizer.decode([400, 401], skip_special_tokens=True) == "<plain>"


def test_ids_beyond_the_tokenizer_decode_to_nothing(smol, pieces_with):
    for tokenizer, first in (smol, 49152), (pieces_with(), 400):
        extra = range(first, tokenizer.vocab_size)
        assert tokenizer.decode([*extra, *tokenizer.encode("!", False)]).strip() == "!"


@pytest.mark.parametrize("token", [-1, 49200, 2**70])
def test_ids_beyond_the_model_are_refused(smol, token):
    with pytest.raises(RequestError, match="outside the vocabulary"):
        smol.decode([token])


def test_a_lone_surrogate_is_refused(smol):
    with pytest.raises(RequestError, match="U\\+D83D"):
        smol.encode("a\ud83d")


def test_echo_offsets_count_characters_of_the_text(smol, pieces):
    assert smol.echo(smol.encode("né the world"))[1][-2:] == [2, 6]
    ids = pieces.encode("the the")
    assert pieces.echo(ids, "the the") == ("the the", [0, 0, 3])
    assert pieces.echo(ids) == ("<s> the the", [0, 3, 7])


def test_other_threads_run_while_a_long_text_is_encoded(smol):
    text = "one long text " * 50_000
    with ThreadPoolExecutor(1) as pool:
        job, turns = pool.submit(smol.encode, text), 0
        while not wait([job], timeout=0.001).done:
            turns += 1
    assert turns > 15  # A library call that held the GIL would leave two or three.


def test_files_saved_with_bom_and_crlf_load_the_same(smol, smol_folder, tmp_path):
    for name in "tokenizer.json", "tokenizer_config.json":
        data = (smol_folder / name).read_bytes().replace(b"\n", b"\r\n")
        (tmp_path / name).write_bytes(codecs.BOM_UTF8 + data)
    assert load_tokenizer(tmp_path / "tokenizer.json", 49200).digest == smol.digest


def test_a_setting_that_changes_ids_changes_the_digest(pieces_with):
    configs = [{}, {"legacy": True}, {"add_bos_token": False}, {"add_prefix_space": False}]
    assert len({pieces_with(**config).digest for config in configs}) == len(configs)
    assert pieces_with(model_max_length=5).digest == pieces_with().digest


def test_truncation_padding_and_dropout_in_the_file_are_ignored(smol, library, tmp_path):
    edited = tokenizers.Tokenizer.from_str(library.to_str())
    edited.enable_truncation(4)
    edited.enable_padding(length=64)
    edited.model.dropout = 0.9
    edited.save(str(tmp_path / "tokenizer.json"))
    text = "one two three four five six seven"
    assert load_tokenizer(tmp_path, 49152).encode(text) == smol.encode(text)


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("vocab.txt", b"", "has no tokenizer.json"),
        ("tokenizer.json", b'{"model":', "not a tokenizer file"),
        ("tokenizer.model", b"IQ== 0\nIg== 1\n", "not a SentencePiece model"),
        ("tokenizer.model", b"", "not a SentencePiece model"),
        ("tokenizer.model", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
    ],
)
def test_a_bad_file_is_refused_in_one_line(tmp_path, name, data, cause):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(CpuinferError, match=cause) as refusal:
        load_tokenizer(tmp_path, 100)
    assert "\n" not in str(refusal.value)


def test_a_malformed_added_token_is_refused(pieces_file, tmp_path):
    shutil.copy(pieces_file, tmp_path)
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": {"x": 1}}))
    with pytest.raises(CpuinferError, match="malformed token"):
        load_tokenizer(tmp_path, 400)


@pytest.mark.parametrize("word", ["some prose ", "1,", "😀", "<|im_end|>"])
@pytest.mark.parametrize("characters", [2**20, 2**24])
def test_a_prompt_that_cannot_fit_is_refused_mostly_unread(smol, monkeypatch, word, characters):
    read, encode = [], smol.encode_parts
    monkeypatch.setattr(smol, "encode_parts", lambda *given: read.append(1) or encode(*given))
    with pytest.raises(RequestError, match="maximum context length is 4096") as refusal:
        smol.encode(word * (characters // len(word)), limit=4096)
    assert refusal.value.param == "prompt"
    assert len(read) <= 2


def test_a_long_prompt_that_just_fits_gets_its_usual_ids(smol):
    text = "An unbreakable word<|im_end|>" * 10_000
    ids = smol.encode(text)
    assert smol.encode(text, limit=len(ids)) == ids
