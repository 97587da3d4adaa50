"""Vectors of 16 float32, float64 or int32 lanes, for numba. LLVM maps them onto the CPU's own.

They have the usual operators, and a scalar operand fills every lane. `load` and `store` take a
matrix whose rows are contiguous, and never pass the end of a row.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from refimpl.dispatch import Array
from refimpl_cpu.compiler import FEATURES

LANES = 16
I8, I16, I32, I64 = map(ir.IntType, (8, 16, 32, 64))


class Vector(types.Type):
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"{dtype}x{LANES}")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Vector) -> None:
        lane = manager.lookup(kind.dtype).get_value_type()
        super().__init__(manager, kind, ir.VectorType(lane, LANES))


FLOATS, INTEGERS, MASK = Vector(types.float32), Vector(types.int32), Vector(types.boolean)
DOUBLES = Vector(types.float64)


def aligned(rows: int, columns: int, dtype: Any) -> Array:
    """An uninitialised matrix that starts on a cache line."""
    size = rows * columns * np.dtype(dtype).itemsize
    memory = np.empty(size + 64, np.uint8)
    return np.ndarray((rows, columns), dtype, memory, -memory.ctypes.data % 64)


def row_major(x: Array) -> Array:
    """`x` with contiguous rows, as `load` needs it."""
    return x if x.strides[1] == x.itemsize and x.flags.aligned else np.array(x, order="C")


# LLVM's side.


def call(builder: Any, name: str, result: Any, *args: Any) -> Any:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def shuffle(builder: Any, a: Any, b: Any, lanes: Any) -> Any:
    lanes = list(lanes)
    return builder.shuffle_vector(a, b, ir.VectorType(I32, len(lanes))(lanes))


def splat(builder: Any, value: Any, count: int = LANES) -> Any:
    one = builder.insert_element(ir.VectorType(value.type, count)(ir.Undefined), value, I32(0))
    return shuffle(builder, one, one, [0] * count)


class Matrix:
    """A two-dimensional array, while code is generated."""

    def __init__(self, context: Any, builder: Any, kind: Any, value: Any) -> None:
        array = context.make_array(kind)(context, builder, value)
        self._builder, self._data = builder, array.data
        self._lane, self._size = context.get_data_type(kind.dtype), kind.dtype.bitwidth // 8
        self.rows, self.columns = cgutils.unpack_tuple(builder, array.shape)
        self.strides = cgutils.unpack_tuple(builder, array.strides)

    def pointer(self, i: Any, j: Any, kind: Any, step: Any = None) -> Any:
        b = self._builder
        offset = b.add(b.mul(i, self.strides[0]), b.mul(j, step or I64(self._size)))
        return b.bitcast(b.gep(b.bitcast(self._data, I8.as_pointer()), [offset]), kind.as_pointer())

    def load(self, i: Any, j: Any, count: int = LANES) -> Any:
        """Past the end of the row come zeros."""
        b, kind = self._builder, ir.VectorType(self._lane, count)
        source, left = self.pointer(i, j, kind), b.sub(self.columns, j)
        result = cgutils.alloca_once(b, kind)
        with b.if_else(b.icmp_signed(">=", left, I64(count)), likely=True) as (whole, part):
            with whole:
                b.store(b.load(source, align=1), result)
            with part:
                if "+avx512bw" in FEATURES:
                    name, mask = self._masked("load", kind, left)
                    b.store(call(b, name, kind, source, I32(1), mask, kind(None)), result)
                else:
                    spare = cgutils.alloca_once_value(b, kind(None))
                    self._copy(spare, source, left)
                    b.store(b.load(spare), result)
        return b.load(result)

    def store(self, i: Any, j: Any, value: Any) -> None:
        b = self._builder
        target, left = self.pointer(i, j, value.type), b.sub(self.columns, j)
        with b.if_else(b.icmp_signed(">=", left, I64(LANES)), likely=True) as (whole, part):
            with whole:
                b.store(value, target, align=1)
            with part:
                if "+avx512bw" in FEATURES:
                    name, mask = self._masked("store", value.type, left)
                    call(b, name, ir.VoidType(), value, target, I32(1), mask)
                else:
                    self._copy(target, cgutils.alloca_once_value(b, value), left)

    def _masked(self, verb: str, kind: Any, left: Any) -> tuple[str, Any]:
        b = self._builder
        places = ir.VectorType(I8, kind.count)(list(range(kind.count)))
        ends = splat(b, b.trunc(self._at_least_none(left), I8), kind.count)
        name = f"llvm.masked.{verb}.v{kind.count}{kind.element.intrinsic_name}.p0"
        return name, b.icmp_signed("<", places, ends)

    def _copy(self, target: Any, source: Any, left: Any) -> None:
        cgutils.raw_memcpy(self._builder, target, source, self._at_least_none(left), self._size)

    def _at_least_none(self, left: Any) -> Any:
        return call(self._builder, "llvm.smax.i64", I64, left, I64(0))


def _filled(context: Any, builder: Any, value: Any, given: Any, wanted: Vector) -> Any:
    if isinstance(given, Vector):
        return value
    return splat(builder, context.cast(builder, value, given, wanted.dtype))


def _common(*kinds: Any) -> Vector | None:
    vectors = {kind for kind in kinds if isinstance(kind, Vector)}
    return vectors.pop() if len(vectors) == 1 else None


def _larger(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(_compare(">")(builder, a, b), a, b)


def _smaller(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(_compare("<")(builder, a, b), a, b)


def _compare(sign: str) -> Callable[..., Any]:
    def emit(builder: Any, a: Any, b: Any) -> Any:
        is_integer = isinstance(a.type.element, ir.IntType)
        return (builder.icmp_signed if is_integer else builder.fcmp_ordered)(sign, a, b)

    return emit


def _arithmetic(on_integers: str, on_floats: str = "") -> Callable[..., Any]:
    def emit(builder: Any, a: Any, b: Any) -> Any:
        is_integer = isinstance(a.type.element, ir.IntType)
        return getattr(builder, on_integers if is_integer else on_floats)(a, b)

    return emit


def _define(function: Any, emit: Callable[..., Any], result: Vector | None = None) -> None:
    @type_callable(function)
    def typer(context: Any) -> Any:
        return lambda a, b: _common(a, b) and (result or _common(a, b))

    @lower_builtin(function, Vector, Vector)
    @lower_builtin(function, Vector, types.Number)
    @lower_builtin(function, types.Number, Vector)
    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind, pairs = _common(*signature.args), zip(args, signature.args, strict=True)
        assert kind is not None
        return emit(builder, *(_filled(context, builder, *pair, kind) for pair in pairs))


_ADD = _arithmetic("add", "fadd")
for _function, _emit in {
    operator.add: _ADD,
    operator.iadd: _ADD,
    operator.sub: _arithmetic("sub", "fsub"),
    operator.mul: _arithmetic("mul", "fmul"),
    operator.truediv: _arithmetic("", "fdiv"),
    operator.and_: _arithmetic("and_"),
    operator.or_: _arithmetic("or_"),
    operator.xor: _arithmetic("xor"),
    operator.lshift: _arithmetic("shl"),
    operator.rshift: _arithmetic("ashr"),
}.items():
    _define(_function, _emit)
_define(operator.le, _compare("<="), MASK)
_define(operator.eq, _compare("=="), MASK)


def maximum(a: Any, b: Any) -> Any:
    raise TypeError("only compiled code has vectors")


def minimum(a: Any, b: Any) -> Any:
    raise TypeError("only compiled code has vectors")


_define(maximum, _larger)
_define(minimum, _smaller)


def _unary(result: Any, emit: Callable[..., Any]) -> Any:
    """`result` is a type, or None for that of the argument's lanes."""

    @intrinsic
    def function(typing: Any, x: Any) -> Any:
        return (result or x.dtype)(x), lambda context, builder, _, args: emit(builder, args[0])

    return function


def _math(name: str) -> Any:
    return _unary(FLOATS, lambda b, x: call(b, f"llvm.{name}.v{LANES}f32", x.type, x))


def _reduction(combine: Callable[..., Any]) -> Any:
    def emit(builder: Any, x: Any) -> Any:
        while (half := x.type.count // 2) > 0:
            halves = (shuffle(builder, x, x, range(at, at + half)) for at in (0, half))
            x = combine(builder, *halves)
        return builder.extract_element(x, I32(0))

    return _unary(None, emit)


_FLOAT_LANES, _INTEGER_LANES = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(I32, LANES)
sqrt, floor, rint, absolute = map(_math, ("sqrt", "floor", "roundeven", "fabs"))
to_floats = _unary(FLOATS, lambda b, x: b.sitofp(x, _FLOAT_LANES))
to_doubles = _unary(DOUBLES, lambda b, x: b.fpext(x, ir.VectorType(ir.DoubleType(), LANES)))
to_integers = _unary(INTEGERS, lambda b, x: b.fptosi(x, _INTEGER_LANES))
lane_sum, lane_max = _reduction(_ADD), _reduction(_larger)


def _constant(kind: Vector) -> Any:
    @intrinsic
    def function(typing: Any, value: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return _filled(context, builder, args[0], signature.args[0], kind)

        return kind(value), emit

    return function


floats, doubles, integers = map(_constant, (FLOATS, DOUBLES, INTEGERS))


@intrinsic
def lanes(typing: Any) -> Any:
    """0, 1, … 15."""
    return INTEGERS(), lambda *_: _INTEGER_LANES(list(range(LANES)))


@intrinsic
def where(typing: Any, mask: Any, a: Any, b: Any) -> Any:
    return a(mask, a, a), lambda context, builder, _, args: builder.select(*args)


@intrinsic
def exp2(typing: Any, x: Any) -> Any:
    """2ˣ for x from −60 to 60, and 2^±60 beyond. Its relative error is below 2e-7."""

    def emit(context: Any, b: Any, signature: Any, args: Any) -> Any:
        def constant(value: float) -> Any:
            return splat(b, ir.FloatType()(value))

        x = _smaller(b, _larger(b, args[0], constant(-60)), constant(60))
        whole = call(b, f"llvm.roundeven.v{LANES}f32", x.type, x)
        part, series = b.fsub(x, whole), constant(math.log(2) ** 6 / math.factorial(6))
        for power in reversed(range(6)):
            term = constant(math.log(2) ** power / math.factorial(power))
            series = b.fadd(b.fmul(series, part), term)
        exponent = b.shl(b.fptosi(whole, _INTEGER_LANES), splat(b, I32(23)))
        return b.bitcast(b.add(b.bitcast(series, _INTEGER_LANES), exponent), _FLOAT_LANES)

    return FLOATS(x), emit


@intrinsic
def load(typing: Any, matrix: Any, i: Any, j: Any) -> Any:
    """`matrix[i, j : j + 16]`, filled up with zeros. Narrow integers are widened."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        values = Matrix(context, builder, matrix, args[0]).load(*args[1:])
        return builder.sext(values, _INTEGER_LANES) if matrix.dtype.bitwidth < 32 else values

    kind = Vector(matrix.dtype) if isinstance(matrix.dtype, types.Float) else INTEGERS
    return kind(matrix, types.intp, types.intp), emit


@intrinsic
def store(typing: Any, matrix: Any, i: Any, j: Any, values: Any) -> Any:
    """`matrix[i, j : j + 16] = values`, as far as the row goes."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        narrow = ir.VectorType(context.get_data_type(matrix.dtype), LANES)
        value = builder.trunc(args[3], narrow) if matrix.dtype.bitwidth < 32 else args[3]
        Matrix(context, builder, matrix, args[0]).store(args[1], args[2], value)

    return types.void(matrix, types.intp, types.intp, values), emit
