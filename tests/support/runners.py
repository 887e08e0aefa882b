"""Runners and kernels without files, for tests below the engine."""

from functools import cache

import numpy as np

from cpuinfer.kernels.layout import Element
from cpuinfer.kernels.runtime.plan import Plan, make_rows
from cpuinfer.kernels.runtime.pool import Pool
from cpuinfer.kernels.simd import target
from cpuinfer.model.builder import Builder
from cpuinfer.model.decoder import emit_decoder
from cpuinfer.model.run.batch import Span
from cpuinfer.model.run.runner import Runner
from cpuinfer.model.run.sizing import Limits
from cpuinfer.model.weights.loader import Loader
from cpuinfer.model.weights.synthetic import SyntheticTensors
from cpuinfer.mpi.world import World


@cache
def pool(threads=2):
    return Pool([0] * threads, pinned=False)


def run(*operations):
    pool().run(Plan(operations))


def rows_of(values):
    """Rows that hold `values`, with NaN beyond their width."""
    rows = make_rows(*values.shape, np.array([len(values)]))
    rows.data[:] = np.nan
    rows.data[:, : rows.width] = values
    return rows


def make_runner(spec, tensors=None, dtype="fp16", kv=Element.FP16):
    loader = Loader(target.instruction_set())
    limits = Limits(600, 600, 200, 1024, kv)
    decoder = emit_decoder(Builder(spec, tensors or SyntheticTensors(spec), dtype, limits, loader))
    loader.fill(pool(), lambda _: None)
    return Runner(decoder, 200, pool(), World.solo(), slots=16)


def all_logits(runner, tokens, chunk=None, pages=range(64)):
    chunk, rows = chunk or runner.max_outputs, []
    for start in range(0, len(tokens), chunk):
        part = tokens[start : start + chunk]
        runner.run([Span.plain(part, start, runner.groups, pages)])
        rows.append(runner.logits.copy())
    return np.concatenate(rows)


def same_bits(a, b):
    return a.shape == b.shape and a.tobytes() == b.tobytes()
