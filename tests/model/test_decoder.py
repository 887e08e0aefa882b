import ctypes
import platform
from dataclasses import replace

import numpy as np
import pytest

from cpuinfer.kernels.layout import Element
from cpuinfer.kernels.matmul.prepare import NormAndPrepare
from cpuinfer.model.blocks.attention import Attention
from cpuinfer.model.blocks.experts import Experts
from cpuinfer.model.blocks.mlp import Mlp
from cpuinfer.model.run.batch import Span
from cpuinfer.model.spec import ModelSpec, Rope
from cpuinfer.model.weights.synthetic import SyntheticTensors
from tests.support.numpy_decoder import reference_logits
from tests.support.runners import all_logits, make_runner, same_bits

ROPE = Rope(tuple(2.0**-i for i in range(10)))
ATTENTION = Attention(6, 2, 24, scale=0.2, rope=ROPE)
LAYERS = (
    (ATTENTION, Mlp(72)),
    (replace(ATTENTION, window=37), Mlp(40)),
    (replace(ATTENTION, window=300, rope=None), Mlp(40)),
)
SPEC = ModelSpec(99, 56, LAYERS, norm_eps=1e-5)
MIXTURE = replace(SPEC, layers=((ATTENTION, Experts(40, 5, 3, True)), *LAYERS))
TOKENS = np.random.default_rng(0).integers(0, 99, 560).tolist()


def assert_near_reference(spec, tokens, tolerance=0.01, **options):
    ours = all_logits(make_runner(spec, **options), tokens)
    expected = reference_logits(spec, SyntheticTensors(spec), tokens)
    assert np.abs(ours - expected).max() < tolerance * expected.std()


def test_windows_and_segments_match_the_reference():
    assert_near_reference(SPEC, TOKENS)


@pytest.mark.parametrize("kv", [Element.INT8, Element.UINT8])
def test_an_8_bit_cache_stays_near_the_reference(kv):
    assert_near_reference(SPEC, TOKENS, 0.1, kv=kv)


@pytest.mark.parametrize("head_size", [64, 80, 100, 128, 256])
def test_head_sizes_match_the_reference(head_size):
    shape = {"head_size": head_size, "heads": 2, "kv_heads": 1, "scale": 0.1}
    spec = replace(SPEC, layers=tuple((replace(a, **shape), mlp) for a, mlp in LAYERS))
    assert_near_reference(spec, TOKENS[:50])
    assert_near_reference(spec, TOKENS[:50], 0.2, kv=Element.UINT8)


def test_each_layer_has_heads_of_its_own():
    layers = (
        LAYERS[0],
        (Attention(3, 3, 40, 0.1, ROPE), Mlp(40)),
        (Attention(8, 1, 16, 0.2, None), Mlp(24)),
    )
    assert_near_reference(replace(SPEC, layers=layers), TOKENS[:300])


def test_pages_behind_a_window_are_not_read():
    runner = make_runner(SPEC)
    whole, tables = all_logits(runner, TOKENS), []
    for group in runner.groups:
        behind = max(0, 559 - group.window + 1) // 16 if group.window else 0
        tables.append([-1] * behind + list(range(behind, 35)))
    for state, group in zip(runner.states, tables, strict=True):
        state[: group.count(-1)] = 0xFF
    runner.run([Span(TOKENS[559:], 559, tables, 1)])
    assert [table.count(-1) for table in tables] == [0, 32, 16]
    assert same_bits(runner.logits, whole[559:])


def test_a_spans_cost_is_its_rows_and_grows_with_depth_until_the_window_is_full():
    runner = make_runner(replace(SPEC, layers=LAYERS[1:2] * 2))
    assert (runner.cost(0, 1), runner.cost(0, 2)) == (1, 2)
    assert runner.cost(0, 10) < runner.cost(20, 10) < runner.cost(40, 10) == runner.cost(500, 10)


def test_a_ragged_tied_vocabulary_matches_the_reference():
    assert_near_reference(replace(SPEC, vocab_size=49155, tied=True), [49154, 49152, 0, 49151])


def test_a_residual_beyond_fp16_matches_the_reference():
    assert_near_reference(replace(SPEC, embedding_scale=2.0**20), TOKENS[:20])


@pytest.mark.parametrize(
    ("dtype", "kv"), [("fp16", Element.FP16), ("int4", Element.INT8), ("fp16", Element.UINT8)]
)
def test_chunks_threads_and_stale_pages_change_no_bit(dtype, kv):
    runner = make_runner(MIXTURE, dtype=dtype, kv=kv)
    whole = all_logits(runner, TOKENS)
    assert np.isfinite(whole).all()
    for threads, chunk in [(1, 1), (2, 7), (3, 9), (5, 25), (2, 97), (1, 255), (2, 257)]:
        runner.threads = threads
        for state in runner.states:
            state[:] = 0xFF  # NaN, as fp16 and as a scale.
        assert same_bits(all_logits(runner, TOKENS, chunk, range(199, 0, -3)), whole), chunk
    runner.close()


def test_threads_that_share_the_norm_of_a_row_change_no_bit():
    runner = make_runner(replace(SPEC, hidden_size=1100, layers=LAYERS[:1]), dtype="w16a16")
    whole = all_logits(runner, TOKENS[:6])
    runner.threads = 9
    for chunk in (1, 2):
        assert same_bits(all_logits(runner, TOKENS[:6], chunk), whole)
    (norm, *_) = (op for op in runner.plan.operations if isinstance(op, NormAndPrepare))
    assert norm.prepare.record["part_width"] == 288
    runner.close()


def test_neighbours_change_no_bit():
    runner = make_runner(MIXTURE)
    prompts = [TOKENS[start : start + 1 + start % 16] for start in range(30)]
    alone = [all_logits(runner, prompt)[-1] for prompt in prompts]
    for batch in range(2, 31):
        runner.run(
            [Span(prompt, 0, [[page]] * 3, 1) for page, prompt in enumerate(prompts[:batch])]
        )
        assert same_bits(runner.logits, np.array(alone[:batch])), batch


@pytest.mark.parametrize("kv", [Element.FP16, Element.INT8, Element.UINT8])
def test_a_nan_reaches_later_rows_and_no_earlier_one(kv):
    class Poisoned(SyntheticTensors):
        def array(self, role, layer=None):
            if role != "positions":
                return super().array(role, layer)
            table = np.zeros((40, SPEC.hidden_size), np.float32)
            table[21] = np.nan
            return table

    logits = all_logits(
        make_runner(replace(SPEC, positions=40), Poisoned(SPEC), kv=kv), TOKENS[:40]
    )
    assert same_bits(logits[:21], all_logits(make_runner(SPEC, kv=kv), TOKENS[:21]))
    assert np.isnan(logits[21:]).all()


def test_keys_and_values_beyond_fp16_saturate():
    class Loud(SyntheticTensors):
        def array(self, role, layer=None):
            weight = super().array(role, layer)
            return weight * 1e6 if role == "attention_norm" else weight

    runner = make_runner(SPEC, Loud(SPEC))
    assert np.isfinite(all_logits(runner, TOKENS[:20])).all()
    assert max(np.abs(state.view(np.float16)).max() for state in runner.states) == 65504


def test_the_callers_rounding_mode_changes_no_bit_and_is_kept():
    runner, libm = make_runner(SPEC), ctypes.CDLL("libm.so.6")
    expected = all_logits(runner, TOKENS[:20])
    toward_zero = 0xC00000 if platform.machine() == "aarch64" else 0xC00
    assert libm.fesetround(toward_zero) == 0
    try:
        logits, mode = all_logits(runner, TOKENS[:20]), libm.fegetround()
    finally:
        libm.fesetround(0)
    assert same_bits(logits, expected)
    assert mode == toward_zero
