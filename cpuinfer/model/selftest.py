"""A quick test of freshly compiled kernels against answers that every CPU must give."""

import hashlib
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from cpuinfer.errors import CpuinferError
from cpuinfer.kernels.layout import Element, WeightFormat
from cpuinfer.kernels.runtime.compiler import cache_folder, sources_digest
from cpuinfer.kernels.runtime.pool import Pool
from cpuinfer.kernels.simd import target
from cpuinfer.model.batch import Draw, Span
from cpuinfer.model.blocks.attention import Attention
from cpuinfer.model.blocks.experts import Experts
from cpuinfer.model.blocks.mlp import Mlp
from cpuinfer.model.builder import Builder
from cpuinfer.model.decoder import emit_decoder
from cpuinfer.model.loader import CODES, FORMATS, Loader
from cpuinfer.model.runner import Runner
from cpuinfer.model.sizing import Limits
from cpuinfer.model.spec import ModelSpec, Rope
from cpuinfer.model.synthetic import SyntheticTensors
from cpuinfer.mpi.world import World
from cpuinfer.sampling_params import SamplingParams

# `python -m cpuinfer.model.selftest` prints these. They change only with NUMERICS_VERSION.
ANSWERS = {
    "fp16": "7aff0e7b3a81a12d",
    "bf16": "7aff0e7b3a81a12d",
    "int8": "9578e866268720b0",
    "int4": "3a31429d5fa3445c",
    "given-int8": "5273a0c0ac561f56",
    "given-int4": "53921c13f5eadf3d",
    "given-fp8": "0621513a994c6c9e",
    "kv-int8": "108bd96cdeecdb15",
    "experts": "79c106584c420b34",
}
_CHUNKS = (*range(1, 14), 100, 100, 1, 3)  # Every tile height, several row blocks, two segments.


def check(spec: ModelSpec, layouts: Iterable[WeightFormat], kv: Element, pool: Pool) -> None:
    """Run, once per compilation, the cases that cover a model's kernels."""
    cases = {_case(layout) for layout in layouts}
    cases |= {"kv-int8"} if kv == Element.INT8 else set()
    cases |= {"experts"} if spec.blocks(Experts) else set()
    for case in sorted(cases):
        passed = cache_folder() / f"passed-{case}-{ANSWERS[case]}-{sources_digest()}"
        if passed.exists():
            continue
        if answer(case, pool, target.instruction_set()) != ANSWERS[case]:
            cure = " Try NUMBA_CPU_NAME=haswell NUMBA_CPU_FEATURES= for the AVX2 target."
            raise CpuinferError(
                f"The kernels compiled for {target.cpu_name()} fail their known-answer test "
                f"({case}), and would not give the same bits as other machines."
                + (cure if target.instruction_set() != "neon" else "")
            )
        with suppress(OSError):
            passed.touch()


def answer(case: str, pool: Pool, instruction_set: str) -> str:
    """A digest of a tiny model's logits, samples and logprobs."""
    rope = Rope(tuple(1 / 2**index for index in range(16)))
    attention = Attention(2, 1, 64, scale=0.125, rope=rope)
    mlp = Experts(300, 5, 2, normalize=True) if case == "experts" else Mlp(300)
    layers = ((attention, mlp), (replace(attention, window=40), Mlp(72)))
    spec = ModelSpec(83, 80, layers, norm_eps=1e-5, logit_softcap=9)
    code: Any = case.removeprefix("given-") if case.startswith("given-") else None
    loader = Loader(instruction_set)
    dtype = case if case in FORMATS else "fp16"
    limits = Limits(100, 100, 100, 320, Element.INT8 if case == "kv-int8" else Element.FP16)
    decoder = emit_decoder(Builder(spec, SyntheticTensors(spec, code), dtype, limits, loader))
    loader.fill(pool, lambda _: None)
    runner = Runner(decoder, 20, pool, World.solo())
    tables = [range(group.size) for group in runner.groups]

    params = SamplingParams(temperature=0.75, top_k=40, top_p=0.875, logprobs=2)
    digest = hashlib.sha256()
    tokens: list[int] = []
    for size in _CHUNKS:
        chunk = [(len(tokens) + index) ** 2 % spec.vocab_size for index in range(size)]
        draws = [Draw(params, 1, index, tokens, 0) for index in range(size)]
        picked = runner.run([Span(chunk, len(tokens), tables, size)], draws)
        digest.update(runner.logits.tobytes() + repr([tuple(p) for p in picked]).encode())
        tokens += chunk
    return digest.hexdigest()[:16]


def _case(layout: WeightFormat) -> str:
    given = {code: f"given-{name}" for name, code in CODES.items()}
    return {own: name for name, own in FORMATS.items()}.get(layout) or given[layout.code]


if __name__ == "__main__":
    for name in ANSWERS:
        print(f'    "{name}": "{answer(name, Pool([0], False), target.instruction_set())}",')
