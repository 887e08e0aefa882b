"""Latent, sparse and borrowed attention over several segments, more than tiny checkpoints fill."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.special import softmax

from cpuinfer.kernels.layout import Element
from cpuinfer.model.blocks.attention import Attention
from cpuinfer.model.blocks.latent import LatentAttention
from cpuinfer.model.blocks.layer_inputs import AddInput, LayerInputs
from cpuinfer.model.blocks.shared_kv import SharedKVAttention
from cpuinfer.model.blocks.sparse import Indexer, SparseAttention
from cpuinfer.model.cost import Load
from cpuinfer.model.run.batch import Span
from cpuinfer.model.spec import ModelSpec, Rope
from cpuinfer.model.weights.synthetic import SyntheticTensors
from tests.checkpoint.reference import dequantized
from tests.support.runners import all_logits, make_runner, same_bits

ROPE = Rope(tuple(2.0**-i for i in range(6)))
DENSE = Attention(6, 2, 24, scale=0.2, rope=ROPE)
LATENT = LatentAttention(5, 72, 24, 20, scale=0.2, rope=ROPE, norm_eps=1e-5)
TOKENS = np.random.default_rng(0).integers(0, 99, 560).tolist()
POSITIONS = np.arange(len(TOKENS))
CAUSAL = POSITIONS[:, None] >= POSITIONS
TOLERANCES = {Element.FP16: 0.01, Element.INT8: 0.1, Element.UINT8: 0.1}
KV_TYPES = pytest.mark.parametrize("kv, tolerance", TOLERANCES.items())


def model(*layers):
    return ModelSpec(99, 56, tuple((block,) for block in layers), norm_eps=1e-5)


class Reference:
    """A model of one block, in float64."""

    def __init__(self, tensors):
        self.tensors, self.embedded = tensors, dequantized(tensors.matrix("embedding"))[TOKENS]
        self.x = self.norm(self.embedded.astype(np.float64), "attention_norm")

    def norm(self, x, role, layer=0):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * self.tensors.array(role, layer)

    def heads(self, role, count, x=None):
        x = self.x if x is None else x
        return (x @ dequantized(self.tensors.matrix(role, 0)).T).reshape(len(x), count, -1)

    def logits(self, q, k, v, seen):
        k, v = (np.repeat(x, q.shape[1] // x.shape[1], axis=1).swapaxes(0, 1) for x in (k, v))
        weights = softmax(np.where(seen, 0.2 * q.swapaxes(0, 1) @ k.swapaxes(1, 2), -np.inf), -1)
        mixed = (weights @ v).swapaxes(0, 1).reshape(len(q), -1)
        x = self.norm(self.embedded + self.heads("o", 1, mixed)[:, 0], "final_norm", None)
        return x @ dequantized(self.tensors.matrix("head")).T


def rotated(x, positions=POSITIONS):
    pairs = (x[..., :6] + 1j * x[..., 6:12]) * np.exp(1j * np.outer(positions, ROPE.frequencies))[
        :, None
    ]
    return np.concatenate([pairs.real, pairs.imag, x[..., 12:]], -1)


def expanded_logits(tensors):
    r = Reference(tensors)
    q, key = r.heads("q", 5), np.repeat(rotated(r.heads("rope_key", 1)), 5, axis=1)
    up = r.heads("kv_up", 5, r.norm(r.heads("latent", 1)[:, 0], "latent_norm"))
    q = np.concatenate([q[..., :24], rotated(q[..., 24:])], -1)
    return r.logits(q, np.concatenate([up[..., :24], key], -1), up[..., 24:], CAUSAL)


def sparse_logits(tensors, indexer, ties_to_latest=False):
    r, bundle = Reference(tensors), indexer.bundle
    keys = r.heads("index_k", 1).astype(np.float16).reshape(-1, bundle, 1, indexer.size)
    keys = rotated(r.norm(keys.mean(1, np.float64), "index_k_norm"), POSITIONS[::bundle])
    queries = rotated(r.norm(r.heads("index_q", indexer.heads), "index_q_norm"))
    scores = np.maximum(queries @ keys[:, 0].astype(np.float16).T, 0).sum(1)
    seen = CAUSAL.copy()
    for position, finished in enumerate((POSITIONS + 1) // bundle):
        numbers = np.arange(finished)
        order = np.lexsort((-numbers if ties_to_latest else numbers, -scores[position, :finished]))
        seen[position].reshape(-1, bundle)[order[indexer.budget // bundle :]] = False
    return r.logits(rotated(r.heads("q", 6)), rotated(r.heads("k", 2)), r.heads("v", 2), seen)


def error(ours, expected):
    return np.abs(ours - expected).max() / expected.std()


@KV_TYPES
def test_attending_to_latents_matches_expanded_heads(kv, tolerance):
    spec = model(LATENT)
    ours = all_logits(make_runner(spec, kv=kv), TOKENS)
    assert error(ours, expanded_logits(SyntheticTensors(spec))) < tolerance


@pytest.mark.parametrize("code", ["int4", "int8", "fp8"])
def test_a_quantised_up_projection_matches_its_dequantised_weights(code):
    spec = model(LATENT)
    tensors = SyntheticTensors(spec, code)
    assert error(all_logits(make_runner(spec, tensors), TOKENS), expanded_logits(tensors)) < 0.02


@pytest.mark.parametrize("dtype, tolerance", [("w16a16", 0.1), ("int8", 0.1), ("w8a8", 0.3)])
def test_latents_meet_each_weight_type(dtype, tolerance):
    spec = model(LATENT)
    runner = make_runner(spec, dtype=dtype)
    ours = all_logits(runner, TOKENS)
    assert error(ours, expanded_logits(SyntheticTensors(spec))) < tolerance
    assert same_bits(all_logits(runner, TOKENS[:20], chunk=1), ours[:20])


def test_the_cache_holds_only_the_latent_and_one_key():
    wide = replace(LATENT, heads=16, latent_size=512, rope=Rope((0.5,) * 32))
    (pages,) = make_runner(model(wide)).states
    assert pages.shape[1] == 16 * 2 * (512 + 64)


@KV_TYPES
@pytest.mark.parametrize("indexer", [Indexer(1, 20, 320, 4), Indexer(3, 40, 32, 16)])
def test_sparse_attention_sees_the_best_bundles(indexer, kv, tolerance):
    spec = model(SparseAttention(DENSE, indexer))
    ours = all_logits(make_runner(spec, kv=kv), TOKENS)
    assert error(ours, sparse_logits(SyntheticTensors(spec), indexer)) < tolerance


def test_the_comparison_notices_where_ties_go():
    tensors = SyntheticTensors(model(SparseAttention(DENSE, indexer := Indexer(1, 20, 320, 4))))
    assert error(sparse_logits(tensors, indexer, True), sparse_logits(tensors, indexer)) > 0.1


@pytest.mark.parametrize("kv", TOLERANCES)
def test_sparse_attention_has_dense_bits_until_a_bundle_is_left_out(kv):
    blocks = (DENSE, SparseAttention(DENSE, Indexer(2, 16, 280, 8)))
    dense, sparse = (all_logits(make_runner(model(block), kv=kv), TOKENS) for block in blocks)
    assert (dense == sparse).all(axis=1).tolist() == (POSITIONS < 287).tolist()


@pytest.mark.parametrize("kv", TOLERANCES)
@pytest.mark.parametrize("block", [LATENT, SparseAttention(DENSE, Indexer(2, 20, 272, 4))])
def test_chunks_stale_pages_and_rejected_guesses_change_no_bit(block, kv):
    runner = make_runner(model(block, block), kv=kv)
    whole, pages = all_logits(runner, TOKENS), range(100, 60, -1)
    for memory in runner.states:
        memory[:] = 255  # NaN, in every type.
    position = 0
    for size in (250, 1, 1, 3, 7, 15, 1, 2, 230, 1, 5, 44):
        part, guesses = TOKENS[position : position + size], [1, 2, 3, 4, 5]
        runner.run([Span.plain(part + guesses, position, runner.groups, pages)])
        assert same_bits(runner.logits[:size], whole[position : position + size])
        position += size


@pytest.mark.parametrize("changes", [{"softcap": 0.5}, {"sinks": True, "window": 70}], ids=str)
def test_attention_in_integers_has_caps_sinks_and_borrowed_keys(changes):
    def logits(block, kv):
        return all_logits(make_runner(model(block, SharedKVAttention(block, 0)), kv=kv), TOKENS)

    expected = logits(replace(DENSE, **changes), Element.FP16)
    assert error(logits(replace(DENSE, **changes), Element.UINT8), expected) < 0.1
    assert error(logits(DENSE, Element.UINT8), expected) > 0.3


def test_layers_that_borrow_keys_skip_the_rows_without_logits():
    sliding = replace(DENSE, window=300)
    layers = [
        (DENSE,),
        (sliding,),
        (SharedKVAttention(DENSE, 0),),
        (SharedKVAttention(sliding, 1),),
    ]
    layers = [(*layer, AddInput(24, "silu")) for layer in layers]
    spec = replace(model(), layers=((LayerInputs(24), *layers[0]), *layers[1:]))
    runner = make_runner(spec)
    whole = all_logits(runner, TOKENS)

    def span(length, first_page, outputs):
        pages = range(first_page, first_page + 40)
        return Span.plain(TOKENS[:length], 0, runner.groups, pages)._replace(outputs=outputs)

    runner.run([span(20, 0, 0), span(530, 40, 3), span(30, 80, 1)])
    assert same_bits(runner.logits, whole[[527, 528, 529, 29]])
    assert len(runner.states) == 2
    flops = [cost.work(Load(1, 100, 0)).flops for cost in runner.costs if cost.name == "Attend"]
    assert flops == [keys * 6 * 4 * 24 for keys in (5050, 5050, 100, 100)]
