"""Tiles compiled for any CPU. Run as a module, it prints llvm-mca's multiply-adds a cycle."""

import re
import subprocess
import sys
from unittest.mock import patch

from llvmlite import binding, ir

from cpuinfer.kernels.matmul.dots import DOTS
from cpuinfer.kernels.matmul.formats import FORMATS
from cpuinfer.kernels.matmul.matrix_tiles import tile_class
from cpuinfer.kernels.matmul.tile import Method
from cpuinfer.kernels.simd import target

_CPUS = {"znver3": ("avx2", ()), "znver4": ("avx512", ("avx512vnni", "avx512bf16"))}
_CPUS["sapphirerapids"] = ("avx512", (*_CPUS["znver4"][1], "amx-tile", "amx-int8"))


def assembly(format, dot, rows, panels, cpu):
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    source = ir.Module()
    source.triple = ("aarch64" if dot.instruction_set == "neon" else "x86_64") + "-linux-gnu"
    with patch.object(target, "instruction_set", lambda: dot.instruction_set):
        method = Method(dot.arranged(format), dot)
        tile_class(dot, rows).function(source, method, rows, panels).linkage = "external"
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


def _print_rates(mca):
    products = r"(vfmadd|vdpbf16ps|vpdp\w+|vpmadd\w+)"
    for cpu, (instruction_set, features) in _CPUS.items():
        for name in ("fp16", "bf16", "w16a16", "int8", "int4", "w8a8"):
            for dot in DOTS:
                format, here = FORMATS[name], dot.instruction_set == instruction_set
                if here and dot.takes(format) and {*dot.features} <= {*features} - {"amx-tile"}:
                    rows, panels = max(dot.shapes(format).items())
                    loop = inner_loop(assembly(format, dot, rows, panels, cpu), products)
                    command = [mca, f"-mcpu={cpu}", "-iterations=100"]
                    report = subprocess.run(command, input=loop, capture_output=True, text=True)
                    cycles = int(re.search(r"Total Cycles: +(\d+)", report.stdout)[1]) / 100
                    lanes = target.REGISTER_BITS[instruction_set] // 32
                    count = len(re.findall(products, loop)) * lanes * dot.term_inputs
                    print(f"{cpu:15}{name:7}{dot.name:11}{rows:2}x{panels}{count / cycles:7.1f}")


if __name__ == "__main__":
    _print_rates(sys.argv[1] if sys.argv[1:] else "llvm-mca")
