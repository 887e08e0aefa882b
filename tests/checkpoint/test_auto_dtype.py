"""What `--dtype auto` chooses."""

import pytest
import torch

from cpuinfer.config import EngineConfig
from cpuinfer.loading.resolve import resolve_models
from cpuinfer.loading.start import start
from cpuinfer.model.weights.projection import formats_of
from cpuinfer.mpi.world import World
from tests.checkpoint.checks import edited_tensors
from tests.checkpoint.gguf.tiny import SPLIT
from tests.support.tiny import write_llama

MODULES = '[{"path": "", "type": "sentence_transformers.models.Transformer"}]'


def dtypes(model, **settings):
    """Of each model that would be served, encoders first."""
    models = resolve_models(EngineConfig(str(model), **settings), World.solo(), True)
    return [each.dtype for each in models.all]


def converted(folder, dtype, part=""):
    """Gives this type to the float tensors whose names have `part`."""
    with edited_tensors(folder) as tensors:
        for name, tensor in tensors.items():
            if part in name and tensor.dtype in (torch.float32, torch.float16, torch.bfloat16):
                tensors[name] = tensor.to(dtype)
    return folder


@pytest.fixture
def bf16_model(tmp_path):
    return converted(write_llama(tmp_path / "bf16"), torch.bfloat16)


@pytest.mark.parametrize(
    ("most", "few", "expected"),
    [
        (torch.bfloat16, torch.bfloat16, "w16a16"),
        (torch.bfloat16, torch.float32, "w16a16"),
        (torch.float16, torch.bfloat16, "fp16"),
        (torch.float32, torch.bfloat16, "fp16"),
    ],
)
def test_the_type_of_most_weights_decides(tmp_path, most, few, expected):
    converted(converted(write_llama(tmp_path), most), few, "lm_head")
    assert dtypes(tmp_path) == [expected]


@pytest.mark.parametrize("name", ["awq", "compressed-fp8"])
def test_a_quantised_checkpoint_follows_the_matrices_left_unquantised(variant, name):
    assert dtypes(folder := variant(name)) == ["fp16"]
    assert dtypes(converted(folder, torch.bfloat16)) == ["w16a16"]


def test_a_gguf_without_bf16_matrices_gets_fp16():
    assert dtypes(SPLIT) == ["fp16"]


def test_a_type_that_is_named_is_kept(bf16_model):
    assert dtypes(bf16_model, dtype="bf16") == dtypes(bf16_model, dtype="bfloat16") == ["bf16"]


def test_a_decoder_keeps_bf16_to_embed(bf16_model):
    assert dtypes(bf16_model, runner="pooling") == ["bf16"]
    assert dtypes(bf16_model, embedding_model=str(bf16_model)) == ["bf16", "w16a16"]
    (bf16_model / "modules.json").write_text(MODULES)
    assert dtypes(bf16_model) == ["bf16", "w16a16"]


def test_a_reranker_keeps_bf16(tmp_path, bf16_model):
    def add_score(tensors):
        tensors["score.weight"] = tensors.pop("lm_head.weight")[:1]

    labels = {"architectures": ["LlamaForSequenceClassification"], "id2label": {"0": "score"}}
    reranker = converted(write_llama(tmp_path / "r", edit=add_score, **labels), torch.bfloat16)
    assert dtypes(reranker) == ["bf16"]
    assert dtypes(bf16_model, rerank_model=str(reranker)) == ["bf16", "w16a16"]


def test_a_draft_model_stays_int8(bf16_model):
    config = EngineConfig(str(bf16_model), draft_model=str(bf16_model))
    with start(config, World.solo(), quiet=True) as loaded:
        assert set(formats_of(loaded.runner.costs)) == {"w16a16"}
        assert set(formats_of(loaded.draft.costs)) == {"int8"}
