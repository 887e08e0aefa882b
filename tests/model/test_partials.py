import numpy as np

from cpuinfer.kernels.layout import PAGE_TOKENS, SEGMENT_TOKENS
from cpuinfer.kernels.ops.attention.paging import PARTIALS
from cpuinfer.model.blocks.attention import Attention
from cpuinfer.model.run.batch import Span
from cpuinfer.model.spec import ModelSpec
from tests.support.runners import all_logits, make_runner, same_bits

SPEC = ModelSpec(20, 16, ((Attention(2, 1, 16, scale=0.25, rope=None),),), norm_eps=1e-5)


def test_more_split_runs_than_there_is_room_for_give_the_same_bits():
    """Each run is the last 8 tokens of one text of 4 segments, in a last page of its own."""
    runs, tokens = 70, np.random.default_rng(0).integers(0, 20, 3 * SEGMENT_TOKENS + 8).tolist()
    assert runs * 8 * 4 > PARTIALS
    runner, shared = make_runner(SPEC), 3 * SEGMENT_TOKENS // PAGE_TOKENS
    expected = all_logits(runner, tokens)[-8:]
    tables = ([*range(shared), shared + 1 + run] for run in range(runs))
    runner.run([Span(tokens[-8:], len(tokens) - 8, [table], 8) for table in tables])
    assert same_bits(runner.logits, np.tile(expected, (runs, 1)))
