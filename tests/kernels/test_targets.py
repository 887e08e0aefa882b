"""Other CPUs' code is compiled and read here; only this machine's can run."""

import platform
import re

import pytest

from cpuinfer.kernels.matmul.dots import DOTS, basic_dot
from cpuinfer.kernels.matmul.formats import FORMATS
from cpuinfer.kernels.matmul.gguf.layouts import BLOCK_FORMATS
from cpuinfer.kernels.matmul.gguf.tiles import COPY_TILES, CopyTile, PackedTile
from cpuinfer.kernels.matmul.tile import Method, unrolled_lines
from cpuinfer.kernels.ops.probes import round_flops
from tests.support.assembly import assembly, chains_assembly, inner_loop, spills
from tests.support.kernel_cache import python

x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="compiles for x86 CPUs")

CPUS = {"avx512": "sapphirerapids", "avx2": "haswell", "neon": "neoverse-n1"}
# What a product looks like, and how many of them make one vector of 16 lanes.
PRODUCTS = {
    ("fma", "avx512"): (r"vfmadd\w+ps.*%zmm", 1),
    ("fma", "avx2"): (r"vfmadd\w+ps.*%ymm", 2),
    ("fma", "neon"): (r"fmla\s+v\d+\.4s", 4),
    ("vpmaddwd", "avx512"): (r"(vpdpwssd|vpmaddwd).*%zmm", 1),
    ("vpmaddwd", "avx2"): (r"vpmaddwd.*%ymm", 2),
    ("vpmaddubsw", "avx512"): (r"vpmaddubsw.*%zmm", 1),
    ("vpmaddubsw", "avx2"): (r"vpmaddubsw.*%ymm", 2),
    ("smlal", "neon"): (r"smlal2?\s+v\d+\.(4s|8h)", 4),
    ("vpdpwssd", "avx512"): (r"vpdpwssd.*%zmm", 1),
    ("vpdpwssd", "avx2"): (r"vpdpwssd.*%ymm", 2),
    ("vpdpbusd", "avx512"): (r"vpdpbusd.*%zmm", 1),
    ("vpdpbusd", "avx2"): (r"vpdpbusd.*%ymm", 2),
    ("vdpbf16ps", "avx512"): (r"vdpbf16ps.*%zmm", 1),
    ("sdot", "neon"): (r"\tsdot\s+v\d+\.4s", 4),
    ("i8mm", "neon"): (r"(usmmla|usdot)\s+v\d+\.4s", 2),
}
CASES = [
    pytest.param(FORMATS[name], dot, id=f"{name}-{dot.name}-{dot.instruction_set}")
    for name in ("w16a16", "int8", "int4", "w8a8")
    for dot in DOTS
    if dot.takes(FORMATS[name]) and dot.name not in ("fma", "amx")
]


def cpu_for(dot):
    """LLVM may know an Arm CPU only as generic."""
    others = {"avxvnni": "alderlake", "dotprod": "generic", "i8mm": "generic"}
    return others.get("".join(dot.features), CPUS[dot.instruction_set])


@pytest.mark.parametrize("instruction_set", CPUS)
def test_float_loops_are_wide_fmas_without_spills(instruction_set):
    format = FORMATS["fp16"]
    dot, (product, per_vector) = (
        basic_dot(format, instruction_set),
        PRODUCTS["fma", instruction_set],
    )
    for rows, panels in dot.shapes(format).items():
        loop = inner_loop(assembly(format, dot, rows, panels, CPUS[instruction_set]), product)
        vectors = unrolled_lines(panels, instruction_set) * rows * panels
        assert len(re.findall(product, loop)) == vectors * per_vector
        assert re.search("vcvtph2ps|fcvtl", loop) and not spills(loop)


@pytest.mark.parametrize(("format", "dot"), CASES)
def test_dot_product_loops_are_wide_and_without_spills(format, dot):
    product, per_vector = PRODUCTS[dot.name, dot.instruction_set]
    for rows, panels in dot.shapes(format).items():
        loop = inner_loop(assembly(format, dot, rows, panels, cpu_for(dot)), product)
        vectors = dot.line_terms(dot.arranged(format)) * rows * panels
        assert len(re.findall(product, loop)) >= vectors * per_vector, rows
        assert not spills(loop), rows


@pytest.mark.parametrize(("format", "dot"), CASES)
def test_the_probe_of_an_instruction_does_all_the_products_that_it_counts(format, dot):
    product, per_vector = PRODUCTS[dot.name, dot.instruction_set]
    method = Method(dot.arranged(format), dot)
    loop = inner_loop(chains_assembly(method, cpu_for(dot)), product)
    vectors = 4 * round_flops(method) // (2 * 16 * dot.term_inputs)  # It is unrolled four times.
    assert len(re.findall(product, loop)) >= vectors * per_vector and not spills(loop)


@pytest.mark.parametrize("instruction_set", CPUS)
def test_block_tiles_look_codes_up_with_a_shuffle_and_hardly_spill(instruction_set):
    format, cpu = BLOCK_FORMATS["MXFP4"], CPUS[instruction_set]
    dot = [dot for dot in DOTS if dot.instruction_set == instruction_set and dot.takes(format)][-1]
    cpu = "alderlake" if "avxvnni" in dot.features else cpu
    product, per_vector = PRODUCTS[dot.name, instruction_set]
    for tile, (rows, panels) in {PackedTile: (4, 1), CopyTile: COPY_TILES[instruction_set]}.items():
        loop = inner_loop(assembly(format, dot, rows, panels, cpu, tile), product)
        assert len(re.findall(product, loop)) == 8 * rows * panels * per_vector
        assert bool(re.search("vpshufb|tbl", loop)) == (tile is PackedTile)
        assert len(spills(loop)) <= 2


AMX = """
from cpuinfer.kernels.matmul import dots, formats, product, tile
from cpuinfer.kernels.runtime import compiler
from cpuinfer.kernels.simd import target
(amx,) = (dot for dot in dots.DOTS if dot.name == "amx")
product.specialised = lambda f, *_: print(compiler.KernelSource(f).optimised().get_asm_str())
print(target.instruction_set())
product.product(tile.Method(formats.FORMATS["w8a8"], amx))
"""


@x86
def test_amx_is_set_up_used_for_16_rows_and_released(tmp_path):
    result = python(AMX, tmp_path, "sapphirerapids")
    assert result.stdout.startswith("avx512\n"), result.stderr
    assert result.stdout.find("ldtilecfg") > 0 and "tilerelease" in result.stdout
    loop = inner_loop(result.stdout, "tdpbsud")
    used = re.findall(r"tdpbsud\t%tmm[5-7], %tmm4, %tmm(\d)", loop)
    assert used == list("0123") and loop.count("tileloadd") == 5
    for instruction in ("tilezero", "tilestored"):
        assert set(re.findall(rf"{instruction}\t%tmm(\d)", result.stdout)) == set("0123")


@x86
@pytest.mark.parametrize(("cpu", "features"), [("generic", None), ("ivybridge", "")])
def test_a_target_below_avx2_is_refused_in_one_line(tmp_path, tiny_model, cpu, features):
    code = f"from cpuinfer.cli.main import main; exit(main(['bench', '{tiny_model}']))"
    result = python(code, tmp_path, cpu, features)
    assert result.returncode == 1
    assert re.fullmatch(
        r".*needs AVX2 with FMA and F16C, or AArch64\..*=haswell.*\n", result.stderr
    )


NUMBAS_TARGET = """
from numba.core.registry import cpu_target
from cpuinfer.kernels.simd import target
codegen = cpu_target.target_context.codegen()
assert (target.cpu_name(), target.feature_flags()) == codegen.magic_tuple()[1:]
assert "avx2" not in target.features()
"""


@x86
def test_the_probe_sees_that_numba_turns_avx_off_for_a_disguised_cpu(tmp_path):
    result = python(NUMBAS_TARGET, tmp_path, "nocona", None)
    assert result.returncode == 0, result.stderr
