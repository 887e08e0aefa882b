"""What vLLM's offline scripts use beside `generate`."""

import pytest
import transformers

from cpuinfer import LLM, SamplingParams, StructuredOutputsParams
from tests.checkpoint.checks import refused
from tests.support.calling import HELLO


@pytest.fixture(scope="module")
def llm(tiny_model):
    with LLM(tiny_model, quiet=True) as llm:
        yield llm


def test_the_tokenizer_answers_as_transformers_does(llm, tiny_model):
    ours, theirs = llm.get_tokenizer(), transformers.AutoTokenizer.from_pretrained(tiny_model)
    text = "Grüße<|im_end|>"
    for use in (
        lambda t: (t.encode(text), t(text).input_ids, t([text, "a"])["input_ids"], len(t)),
        lambda t: (t.decode([72, 258]), t.batch_decode([[72, 258]], skip_special_tokens=True)),
        lambda t: (t.eos_token, t.eos_token_id, t.pad_token_id, t.convert_tokens_to_ids("H")),
        lambda t: t.convert_ids_to_tokens([32, 258]),
        lambda t: t.apply_chat_template(HELLO, tokenize=False, add_generation_prompt=True),
        lambda t: t.apply_chat_template([HELLO, HELLO], return_dict=False),
        lambda t: dict(t.apply_chat_template(HELLO, return_dict=True)),
    ):
        assert use(ours) == use(theirs)
    with refused("chat_template"):
        ours.apply_chat_template(HELLO, chat_template="{{ messages }}")


def test_fields_may_be_assigned_and_are_checked(llm):
    params = llm.get_default_sampling_params()
    params.max_tokens, params.ignore_eos, params.temperature, params.logprobs = 3, True, 0, 2
    first, second = llm.generate(["a", "b"], params)
    assert (first.finished, int(second.request_id) - int(first.request_id)) == (True, 1)
    assert [[x.rank for x in top.values()] for top in first.outputs[0].logprobs] == [[1, 2]] * 3
    with refused("temperature", "-1"):
        params.temperature = -1
    with pytest.raises(AttributeError, match="temprature"):
        params.temprature = 1


def test_each_prompt_may_have_a_constraint_of_its_own(llm):
    constraints = [StructuredOutputsParams(choice=["yes"]), StructuredOutputsParams(regex="no!")]
    results = llm.generate(["a", "a"], [SamplingParams(structured_outputs=c) for c in constraints])
    assert [result.outputs[0].text for result in results] == ["yes", "no!"]


def test_the_prefix_cache_is_reset(llm):
    def cached():
        return llm.generate("x" * 50, SamplingParams(max_tokens=1))[0].num_cached_tokens

    assert (cached(), cached(), llm.reset_prefix_cache(), cached()) == (0, 48, True, 0)


def test_a_prompt_beyond_the_context_is_cut_to_fit(llm):
    params = SamplingParams(max_tokens=8, truncate_prompt_tokens=-1)
    assert llm.generate("ab" * 20000 + "c", params)[0].prompt_token_ids[-2040::2039] == [98, 99]
    params.max_tokens = llm.max_model_len
    with refused("leaves no room"):
        llm.generate("abc", params)
