"""Tiles compiled for any CPU.

Run as a module, it prints the multiply-adds a cycle that llvm-mca expects of each tallest tile, and
of its instruction alone.
"""

import re
import subprocess
import sys
from itertools import product
from unittest.mock import patch

from llvmlite import binding, ir

from cpuinfer.kernels.matmul.dots import DOTS
from cpuinfer.kernels.matmul.formats import FORMATS
from cpuinfer.kernels.matmul.matrix_tiles import tile_class
from cpuinfer.kernels.matmul.tile import Method
from cpuinfer.kernels.ops.probes import chains_function
from cpuinfer.kernels.simd import target

_X86_CPUS = {"znver3": "avx2", "znver4": "avx512", "sapphirerapids": "avx512"}
_PRODUCTS = r"vfmadd|vdpbf16ps|vpdp|vpmadd"


def assembly(format, dot, rows, panels, cpu, tile=None):
    method = Method(dot.arranged(format), dot)
    tile = tile or tile_class(method, rows)
    return _compiled(lambda module: tile.function(module, method, rows, panels), dot, cpu)


def chains_assembly(method, cpu):
    return _compiled(lambda module: chains_function(module, method), method.dot, cpu)


def _compiled(emit, dot, cpu):
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    source = ir.Module()
    source.triple = ("aarch64" if dot.instruction_set == "neon" else "x86_64") + "-linux-gnu"
    with patch.object(target, "instruction_set", lambda: dot.instruction_set):
        emit(source).linkage = "external"
    machine = binding.Target.from_triple(source.triple).create_target_machine(cpu)
    module = binding.parse_assembly(str(source))
    passes = binding.create_pass_builder(machine, binding.PipelineTuningOptions(speed_level=3))
    passes.getModulePassManager().run(module, passes)
    return machine.emit_assembly(module)


def inner_loop(code, instruction):
    """The loop, from a label to the branch back to it, that has most of this instruction."""
    loops = re.findall(r"(\.LBB\w+):\n((?:\t.*\n)*?\t.*\1\n)", code)
    return max((loop for _, loop in loops), key=lambda loop: len(re.findall(instruction, loop)))


def spills(loop):
    """Stores of vector registers to the stack."""
    return re.findall(r"%[xyz]mm.*%rsp|\tst\w+\tq\d+.*\[sp", loop)


def _rate(code, dot, cpu, mca):
    loop, command = inner_loop(code, _PRODUCTS), [mca, f"-mcpu={cpu}", "-iterations=300"]
    report = subprocess.run(command, input=loop, capture_output=True, text=True, check=True)
    cycles = int(re.search(r"Total Cycles: +(\d+)", report.stdout)[1]) / 300
    lanes = target.REGISTER_BITS[dot.instruction_set] // 32
    own = "vfmadd" if dot.name == "fma" else "vp(dp|madd)w" if dot.term_inputs == 2 else dot.name
    return len(re.findall(f"{own}|{dot.name}", loop)) * lanes * dot.term_inputs / cycles


if __name__ == "__main__":
    mca = sys.argv[1] if sys.argv[1:] else "llvm-mca"
    for cpu, name, dot in product(_X86_CPUS, ("fp16", "w16a16", "int8", "int4", "w8a8"), DOTS):
        format = FORMATS[name]
        has = dot.instruction_set == _X86_CPUS[cpu] and "avxvnni" not in dot.features
        if has and dot.takes(format) and dot.name != "amx":
            tile = assembly(format, dot, *max(dot.shapes(format).items()), cpu)
            alone = chains_assembly(Method(dot.arranged(format), dot), cpu)
            rates = (f"{_rate(code, dot, cpu, mca):6.1f}" for code in (tile, alone))
            print(f"{cpu:15}{name:7}{dot.name:11}", " of ".join(rates))
