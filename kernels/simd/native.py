"""What kernels need of Numba beyond numbers: primitives, pointers and structs with named fields."""

import inspect
import operator
from collections.abc import Callable
from functools import cache
from typing import (
    TYPE_CHECKING,
    Annotated,
    Any,
    ClassVar,
    Self,
    cast,
    dataclass_transform,
    get_args,
)

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing import templates
from numba.extending import (
    lower_builtin,
    lower_getattr_generic,
    lower_setattr_generic,
    models,
    register_model,
)

from cpuinfer.kernels.simd.lowering import lower

Function = Callable[..., Any]
I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
FIELD_BYTES = 8


def _declare(name: Any, typing: Function, call: Function, *accepts: Any) -> None:
    class Template(templates.AbstractTemplate):
        key = name

        def generic(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
            assert not keywords, "Kernels pass arguments by position."
            return typing(*arguments)

    templates.infer_global(name, types.Function(Template))
    lower_builtin(name, *(accepts or (types.VarArg(types.Any),)))(call)


def helper(function: Function) -> Function:
    """Declare a function that only kernels call. It is inlined, with the types that they give."""
    lowered = cache(lambda *given: lower(function, given))

    def call(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> Any:
        callee = lowered(*signature.args)
        context.add_linking_libs([callee.library])
        return context.call_internal(builder, callee.fndesc, signature, arguments)

    _declare(function, lambda *given: lowered(*given).signature, call)
    return function


def define(name: Any, typing: Function, emit: Function, *accepts: Any) -> None:
    """Make `name(...)` callable in kernels: `typing(*types)` gives its signature, or None."""

    def call(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> Any:
        value = emit(builder, *arguments)
        return context.get_dummy_value() if signature.return_type == types.void else value

    _declare(name, typing, call, *accepts)


def primitive(result: Any, *parameters: Any) -> Callable[[Function], Function]:
    """Turn `emit(builder, *values)` into a function that kernels call without the builder.

    Arguments are converted to `parameters`; None there takes any type. Code that emits IR itself
    calls it with a builder.
    """

    def typing(*given: Any) -> Any:
        pairs = zip(given, parameters, strict=True)
        return result(*(actual if wanted is None else wanted for actual, wanted in pairs))

    def register(emit: Function) -> Function:
        define(emit, typing, emit)
        return emit

    return register


def call_named(builder: ir.IRBuilder, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
    """Call an LLVM intrinsic or a C library function."""
    shape = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, shape, name), arguments)


def call_address(
    builder: ir.IRBuilder, target: ir.Value, result: ir.Type, *arguments: ir.Value
) -> ir.Value:
    shape = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(builder.inttoptr(target, shape.as_pointer()), arguments)


def call(function: int, *arguments: Any) -> None:
    """In a kernel: call what `compiled` has made of a function of pointers and integers."""


def _typed_call(*given: Any) -> Any:
    return types.void(*(types.int64 if isinstance(kind, types.Integer) else kind for kind in given))


def _emit_call(builder: ir.IRBuilder, function: ir.Value, *arguments: ir.Value) -> None:
    call_address(builder, function, ir.VoidType(), *arguments)


define(call, _typed_call, _emit_call)


class PointerType(types.CPointer):
    """A pointer to numbers: `p[i]` reads or writes an element, and `p + n` moves by elements."""


class StructType(types.Type):
    """A pointer to consecutive 8-byte fields. `s + n` moves by whole structs."""

    def __init__(self, name: str, members: dict[str, Any]) -> None:
        self.members = members
        super().__init__(name)


register_model(PointerType)(models.PointerModel)


@register_model(StructType)
class _StructModel(models.PrimitiveModel):
    def __init__(self, manager: Any, struct: StructType) -> None:
        super().__init__(manager, struct, ir.ArrayType(I64, len(struct.members)).as_pointer())


BYTES, SHORTS = PointerType(types.uint8), PointerType(types.uint16)
INTS, LONGS, FLOATS = PointerType(types.int32), PointerType(types.int64), PointerType(types.float32)

# Annotations for pointers. In Python a field of such a type takes an array, or None for null.
Null: Any = None  # For a field that points to a struct; kernels ask `present(field)`.
Bytes = Annotated[Any, BYTES]
Ints = Annotated[Any, INTS]
Longs = Annotated[Any, LONGS]
Floats = Annotated[Any, FLOATS]
PYTHON_ONLY = object()  # `Annotated` with this, a field is hidden from kernels.


def _typed_move(pointer: Any, count: Any) -> Any:
    if isinstance(pointer, PointerType | StructType) and isinstance(count, types.Integer):
        return pointer(pointer, types.int64)
    return None


for _kind in (PointerType, StructType):
    define(operator.add, _typed_move, lambda b, p, n: b.gep(p, [n]), _kind, types.int64)


def _reinterpreter(pointer: PointerType, element: ir.Type) -> Function:
    return primitive(pointer, None)(lambda builder, p: builder.bitcast(p, element.as_pointer()))


as_bytes, as_shorts = _reinterpreter(BYTES, I8), _reinterpreter(SHORTS, I16)
as_ints, as_longs = _reinterpreter(INTS, I32), _reinterpreter(LONGS, I64)
as_floats = _reinterpreter(FLOATS, ir.FloatType())


@primitive(types.int64, None)
def address(builder: ir.IRBuilder, pointer: ir.Value) -> ir.Value:
    return builder.ptrtoint(pointer, I64)


@primitive(types.boolean, None)
def present(builder: ir.IRBuilder, pointer: ir.Value) -> ir.Value:
    return cgutils.is_not_null(builder, pointer)


@primitive(types.void, None, None, types.int64)
def copy(builder: ir.IRBuilder, target: ir.Value, source: ir.Value, count: ir.Value) -> None:
    """Copy `count` 4-byte elements."""
    cgutils.raw_memcpy(builder, target, source, count, 4)


@templates.infer_getattr
class _Members(templates.AttributeTemplate):
    key = StructType

    def generic_resolve(self, struct: StructType, name: str) -> Any:
        return struct.members.get(name)


def _member(context: Any, builder: Any, struct: StructType, value: ir.Value, name: str) -> ir.Value:
    slot = builder.gep(value, [I64(0), I64(list(struct.members).index(name))])
    return builder.bitcast(slot, context.get_value_type(struct.members[name]).as_pointer())


@lower_getattr_generic(StructType)
def _get(context: Any, builder: Any, struct: StructType, value: ir.Value, name: str) -> ir.Value:
    return builder.load(_member(context, builder, struct, value, name))


@lower_setattr_generic(StructType)
def _set(context: Any, builder: Any, signature: Any, arguments: Any, name: str) -> None:
    struct, given = signature.args
    value = context.cast(builder, arguments[1], given, struct.members[name])
    builder.store(value, _member(context, builder, struct, arguments[0], name))


def native_type(annotation: Any) -> Any:
    """Return an annotation's Numba type: `int` and `bool` are int64, and `float` is float32."""
    if isinstance(annotation, type) and issubclass(annotation, Struct):
        return annotation.native
    plain = {int: types.int64, bool: types.int64, float: types.float32, None: types.void}
    return plain.get(annotation) or get_args(annotation)[1]


@dataclass_transform(kw_only_default=True, eq_default=False)
class Struct:
    """A record of annotated fields that kernels read and write by name.

    Python attributes keep the values first given, and so keep arrays alive; `record` is the memory
    that kernels see.
    """

    native: ClassVar[StructType]
    dtype: ClassVar[np.dtype]

    def __init_subclass__(cls) -> None:
        members = {
            name: native_type(hint)
            for name, hint in inspect.get_annotations(cls).items()
            if PYTHON_ONLY not in get_args(hint)
        }
        cls.native = StructType(f"{cls.__module__}.{cls.__name__}", members)
        cls.dtype = np.dtype(
            {
                "names": list(members),
                "formats": ["f4" if kind == types.float32 else "i8" for kind in members.values()],
                "offsets": [FIELD_BYTES * index for index in range(len(members))],
                "itemsize": FIELD_BYTES * len(members),
            }
        )

    def __init__(self, **values: Any) -> None:
        vars(self).update(values)
        words = tuple(word(getattr(self, name)) for name in self.native.members)
        self.record = np.array([words], self.dtype)
        self.address: int = self.record.ctypes.data

    def set(self, **values: Any) -> None:
        """Set fields that were not known when it was made."""
        vars(self).update(values)
        for name, value in values.items():
            self.record[name] = word(value)

    @classmethod
    def array(cls, records: np.ndarray) -> Self:
        """Cast records of this type to the value of a field that points to the first."""
        assert records.dtype == cls.dtype
        return cast(Self, records)

    if TYPE_CHECKING:

        def __add__(self, count: int) -> Self: ...


def word(value: Any) -> Any:
    """Return a field's value as kernels see it: a number or an address."""
    if isinstance(value, np.ndarray):
        return value.ctypes.data
    if isinstance(value, Struct):
        return value.address
    return 0 if value is None else value
