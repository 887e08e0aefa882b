"""Other CPUs' code is compiled and read here; only this machine's can run."""

import os
import platform
import re
import subprocess
import sys

import pytest
from llvmlite import binding, ir

from cpuinfer.kernels.layout import Element
from cpuinfer.kernels.matmul.tile import Kind, Walk, emit_tile, unrolled_lines
from cpuinfer.kernels.simd.target import CODE_TILES, TILES

x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="compiles for x86 CPUs")

ASSEMBLY = """
from cpuinfer.kernels.simd import target
from cpuinfer.kernels.layout import Element
from cpuinfer.kernels.matmul.product import product
from cpuinfer.kernels.matmul.tile import Kind, Walk
kind = Kind({})
print(target.instruction_set())
print(product(kind, target.instruction_set())._library.get_asm_str())
"""


def python(code, cache, cpu=None):
    chosen = {"NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": ""} if cpu else {}
    environment = os.environ | chosen | {"XDG_CACHE_HOME": str(cache)}
    command = [sys.executable, "-c", code]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def inner_loop(assembly, function, instruction):
    """The loop, from a label to the branch back to it, that has most of this instruction."""
    body = assembly.split(f"\n{function}:")[1].split(".Lfunc_end")[0]
    loops = re.findall(r"(\.LBB\w+):\n((?:\t.*\n)*?\t.*\1\n)", body)
    return max((loop for _, loop in loops), key=lambda loop: len(re.findall(instruction, loop)))


def spills(loop):
    """Stores of vector registers to the stack."""
    return re.findall(r"%[xyz]mm.*%rsp|\tst\w+\tq\d+.*\[sp", loop)


@x86
@pytest.mark.parametrize(
    ("cpu", "name", "register", "per_vector"),
    [("sapphirerapids", "avx512", "zmm", 1), ("haswell", "avx2", "ymm", 2)],
)
def test_gemm_loops_are_wide_fmas_without_spills(tmp_path, cpu, name, register, per_vector):
    result = python(ASSEMBLY.format("Walk.PLAIN, Element.FP16"), tmp_path, cpu)
    assert result.stdout.startswith(name + "\n"), result.stderr
    for rows, panels in TILES[name].items():
        loop = inner_loop(result.stdout, f"tile_plain_fp16_fp32_{rows}x{panels}", "vfmadd")
        fmas = re.findall(rf"vfmadd\w+ps.*%{register}", loop)
        assert len(fmas) == unrolled_lines(panels, name) * rows * panels * per_vector
        assert not spills(loop)


@x86
@pytest.mark.parametrize(
    ("cpu", "name", "register", "per_vector"),
    [("sapphirerapids", "avx512", "zmm", 1), ("haswell", "avx2", "ymm", 2)],
)
@pytest.mark.parametrize(
    ("walk", "code", "product"),
    [("PAIRED", "UINT8", "(vpdpwssd|vpmaddwd)"), ("QUADS", "UINT4", "vpmaddubsw")],
)
def test_integer_loops_are_wide_and_without_spills(
    tmp_path, cpu, name, register, per_vector, walk, code, product
):
    result = python(ASSEMBLY.format(f"Walk.{walk}, Element.{code}, Element.FP16"), tmp_path, cpu)
    for rows, panels in CODE_TILES[name].items():
        tile = f"tile_{walk}_{code}_fp16_{rows}x{panels}".lower()
        loop = inner_loop(result.stdout, tile, product)
        assert len(re.findall(f"{product}.*%{register}", loop)) >= 2 * rows * panels * per_vector
        assert not spills(loop), tile


def aarch64_loop(kind, rows, panels, instruction):
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    machine = binding.Target.from_triple("aarch64-linux-gnu").create_target_machine("neoverse-n1")
    source = ir.Module()
    source.triple = "aarch64-linux-gnu"
    tile = emit_tile(source, kind, rows, panels)
    tile.linkage = "external"
    module = binding.parse_assembly(str(source))
    passes = binding.create_pass_builder(machine, binding.PipelineTuningOptions(speed_level=3))
    passes.getModulePassManager().run(module, passes)
    return inner_loop(machine.emit_assembly(module), tile.name, instruction)


@pytest.mark.parametrize(("rows", "panels"), TILES["neon"].items())
def test_the_tile_compiles_for_aarch64(rows, panels):
    loop = aarch64_loop(Kind(Walk.PLAIN, Element.FP16), rows, panels, "fmla")
    fmas = re.findall(r"fmla\s+v\d+\.4s", loop)
    assert len(fmas) == unrolled_lines(panels, "neon") * 4 * rows * panels
    assert "fcvtl" in loop and not spills(loop)


@pytest.mark.parametrize(("rows", "panels"), CODE_TILES["neon"].items())
@pytest.mark.parametrize(
    ("walk", "code"), [(Walk.PAIRED, Element.UINT8), (Walk.QUADS, Element.UINT4)]
)
def test_the_integer_tile_compiles_for_aarch64(rows, panels, walk, code):
    loop = aarch64_loop(Kind(walk, code, Element.FP16), rows, panels, "smlal")
    assert len(re.findall(r"smlal2?\s+v\d+\.(4s|8h)", loop)) >= 8 * rows * panels
    assert not spills(loop)


@x86
@pytest.mark.parametrize("cpu", ["generic", "ivybridge"])
def test_a_cpu_below_avx2_is_refused_in_one_line(tmp_path, tiny_model, cpu):
    code = f"from cpuinfer.cli.main import main; exit(main(['bench', '{tiny_model}']))"
    result = python(code, tmp_path, cpu)
    assert result.returncode == 1
    assert re.fullmatch(r".*needs AVX2 with FMA and F16C, or AArch64\.\n", result.stderr)


FOLDER = """
from cpuinfer.kernels.runtime.compiler import cache_folder
from cpuinfer.kernels.runtime.pool import Pool
Pool([0], False).close()
print(cache_folder())
"""


@x86
def test_each_cpu_has_a_cache_of_its_own(tmp_path):
    folders = {python(FOLDER, tmp_path, cpu).stdout for cpu in (None, "haswell")}
    assert len(folders) == 2 and all(folder.startswith(str(tmp_path)) for folder in folders)


def test_an_unwritable_home_compiles_again_and_leaves_nothing(tmp_path):
    (tmp_path / "file").touch()
    result = python(FOLDER, tmp_path / "file")
    assert result.returncode == 0, result.stderr
    assert "cpuinfer-" in result.stdout and not os.path.exists(result.stdout.strip())


def test_a_damaged_cache_compiles_again(tmp_path):
    python(FOLDER, tmp_path)
    files = list(tmp_path.rglob("*.kernel"))
    assert files
    for file in files:
        file.write_bytes(file.read_bytes()[:100])
    result = python(FOLDER, tmp_path)
    assert result.returncode == 0, result.stderr
