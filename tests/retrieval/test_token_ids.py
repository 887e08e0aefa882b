"""Token ids are embedded only if they show that they are the model's own, or are vouched for."""

import shutil

import pytest
import tokenizers

from cpuinfer import LLM
from cpuinfer.text.tokenizer.encoder_tokenizer import EncoderTokenizer
from tests.checkpoint.checks import refused
from tests.retrieval.tiny_encoders import LIMIT, QUERY, edit_json
from tests.support.prose import PROSE

HELLO_WORLD = [9906, 1917]  # In OpenAI's cl100k_base.


@pytest.fixture(scope="module")
def llm(encoders):
    with LLM(encoders("qwen3")[0], quiet=True) as loaded:
        yield loaded


@pytest.mark.parametrize("ids", [[99, 19], [0, 99], [99, 2], [0], [2, 99, 0], [99] * (LIMIT + 1)])
def test_ids_without_both_special_tokens_are_refused(llm, ids):
    with refused("input[1]", "[0, ..., 2]", "check_embedding_ctx_length=False"):
        llm.embed([[0, 99, 2], ids])


def test_ids_that_are_cut_keep_their_last_special_token_as_text_does(llm):
    (whole,) = llm.embed(PROSE, truncate_prompt_tokens=-1)
    ids = whole.prompt_token_ids
    assert llm.embed(ids, truncate_prompt_tokens=9) == llm.embed(PROSE, truncate_prompt_tokens=9)
    (vouched,) = llm.embed(ids, truncate_prompt_tokens=9, add_special_tokens=False)
    assert vouched.prompt_token_ids == ids[:9]


def test_a_model_without_special_tokens_takes_only_ids_that_are_vouched_for(encoders, tmp_path):
    folder = shutil.copytree(encoders("qwen3")[0], tmp_path / "bare")
    edit_json(folder / "tokenizer.json", post_processor=None)
    with LLM(folder, quiet=True) as llm:
        (expected,) = llm.embed(QUERY)
        with refused("check_embedding_ctx_length=False", "add_special_tokens"):
            llm.embed(expected.prompt_token_ids)
        assert llm.embed(expected.prompt_token_ids, add_special_tokens=False) == [expected]


@pytest.mark.parametrize(("template", "special"), [("<x> $A", 2), ("$A <x>", 151_643)])
def test_a_large_vocabulary_with_one_special_token_tells_its_ids(tmp_path, template, special):
    vocabulary = {"<x>": special, "a": 9906, "b": 1917, "ab": 7}
    made = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("a", "b")]))
    made.decoder = tokenizers.decoders.Fuse()
    made.post_processor = tokenizers.processors.TemplateProcessing(
        single=template, special_tokens=[("<x>", special)]
    )
    made.save(str(tmp_path / "tokenizer.json"))
    tokenizer = EncoderTokenizer(tmp_path, False, 200_000)
    assert tokenizer.is_framed(made.encode("baba").ids)
    assert not tokenizer.is_framed(HELLO_WORLD)
    assert not tokenizer.is_framed([2, *HELLO_WORLD])  # After OpenAI's "#".
