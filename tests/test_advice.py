"""The advice in a start's errors applies to the model and the flags at hand."""

import re

import pytest

from cpuinfer.config import EngineConfig
from cpuinfer.errors import CpuinferError
from cpuinfer.loading.start import start_models
from tests.support.memory import with_memory
from tests.support.tiny import write_llama


def refusal(memory, model, **settings):
    config = EngineConfig(str(model), threads=1, **settings)
    with pytest.raises(CpuinferError) as error, start_models(config, with_memory(memory)):
        pass
    return str(error.value)


def needed(model, **settings):
    return int(re.search(r"([\d,]+) bytes", refusal(0, model, **settings))[1].replace(",", ""))


def cures(memory, model, **settings):
    return refusal(memory, model, **settings).partition("available; ")[2].split(", or ")[:-1]


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """A model whose weights outweigh its buffers."""
    model = write_llama(tmp_path_factory.mktemp("wide"), hidden_size=512, intermediate_size=2048)
    return model, {"max_num_seqs": 1, "max_num_batched_tokens": 1}


def test_a_smaller_type_is_advised_only_where_it_would_fit(wide):
    model, small = wide
    int8, int4 = (needed(model, dtype=dtype, **small) for dtype in ("int8", "int4"))
    margin = (int8 - int4) // 10
    assert cures(int8 + margin, model, **small) == ["use --dtype int8", "run on more hosts"]
    assert cures(int8 - margin, model, **small) == ["use --dtype int4", "run on more hosts"]
    assert cures(int4 + margin, model, dtype="int8", **small)[0] == "use --dtype int4"
    assert cures(int4 - margin, model, **small) == ["run on more hosts"]
    assert cures(int4 - margin, model, dtype="int4", **small) == ["run on more hosts"]


def test_changes_that_only_help_together_are_advised_together(wide):
    model, small = wide
    memory = needed(model, dtype="int4", **small) + 500_000
    advice = cures(memory, model, kv_cache_tokens=10**6, **small)
    assert advice[0] == "lower --kv-cache-tokens and use --dtype int4"


def test_smaller_batches_save_what_the_advice_counts_on(tiny_model):
    small = needed(tiny_model, max_num_seqs=1, max_num_batched_tokens=1)
    lower = "lower --max-num-seqs and --max-num-batched-tokens"
    assert lower in cures(needed(tiny_model) - 1, tiny_model)
    assert not any(lower in cure for cure in cures(small - 100_000, tiny_model))


def test_a_draft_that_does_not_fit_is_not_given_the_main_models_flags(wide, tiny_model):
    model, small = wide
    settings = {"draft_model": str(model), "kv_cache_tokens": 16, **small}
    memory = needed(tiny_model, **settings) + 500_000
    assert cures(memory, tiny_model, **settings) == ["leave --draft-model out"]


def test_an_embedder_beside_the_main_model_is_given_its_own_flag(wide, tiny_model):
    model, small = wide
    settings = {"embedding_model": str(model), **small}
    memory = needed(tiny_model, **settings) - 1
    advice = cures(memory, tiny_model, **settings)
    assert advice == ["use --retrieval-dtype int8", "leave --embedding-model out"]


def test_a_fault_in_a_model_beside_the_main_one_names_its_flag(tiny_model, tmp_path):
    def overflow(tensors):
        name = "model.layers.0.mlp.down_proj.weight"
        tensors[name] = tensors[name].astype("float32") + 1e6

    model = write_llama(tmp_path, edit=overflow)
    assert refusal(1 << 31, model).endswith("fp16's range; use --dtype bf16")
    message = refusal(1 << 31, tiny_model, embedding_model=str(model))
    assert re.fullmatch("--embedding-model: .* range; use --retrieval-dtype bf16", message)

    (model / "tokenizer.json").unlink()
    assert refusal(1 << 31, model).endswith("name one with --tokenizer")
    message = refusal(1 << 31, tiny_model, draft_model=str(model))
    assert message.startswith("--draft-model: ") and "--tokenizer" not in message
