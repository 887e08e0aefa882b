"""A quick test of freshly compiled kernels against answers that every CPU must give."""

import hashlib
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from cpuinfer.errors import CpuinferError
from cpuinfer.kernels.layout import Element
from cpuinfer.kernels.matmul.dots import Dot, basic_dot
from cpuinfer.kernels.matmul.formats import FORMATS, Format
from cpuinfer.kernels.matmul.gguf.layouts import BLOCK_FORMATS
from cpuinfer.kernels.matmul.page_tiles import INTEGER_FORMATS
from cpuinfer.kernels.ops.pooling import Marks
from cpuinfer.kernels.runtime import cache
from cpuinfer.kernels.runtime.compiler import keep, sources_digest
from cpuinfer.kernels.runtime.pool import Pool
from cpuinfer.kernels.simd import target
from cpuinfer.model.blocks.attention import Attention, QueryGrowth, ValueSpec
from cpuinfer.model.blocks.clipped import ClippedMlp
from cpuinfer.model.blocks.delta_net import DeltaNet
from cpuinfer.model.blocks.experts import Clamp, ExpertGroups, Experts, Router, SharedExpert
from cpuinfer.model.blocks.latent import LatentAttention
from cpuinfer.model.blocks.layer_inputs import AddInput, LayerInputs, Rescale
from cpuinfer.model.blocks.mamba import Mamba
from cpuinfer.model.blocks.mlp import Mlp
from cpuinfer.model.blocks.mlp_with_experts import MlpWithExperts
from cpuinfer.model.blocks.ngrams import NGrams
from cpuinfer.model.blocks.norms import NoPreNorm, Normalize
from cpuinfer.model.blocks.pooling import Dense, Pooling, TokenTypes
from cpuinfer.model.blocks.shared_kv import SharedKVAttention
from cpuinfer.model.blocks.short_conv import ShortConv
from cpuinfer.model.blocks.sparse import Indexer, SparseAttention
from cpuinfer.model.blocks.vision import (
    LearnedStatistics,
    MergePatches,
    Pixels,
    Positions,
    Projector,
    TowerNorm,
)
from cpuinfer.model.builder import Builder
from cpuinfer.model.decoder import Network, emit_decoder
from cpuinfer.model.encoder import EncoderInput, EncoderSpec, emit_encoder, encoder_limits, spans_of
from cpuinfer.model.run.batch import Draw, Span
from cpuinfer.model.run.runner import Runner
from cpuinfer.model.run.sizing import KV_ELEMENTS, Limits
from cpuinfer.model.spec import HyperConnections, Layer, ModelSpec, Rope
from cpuinfer.model.tower import TowerSpec, emit_tower, tower_batch, tower_limits
from cpuinfer.model.weights.loader import Loader
from cpuinfer.model.weights.synthetic import SyntheticTensors, synthetic_adapter, synthetic_pixels
from cpuinfer.mpi.world import World
from cpuinfer.sampling_params import SamplingParams

# `python -m cpuinfer.model.checks.selftest` prints these. A released one never changes.
ANSWERS = {
    "fp16": "7aff0e7b3a81a12d",
    "bf16": "7aff0e7b3a81a12d",
    "int8": "9578e866268720b0",
    "int4": "3a31429d5fa3445c",
    "w16a16": "f0b245f0a8de000c",
    "w8a8": "d09d2182b6b12438",
    "given-int8": "5273a0c0ac561f56",
    "given-int4": "53921c13f5eadf3d",
    "given-fp8": "0621513a994c6c9e",
    "given-int8-a8": "b72c62674e360bbc",
    "given-int4-a8": "dbcf30251aee8f5b",
    "Q4_0": "f3f319ded843c212",
    "Q4_1": "771ec48ad54ebef9",
    "Q5_0": "f081068c3a27f850",
    "Q5_1": "12a6a241428da92a",
    "Q8_0": "e3c47e5981763241",
    "Q2_K": "7d9560c7020b82e0",
    "Q3_K": "c9cfc90d00c9f350",
    "Q4_K": "5ebd6b0dfa851df4",
    "Q5_K": "f9df34d94cf0db1f",
    "Q6_K": "b3d8d99bc8ea4cad",
    "IQ4_NL": "5911b313ee7383b0",
    "IQ4_XS": "62e580b81d4643f3",
    "MXFP4": "e8443be61870641a",
    "NVFP4": "7a532efece28b6fb",
    "IQ3_S": "9358fa5bd0a5c6ea",
    "IQ3_XXS": "d291329cc7aa45cd",
    "IQ2_S": "72dfa99b93e7b066",
    "IQ2_XS": "2badae9e7a5f9b8f",
    "IQ2_XXS": "885840d974abcd6b",
    "IQ1_S": "1f78f371cda24c3d",
    "IQ1_M": "202e3d8c0022afca",
    "Q2_0": "1599615e208963f5",
    "PQ2_0": "3cb50828fce83de8",
    "Q1_0": "e68530ce95359ee7",
    "kv-int8": "108bd96cdeecdb15",
    "experts": "79c106584c420b34",
    "routers": "03029eb20c38f703",
    "recurrent": "e5068a4982cc40fe",
    "encoder": "43d6c6680a219dbd",
    "streams": "d3c8e091fb27312b",
    "gates": "d63efe8b79a485af",
    "shared-attention": "8ae60fbc44f0597f",
    "latent": "02c05caf788b1b0a",
    "latent-kv-int8": "5f34c049653f2e8c",
    "sparse": "e14f4581f98084cd",
    "sparse-kv-int8": "1ca195479ce8a880",
    "kv-int8-dot": "35abde773a55f502",
    "latent-kv-int8-dot": "b82eb6843aa7a669",
    "sparse-kv-int8-dot": "9d1ab31b7896a20b",
    "tower": "f376883325bb30b6",
    "adapters": "bb310d38aff7f31d",
}
_SIGMOID = Router(
    sigmoid=True, bias=True, corrected=True, groups=ExpertGroups(4, 2, 2), epsilon=0.25, scale=2.5,
    expert_scales=True,
)  # fmt: skip
# What follows attention in each of the two layers, unless it is a plain MLP.
_FEED_FORWARD = {
    "experts": (Experts(300, 5, 2, normalize=True), Mlp(72)),
    "routers": (
        Experts(24, 20, 3, True, "relu2", False, router=_SIGMOID, shared=SharedExpert(40, True)),
        Experts(40, 4, 2, normalize=False, bias=True, clamp=Clamp(1.5, 1.75)),
    ),
}
_RECURRENT = (DeltaNet(2, 4, 24, 40, taps=4), Mamba(6, 2, 24, 20, taps=4), ShortConv(3, bias=True))
_ROPE = Rope(tuple(1 / 2**index for index in range(16)))
_ATTENTION = Attention(2, 1, 64, scale=0.125, rope=_ROPE)
_KV_SOURCE = replace(_ATTENTION, head_norms=True, values=ValueSpec(normed=True, from_keys=True))
# The cases that have other layers altogether.
_LAYERS: dict[str, tuple[Layer, ...]] = {
    "recurrent": tuple((block,) for block in _RECURRENT),
    "gates": (
        (replace(_ATTENTION, sinks=True, gate_size=1),),
        (replace(_ATTENTION, query_growth=QueryGrowth(0.25, 40), gate_size=64),),
    ),
    "shared-attention": (
        (LayerInputs(24), _KV_SOURCE, Rescale()),
        (SharedKVAttention(_KV_SOURCE, 0), AddInput(24, "gelu_tanh")),
    ),
    "latent": ((LatentAttention(3, 72, 24, 40, 0.125, _ROPE, 1e-5, query_latent_size=40),),),
    "sparse": ((SparseAttention(_ATTENTION, Indexer(2, 40, budget=272, bundle=4)),),),
}
_CHUNKS = (*range(1, 14), 100, 100, 1, 3)  # Every tile height, several row blocks, two segments.


def check(
    spec: ModelSpec, dots: Mapping[Format, Dot], kv: Element, pool: Pool, lora: bool = False
) -> None:
    """Run, once per compilation, the cases that cover a model's kernels."""
    cases: list[tuple[str, Dot | None]] = [(format.name, dot) for format, dot in dots.items()]
    cases += [(case, None) for case in _block_cases(spec, kv)]
    cases += [("adapters", None)] if lora else []
    if kv == Element.UINT8:
        cases += [("kv-int8-dot", dots[f]) for f in INTEGER_FORMATS.values() if f in dots]
    for case, dot in cases:
        passed = f"{case}-{dot and dot.key}-{ANSWERS[case]}-{sources_digest()}.passed"
        with cache.locked(passed):
            if cache.read(passed) is None:
                _check_case(case, dot, pool)
                keep(passed, b"")


def _block_cases(spec: ModelSpec, kv: Element) -> list[str]:
    suffix = {element: f"-kv-{name}" for name, element in KV_ELEMENTS.items()}[kv]
    suffix = suffix.removesuffix("-kv-fp16")
    routed = [*spec.blocks(Experts), *spec.blocks(MlpWithExperts)]
    sparse = spec.blocks(SparseAttention)
    attentions = spec.blocks(Attention) + [block.attention for block in sparse]
    needed = {
        "kv-int8": kv == Element.INT8,
        **dict.fromkeys(_FEED_FORWARD, routed),
        "recurrent": any(spec.blocks(type(block)) for block in _RECURRENT),
        "streams": spec.streams,
        "encoder": isinstance(spec, EncoderSpec),
        "tower": isinstance(spec, TowerSpec),
        "gates": any(block.sinks or block.gate_size or block.query_growth for block in attentions),
        "shared-attention": spec.blocks(Rescale),
        f"latent{suffix}": spec.blocks(LatentAttention),
        f"sparse{suffix}": sparse,
    }
    return [case for case in needed if needed[case]]


def _check_case(case: str, dot: Dot | None, pool: Pool) -> None:
    if answer(case, pool, dot) != ANSWERS[case]:
        cure = " Try NUMBA_CPU_NAME=haswell NUMBA_CPU_FEATURES= for the AVX2 target."
        raise CpuinferError(
            f"The kernels compiled for {target.cpu_name()} fail their known-answer test "
            f"({case}), and would not give the same bits as other machines."
            + (cure if target.instruction_set() != "neon" else "")
        )


def answer(case: str, pool: Pool, dot: Dot | None = None) -> str:
    """Hash a tiny model's logits, samples and logprobs, using `dot` wherever it serves."""
    if case == "encoder":
        return _encoder_answer(pool)
    if case == "tower":
        return _tower_answer(pool)
    lora = case == "adapters"
    first, second = _FEED_FORWARD.get("experts" if lora else case, (Mlp(300), Mlp(72)))
    usual = ((_ATTENTION, first), (replace(_ATTENTION, window=40), second))
    blocks, _, kv_dtype = case.partition("kv-")
    layers = _LAYERS.get(blocks.removesuffix("-"), usual)
    spec = ModelSpec(83, 80, layers, norm_eps=1e-5, logit_softcap=9)
    if case == "streams":
        ngrams = NGrams(3, 2, 10, taps=4, separator=1)
        spec = replace(spec, layers=((ngrams, _ATTENTION, first),), streams=HyperConnections(3, 20))
    given = re.fullmatch(r"given-(\w+)(-a8)?", case)
    code: Any = given and given[1]
    if case in BLOCK_FORMATS:  # Rows are whole blocks, and some are too long for one copy.
        code = case
        spec = replace(spec, hidden_size=256, layers=((_ATTENTION, Mlp(1280)),))
    dtype = case if case in FORMATS and not given else "fp16"
    if given and given[2]:
        dtype = "w8a8"
    here = target.instruction_set()
    loader = Loader(
        dot.instruction_set if dot else here,
        lambda format: dot if dot and dot.takes(format) else basic_dot(format, here),
    )
    limits = Limits(100, 100, 100, 320, KV_ELEMENTS[kv_dtype or "fp16"])
    decoder = emit_decoder(
        Builder(spec, SyntheticTensors(spec, code), dtype, limits, loader, lora=lora)
    )
    loader.fill(pool, lambda _: None)
    runner = Runner(decoder, 20, pool, World.solo())
    adapters = [synthetic_adapter(spec, 0, 12)] if lora else []

    params = SamplingParams(temperature=0.75, top_k=40, top_p=0.875, logprobs=2)
    digest = hashlib.sha256()
    tokens: list[int] = []
    for size in _CHUNKS:
        chunk = [(len(tokens) + index) ** 2 % spec.vocab_size for index in range(size)]
        draws = [Draw(params, 1, index, tokens) for index in range(size)]
        spans = [Span.plain(chunk, len(tokens), runner.groups, range(20))]
        inputs = runner.adapters.inputs(spans, adapters) if runner.adapters else None
        picked = runner.run(spans, draws, inputs)
        digest.update(runner.logits.tobytes() + repr([p[:3] for p in picked]).encode())
        tokens += chunk
    return digest.hexdigest()[:16]


def _encoder_answer(pool: Pool) -> str:
    whole = replace(_ATTENTION, bidirectional=True, distance_bias=True)
    first = (TokenTypes(2), NoPreNorm(whole), Normalize("after"), Mlp(72, "gelu", gated=False))
    last = (replace(whole, window=40), Pooling(mean=True), Dense("out", 80, 20, True, "tanh"))
    spec = EncoderSpec(83, 80, (first, last), norm_eps=1e-5, norm="layer", norm_bias=True)
    runner = _plain_runner(spec, emit_encoder, *encoder_limits(320), pool)
    texts = [[index**2 % spec.vocab_size for index in range(size)] for size in (2, 29, 300)]
    runner.run(spans_of([EncoderInput(tokens, Marks(9, 1)) for tokens in texts]))
    return hashlib.sha256(runner.outputs.tobytes()).hexdigest()[:16]


def _tower_answer(pool: Pool) -> str:
    pixels = Pixels(3, "ctyx", 1 / 255, (0.25, 0.5, 0.75), (0.5, 0.25, 1.0), frames=2)
    attention = replace(_ATTENTION, bidirectional=True)
    first = (pixels, Dense("patches", pixels.width, 80), Positions(5))
    projector = (MergePatches(2, 0.25), LearnedStatistics(), TowerNorm("last", 80, 1e-5))
    layers = (
        (*first, replace(attention, in_windows=True), ClippedMlp(72, output_norm=True)),
        (attention, Projector(projector)),
    )
    spec = TowerSpec(0, 80, layers, 1e-5, merge=2, rope_axes=(0, 1) * 8, window=3)
    runner = _plain_runner(spec, emit_tower, *tower_limits(320), pool)
    batch = tower_batch(spec, synthetic_pixels(0, 42, 60))
    runner.run(batch.spans, inputs=batch.inputs)
    return hashlib.sha256(runner.outputs.tobytes()).hexdigest()[:16]


def _plain_runner(
    spec: ModelSpec, emit: Callable[[Builder], Network], limits: Limits, pages: int, pool: Pool
) -> Runner:
    loader = Loader(target.instruction_set())
    network = emit(Builder(spec, SyntheticTensors(spec), "fp16", limits, loader))
    loader.fill(pool, lambda _: None)
    return Runner(network, pages, pool, World.solo())


if __name__ == "__main__":
    for name in ANSWERS:
        print(f'    "{name}": "{answer(name, Pool([0], False))}",')
