"""Compiles a Python function to LLVM's IR, and a kernel's IR to machine code.

Numba's decorators would optimise and assemble every helper on its own, only to inline it and do
both again. Here a helper stays plain IR until it is part of a kernel.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import cgutils, codegen, compiler, registry, typed_passes, untyped_passes
from numba.core.compiler_lock import global_compiler_lock
from numba.core.compiler_machinery import PassManager

ENTRY = "kernel"  # The one symbol that a kernel's machine code offers.
# Numba's own, less those for arrays, closures, `with` and other things that kernels do not have.
_PASSES = (
    untyped_passes.TranslateByteCode,
    untyped_passes.FixupArgs,
    untyped_passes.IRProcessing,
    untyped_passes.DeadBranchPrune,
    untyped_passes.GenericRewrites,
    untyped_passes.ReconstructSSA,
    typed_passes.NopythonTypeInference,
    typed_passes.PreLowerStripPhis,
    typed_passes.IRLegalization,
    typed_passes.AnnotateTypes,
    typed_passes.NativeLowering,
    typed_passes.NoPythonBackend,
)


class _Compiler(compiler.CompilerBase):
    def define_pipelines(self) -> list[PassManager]:
        manager = PassManager("kernel")
        for step in _PASSES:
            manager.add_pass(step)
        manager.finalize()
        return [manager]


class _Optimised(codegen.CPUCodeLibrary):
    """A library whose IR is optimised, but not assembled."""

    def _finalize_final_module(self) -> None:
        self._finalized = True


class _Plain(_Optimised):
    """A library whose IR is neither optimised nor assembled."""

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        pass


@global_compiler_lock
def lower(function: Callable[..., Any], parameters: tuple[Any, ...], result: Any = None) -> Any:
    """Return Numba's `CompileResult`, whose code callers inline. `result` may be inferred."""
    flags = compiler.Flags()
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = flags.forceinline = True
    flags.error_model = "numpy"
    target = registry.cpu_target
    library = _Plain(target.target_context.codegen(), function.__qualname__)
    contexts = target.typing_context, target.target_context
    return _Compiler(*contexts, library, parameters, result, flags, {}).compile_extra(function)


@global_compiler_lock
def optimised(function: Callable[..., Any], parameters: tuple[Any, ...], result: Any) -> Any:
    """Return a library in which `ENTRY` is `function` as a C function. An exception traps."""
    lowered = lower(function, parameters, result)
    context, described = lowered.target_context, lowered.fndesc
    module = context.create_module(ENTRY)
    shape = ir.FunctionType(context.get_value_type(result), map(context.get_value_type, parameters))
    entry = ir.Function(module, shape, ENTRY)
    builder = ir.IRBuilder(entry.append_basic_block())
    status, value = context.call_internal_no_propagate(
        builder, described, lowered.signature, entry.args
    )
    with cgutils.if_unlikely(builder, status.is_error):
        builder.call(ir.Function(module, ir.FunctionType(ir.VoidType(), []), "llvm.trap"), [])
    builder.ret(value)
    library = _Optimised(context.codegen(), ENTRY)
    library.add_ir_module(module)
    library.add_linking_library(lowered.library)
    library.finalize()
    return library


def machine_code(library: Any) -> bytes:
    """Emit an object file that needs nothing of Numba's."""
    return bytes(library.codegen._tm.emit_object(library._final_module))
