"""Every kind of encoder against sentence-transformers, and what its files may say."""

import json
import shutil

import numpy as np
import pytest
import sentence_transformers

from cpuinfer import LLM, CpuinferError
from cpuinfer.checkpoint.open import open_checkpoint
from cpuinfer.model.blocks.attention import _bucket
from tests.checkpoint.checks import refused
from tests.retrieval.tiny_encoders import EMBEDDERS, LIMIT, QUERY, RERANKERS, TEXTS, edit_json
from tests.support.prose import PROSE

TOLERANCE = 0.01  # In standard deviations of the results. Keys and values are fp16.


def vectors(llm, texts, **options):
    return np.array([each.outputs.embedding for each in llm.embed(texts, **options)], np.float32)


def scores(llm, query, documents, **options):
    ranked = llm.rerank(query, documents, **options)
    return np.array([own.relevance_score for own in sorted(ranked, key=lambda own: own.index)])


def error(ours, expected):
    assert ours.shape == expected.shape
    return np.abs(ours - expected).max() / expected.std()


@pytest.mark.parametrize("name", EMBEDDERS)
def test_vectors_agree_with_sentence_transformers_and_not_with_their_batch(encoders, name, capsys):
    folder, reference = encoders(name)
    texts = [*TEXTS, PROSE]
    expected = [reference.encode(texts), reference.encode(texts, prompt_name="query")]
    capsys.readouterr()
    with LLM(folder, quiet=True) as llm:
        together = vectors(llm, texts, truncate_prompt_tokens=-1)
        prompted = vectors(llm, texts, truncate_prompt_tokens=-1, prompt_name="query")
        alone = np.concatenate([vectors(llm, [text]) for text in TEXTS])
    assert error(together, expected[0]) < TOLERANCE > error(prompted, expected[1])
    assert error(together, expected[1]) > 10 * TOLERANCE
    assert alone.tobytes() == together[:-1].tobytes()
    assert "Note" not in capsys.readouterr().err


@pytest.mark.parametrize("name", RERANKERS)
def test_scores_agree_with_sentence_transformers_where_either_text_is_cut_too(encoders, name):
    folder, reference = encoders(name)
    with LLM(folder, quiet=True) as llm:
        for query in (QUERY, TEXTS[-1], PROSE):
            ours = scores(llm, query, [*TEXTS, PROSE], truncate_prompt_tokens=-1)
            expected = reference.predict([(query, text) for text in (*TEXTS, PROSE)])
            assert np.abs(ours - expected).max() < 1e-3 < expected.std()


@pytest.mark.parametrize("dtype", ["fp16", "int8", "int4"])
def test_threads_and_the_length_of_turns_change_no_bit(encoders, dtype, monkeypatch):
    results = []
    for threads, seconds in ((1, 60.0), (3, 0.0)):
        monkeypatch.setattr("cpuinfer.engine.loop._ENCODER_SECONDS_ALONE", seconds)
        with LLM(encoders("modernbert")[0], quiet=True, threads=threads, dtype=dtype) as llm:
            results.append((llm.fingerprint, vectors(llm, TEXTS * 3).tobytes()))
    assert results[0] == results[1]


def test_real_weights_agree_with_sentence_transformers():
    embedder = "sentence-transformers/all-MiniLM-L6-v2"
    reranker = "cross-encoder/ms-marco-MiniLM-L6-v2"
    texts = [*TEXTS, "Zürich's café — 東京, [SEP] and <pad>!", ""]
    with LLM(embedder, rerank_model=reranker, quiet=True) as llm:
        ours = vectors(llm, texts, truncate_prompt_tokens=-1)
        relevance = scores(llm, QUERY, texts)
    cosines = (ours * sentence_transformers.SentenceTransformer(embedder).encode(texts)).sum(1)
    assert cosines.min() > 0.9999
    expected = sentence_transformers.CrossEncoder(reranker).predict([(QUERY, t) for t in texts])
    assert np.abs(relevance - expected).max() < 0.01
    assert relevance.argsort().tolist() == expected.argsort().tolist()


def test_distances_fall_into_the_buckets_of_transformers():
    import torch
    from transformers.models.mpnet.modeling_mpnet import MPNetEncoder

    expected = MPNetEncoder.relative_position_bucket(torch.arange(-600, 600))
    assert list(map(_bucket, range(-600, 600))) == expected.tolist()


def test_fewer_dimensions_are_the_first_ones_at_length_one(encoders):
    with LLM(encoders("mpnet")[0], quiet=True) as llm:
        whole, cut = vectors(llm, TEXTS)[:, :10], vectors(llm, TEXTS, dimensions=10)
        assert llm.embed([]) == llm.rerank(QUERY, []) == []
        with pytest.raises(CpuinferError, match=r"No model here generates.*--embedding-model"):
            llm.generate("Hello")
    assert np.allclose(cut, whole / np.linalg.norm(whole, axis=1, keepdims=True), atol=1e-6)


def test_a_decoder_with_modules_generates_and_embeds_unless_one_is_picked(
    encoders, tiny_model, tmp_path
):
    folder, source = shutil.copytree(tiny_model, tmp_path / "both"), encoders("qwen3")[0]
    shutil.copy(source / "modules.json", folder)
    shutil.copytree(source / "1_Pooling", folder / "1_Pooling")
    with LLM(tiny_model, quiet=True) as plain, LLM(folder, quiet=True) as both:
        assert both.fingerprint == plain.fingerprint and both.generate("Hello")
        expected = vectors(both, ["Hello"])
    with LLM(folder, quiet=True, runner="pooling") as llm:
        assert vectors(llm, ["Hello"]).tobytes() == expected.tobytes()
    with LLM(folder, quiet=True, runner="generate") as llm, refused("--embedding-model"):
        llm.embed("Hello")


def test_all_that_changes_a_vector_changes_the_fingerprint(encoders, tmp_path):
    def fingerprint(file="config.json", **changes):
        folder = shutil.copytree(encoders("bert")[0], tmp_path / str(len(list(tmp_path.iterdir()))))
        edit_json(folder / file, **changes)
        with LLM(folder, quiet=True) as llm:
            return llm.fingerprint

    changed = [
        fingerprint("1_Pooling/config.json", pooling_mode="cls"),
        fingerprint("1_Pooling/config.json", include_prompt=True),
        fingerprint("2_Dense/config.json", activation_function="torch.nn.Identity"),
        fingerprint("config_sentence_transformers.json", default_prompt_name="query"),
        fingerprint("sentence_bert_config.json", max_seq_length=LIMIT - 1),
        fingerprint("sentence_bert_config.json", do_lower_case=True),
    ]
    assert fingerprint() == fingerprint() not in changed and len(set(changed)) == len(changed)


@pytest.mark.parametrize(
    ("name", "file", "changes", "named"),
    [
        ("bert", "config.json", {"position_embedding_type": "relative_key"}, "relative_key"),
        ("bert", "config.json", {"is_decoder": True}, "is_decoder"),
        ("bert", "1_Pooling/config.json", {"pooling_mode": "weightedmean"}, "weightedmean"),
        ("bert", "2_Dense/config.json", {"use_residual": True}, "use_residual"),
        ("bert", "2_Dense/config.json", {"in_features": 47}, "47 inputs"),
        ("bert", "config_sentence_transformers.json", {"default_prompt_name": "x"}, "prompt_name"),
        ("bert-reranker", "config.json", {"id2label": {"0": "no", "1": "yes"}}, "one label"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(encoders, tmp_path, name, file, changes, named):
    folder = shutil.copytree(encoders(name)[0], tmp_path / "copy")
    edit_json(folder / file, **changes)
    with refused(named):
        open_checkpoint(folder, encoder=True)


@pytest.mark.parametrize(
    ("module", "named"),
    [({"type": "custom.Router"}, "custom.Router"), ({"path": "../elsewhere"}, "path")],
)
def test_a_module_that_is_unknown_or_elsewhere_is_refused(encoders, tmp_path, module, named):
    folder = shutil.copytree(encoders("bert")[0], tmp_path / "copy")
    modules = json.loads((folder / "modules.json").read_text())
    modules[2] |= module
    (folder / "modules.json").write_text(json.dumps(modules))
    with refused("modules.json", named):
        open_checkpoint(folder, encoder=True)


def test_a_model_in_the_wrong_role_is_refused(encoders, tiny_model):
    with refused("--rerank-model needs a reranker"):
        LLM(tiny_model, rerank_model=encoders("bert")[0])
    with refused("an embedder already", "--embedding-model"):
        LLM(encoders("bert")[0], embedding_model=encoders("mpnet")[0])
    with refused("does not generate text"):
        LLM(encoders("bert")[0], runner="generate")
