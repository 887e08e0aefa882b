"""Changing an encoder's setting changes its fingerprint, or changes no result, or is refused."""

import shutil

import pytest

from cpuinfer.checkpoint.open import open_checkpoint
from cpuinfer.config import EngineConfig
from cpuinfer.engine.encoding import Encoding
from cpuinfer.loading import fingerprint
from cpuinfer.loading.start import start_models
from cpuinfer.mpi.world import World
from cpuinfer.text.tokenizer.encoder_tokenizer import EncoderTokenizer
from tests.retrieval.tiny_encoders import QUERY, TEXTS
from tests.support.config_changes import sweep

# A released line never changes.
RELEASED = {
    "bert": ("991c2e8608201c02da0c41c7", "9dbca11bacb2f14a39f14778"),
    "mpnet": ("aa94a2eb39fd4c86c31f1c0e", "16bdd18bf3785b2e2eff5db1"),
    "embeddinggemma": ("8561cf5d56100d72f9761e40", "89b4516d03bb1c89e4c25cc8"),
    "modernbert-reranker": ("dc3b17e91bb0b29abfa2f284", "bd1157b82a17665d8c5d174d"),
}


def parts(folder):
    checkpoint = open_checkpoint(folder, encoder=True)
    pooling_config, length = checkpoint.pooling_config, checkpoint.context_length
    tokenizer = EncoderTokenizer(folder, pooling_config.lowercase, checkpoint.spec.vocab_size)
    numerics = fingerprint.Numerics.of(checkpoint, [], "fp16", "fp16")
    return numerics.parts() | fingerprint.encoder_parts(tokenizer, pooling_config, length, False)


def results(folder):
    config = EngineConfig(model=str(folder), runner="pooling", threads=1)
    with start_models(config, World.solo(), quiet=True) as models:
        encoder = models.main
        encoding = Encoding(encoder.pairs([QUERY.upper()], TEXTS[5:7], -1))
        encoder.queue.add(encoding)
        while encoder.queue.busy:
            encoder.queue.step(1e6)
        return list(encoder.scores(encoding.done.result(), 1))


@pytest.mark.parametrize(
    "name", ["bert", "roberta", "mpnet", "embeddinggemma", "xlm-roberta", "modernbert-reranker"]
)
def test_no_setting_changes_results_under_the_same_fingerprint(encoders, name, tmp_path):
    folder = shutil.copytree(encoders(name)[0], tmp_path / name)
    counts, missed = sweep(folder, parts, results, seed=name)
    assert missed == []
    assert counts["noticed"] and counts["refused"] and counts["harmless"]


def test_a_fingerprint_that_leaves_out_the_pooling_is_caught(encoders, tmp_path, monkeypatch):
    monkeypatch.setattr(fingerprint, "numbered_fields", lambda pooling_config: None)
    folder = shutil.copytree(encoders("bert")[0], tmp_path / "bert")
    _, missed = sweep(folder, parts, results, seed=0)
    assert "do_lower_case" in {key for _, key, _ in missed}


@pytest.mark.parametrize(("name", "released"), RELEASED.items())
def test_an_encoder_keeps_its_config_and_pooling_parts(encoders, name, released):
    found = parts(encoders(name)[0])
    assert (found["config"], found["pooling"]) == released
