"""Explicit float32 vectors and bit operations for kernels; numba leaves short loops scalar.

They are generic LLVM IR, which LLVM maps to whatever instructions the processor has. A tile is a
vector of several registers. Wherever a vector is expected beside another, a number will do.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils, codegen, config
from numba.extending import lower_builtin, type_callable

from growrl.kernels.compiler import Primitive, inlined, kernel, primitive, represent

_FEATURES = vars(config).get("CPU_FEATURES")
if _FEATURES is None:
    _FEATURES = codegen.get_host_cpu_features()
# Floats in a vector. Numba keys its cache by the same features, so each processor gets its own.
LANES = 16 if "+avx512f" in _FEATURES else 8
WORD = 64  # bits in one word of a bit set
BLOCK = 32  # samples whose patches are compared at once
CHUNK = 16  # columns of a bit matrix that `transposed` takes at once

_FLOAT, _BIT, _I32, _I64 = ir.FloatType(), ir.IntType(1), ir.IntType(32), ir.IntType(64)
_BLOCK = ir.VectorType(_I32, BLOCK)


class _Vector(types.Type):
    def __init__(self, count: int, item: str = "float32") -> None:
        self.count, self.item = count, item
        super().__init__(f"growrl.{item}x{count}")


represent(
    _Vector, lambda kind: ir.VectorType(_FLOAT if kind.item == "float32" else _I64, kind.count)
)


def _spread(builder: Any, value: Any, kind: Any) -> Any:
    if isinstance(value, int | float):
        return kind([kind.element(value)] * kind.count)
    if value.type == kind:
        return value
    if value.type == ir.DoubleType():
        value = builder.fptrunc(value, _FLOAT)
    first = builder.insert_element(kind(ir.Undefined), value, _I32(0))
    return builder.shuffle_vector(first, first, ir.VectorType(_I32, kind.count)(None))


def _alike(builder: Any, *values: Any) -> list[Any]:
    kinds = (getattr(value, "type", None) for value in values)
    kind = next(kind for kind in kinds if isinstance(kind, ir.VectorType))
    return [_spread(builder, value, kind) for value in values]


def _call(builder: Any, name: str, result: Any, *values: Any, flags: Any = ()) -> Any:
    signature = ir.FunctionType(result, [value.type for value in values])
    function = cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}")
    return builder.call(function, values, fastmath=flags)


def _math(builder: Any, name: str, *values: Any, flags: Any = ()) -> Any:
    vectors = _alike(builder, *values)
    kind = vectors[0].type
    return _call(builder, f"{name}.v{kind.count}f32", kind, *vectors, flags=flags)


def _place(builder: Any, pointer: Any, index: Any, kind: Any) -> Any:
    return builder.bitcast(builder.gep(pointer, [index]), kind.as_pointer())


def _define_operator(symbol: Any, instruction: str) -> None:
    def result(left, right):  # type: ignore[no-untyped-def]
        return next((side for side in (left, right) if isinstance(side, _Vector)), None)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return getattr(builder, instruction)(*_alike(builder, *values))

    type_callable(symbol)(lambda context: result)
    for sides in (_Vector, _Vector), (_Vector, types.Float), (types.Float, _Vector):
        lower_builtin(symbol, *sides)(generate)


for _name, _instruction in ("add", "fadd"), ("sub", "fsub"), ("mul", "fmul"), ("truediv", "fdiv"):
    _define_operator(getattr(operator, _name), _instruction)


def tile(size: int) -> tuple[Primitive, Primitive]:
    """`load(pointer, index)` and `splat(number)` for vectors of `size` floats."""
    kind, define = ir.VectorType(_FLOAT, size), primitive(_Vector(size))
    return (
        define(lambda builder, at, index: builder.load(_place(builder, at, index, kind), align=4)),
        define(lambda builder, number: _spread(builder, number, kind)),
    )


load, splat = tile(LANES)


def tiled(build: Callable[[int], Callable[..., None]]) -> Callable[..., None]:
    """A kernel `(width, arguments)` that covers `width` floats with the widest tiles that fit.

    `build(size)` makes the function `(column, *arguments)` that handles one tile.
    """
    eight, four, two, one = (kernel(build(count * LANES)) for count in (8, 4, 2, 1))

    def cover(width: int, arguments: tuple[Any, ...]) -> None:
        for column in range(0, width - 8 * LANES + 1, 8 * LANES):
            eight(column, *arguments)
        if width & 4 * LANES:
            four(width & -8 * LANES, *arguments)
        if width & 2 * LANES:
            two(width & -4 * LANES, *arguments)
        if width & LANES:
            one(width - LANES, *arguments)

    return inlined(cover)


@primitive(types.void)
def store(builder: Any, pointer: Any, index: Any, vector: Any) -> None:
    builder.store(vector, _place(builder, pointer, index, vector.type), align=4)


@primitive(0)
def shift(builder: Any, pointer: Any, items: Any) -> Any:
    """The pointer `items` further on."""
    return builder.gep(pointer, [items])


@primitive(types.void)
def clear(builder: Any, pointer: Any, floats: Any) -> None:
    cgutils.memset(builder, pointer, builder.mul(floats, _I64(4)), 0)


@primitive(1)
def fma(builder: Any, factor: Any, vector: Any, addend: Any) -> Any:
    """`factor * vector + addend`, in one instruction where there is one."""
    return _math(builder, "fmuladd", factor, vector, addend)


def _add_up(builder: Any, vector: Any) -> Any:
    name = f"vector.reduce.fadd.v{LANES}f32"
    return _call(builder, name, _FLOAT, _FLOAT(-0.0), vector, flags=("reassoc",))


add_up = primitive(types.float32)(_add_up)


@primitive(types.float32)
def dot(builder: Any, left: Any, right: Any) -> Any:
    sums: list[Any] = []
    for start in range(0, left.type.count, LANES):
        lanes = ir.VectorType(_I32, LANES)(list(range(start, start + LANES)))
        pair = [builder.shuffle_vector(side, side, lanes) for side in (left, right)]
        # Two chains of additions hide each other's latency.
        chained = len(sums) == 2
        sums.append(
            _math(builder, "fmuladd", *pair, sums.pop(0)) if chained else builder.fmul(*pair)
        )
    return _add_up(builder, builder.fadd(*sums) if len(sums) == 2 else sums[0])


def _bounded(builder: Any, comparison: str, vector: Any, bound: Any) -> Any:
    vector, bound = _alike(builder, vector, bound)
    return builder.select(builder.fcmp_ordered(comparison, vector, bound), bound, vector)


@primitive(0)
def at_least(builder: Any, vector: Any, bound: Any) -> Any:
    """The maximum. NaN stays NaN."""
    return _bounded(builder, "<", vector, bound)


@primitive(0)
def absolute(builder: Any, vector: Any) -> Any:
    return _math(builder, "fabs", vector)


@primitive(0)
def inverse_sqrt(builder: Any, vector: Any) -> Any:
    """To a few units in the last place, which lets LLVM refine a quick hardware estimate."""
    flags = ("afn", "arcp", "ninf")
    root = _math(builder, "sqrt", vector, flags=flags)
    return builder.fdiv(*_alike(builder, 1.0, root), flags=flags)


@primitive(0)
def exp(builder: Any, vector: Any) -> Any:
    """To float32 precision between -40 and 40, and constant beyond."""
    vector = _bounded(builder, ">", _bounded(builder, "<", vector, -40.0), 40.0)
    # Adding 1.5 * 2**23 rounds to a whole number, and leaves that number in the low bits.
    rounder = _spread(builder, 1.5 * 2**23, vector.type)
    rounded = _math(builder, "fmuladd", vector, 1 / math.log(2), rounder)
    twos = builder.fsub(rounded, rounder)
    for part in 355 / 512, math.log(2) - 355 / 512:  # the first product is exact
        vector = _math(builder, "fmuladd", twos, -part, vector)
    series: Any = 1 / math.factorial(6)
    for power in reversed(range(6)):
        series = _math(builder, "fmuladd", series, vector, 1 / math.factorial(power))
    integers = ir.VectorType(_I32, vector.type.count)
    exponent = builder.shl(builder.bitcast(rounded, integers), _spread(builder, 23, integers))
    scale = builder.add(exponent, _spread(builder, 127 << 23, integers))
    return builder.fmul(series, builder.bitcast(scale, vector.type))


@primitive(0)
def flushed(builder: Any, vector: Any, limit: Any) -> Any:
    """Zero where the magnitude is below `limit`: arithmetic on denormals is very slow."""
    size, limit = _alike(builder, _math(builder, "fabs", vector), limit)
    return builder.select(builder.fcmp_ordered("<", size, limit), vector.type(None), vector)


@primitive(types.int64)
def positive(builder: Any, vector: Any) -> Any:
    """A bit for each lane that is above zero or NaN."""
    lanes = builder.fcmp_unordered(">", vector, vector.type(None))
    return builder.zext(builder.bitcast(lanes, ir.IntType(LANES)), _I64)


def _lanes(builder: Any, bits: Any, count: int) -> Any:
    return builder.bitcast(builder.trunc(bits, ir.IntType(count)), ir.VectorType(_BIT, count))


@primitive(1)
def where(builder: Any, bits: Any, chosen: Any, other: Any) -> Any:
    return builder.select(_lanes(builder, bits, LANES), *_alike(builder, chosen, other))


def _lane_bits(builder: Any, pointer: Any, index: Any, count: int = LANES) -> Any:
    octets = builder.bitcast(pointer, ir.IntType(8).as_pointer())
    return _place(builder, octets, builder.lshr(index, _I64(3)), ir.IntType(count))


@primitive(types.int64)
def load_bits(builder: Any, pointer: Any, index: Any) -> Any:
    """The LANES bits of a bit set from `index`, a multiple of LANES."""
    return builder.zext(builder.load(_lane_bits(builder, pointer, index), align=1), _I64)


@primitive(types.void)
def store_bits(builder: Any, pointer: Any, index: Any, bits: Any) -> None:
    place = _lane_bits(builder, pointer, index)
    builder.store(builder.trunc(bits, ir.IntType(LANES)), place, align=1)


@primitive(types.void)
def store_where(builder: Any, bit_set: Any, pointer: Any, index: Any, vector: Any) -> None:
    """Store the lanes whose bit is set, from `index` on; all of them if `bit_set` is null."""
    place, count = _place(builder, pointer, index, vector.type), vector.type.count
    with builder.if_else(cgutils.is_null(builder, bit_set)) as (everywhere, somewhere):
        with everywhere:
            builder.store(vector, place, align=4)
        with somewhere:
            bits = builder.load(_lane_bits(builder, bit_set, index, count), align=1)
            old = builder.load(place, align=4)
            builder.store(builder.select(_lanes(builder, bits, count), vector, old), place, align=4)


@primitive(types.int32)
def load_half_word(builder: Any, pointer: Any, index: Any) -> Any:
    """Four aligned bytes. Atomic only to keep LLVM from making slow gathers of a loop of them."""
    return builder.load_atomic(_place(builder, pointer, index, _I32), "monotonic", 4)


@primitive(types.int64)
def load_word(builder: Any, pointer: Any, index: Any) -> Any:
    """The eight bytes from an item on."""
    return builder.load(_place(builder, pointer, index, _I64), align=1)


@primitive(types.int64)
def lowest(builder: Any, bits: Any) -> Any:
    """The index of the lowest set bit, which must exist."""
    return builder.cttz(bits, _BIT(1))


@primitive(types.int64)
def shift_right(builder: Any, bits: Any, places: Any) -> Any:
    """`>>` that fills with zeros."""
    return builder.lshr(bits, places)


@primitive(_Vector(CHUNK, "int64"))
def no_columns(builder: Any) -> Any:
    return ir.VectorType(_I64, CHUNK)(None)


@primitive(0)
def transposed(builder: Any, columns: Any, row: Any, bits: Any) -> Any:
    """Set bit `row` in each of the CHUNK `columns` whose own bit is set in `bits`."""
    marked = builder.or_(columns, _spread(builder, builder.shl(_I64(1), row), columns.type))
    return builder.select(_lanes(builder, bits, CHUNK), marked, columns)


def _block(builder: Any, pointer: Any, index: Any) -> Any:
    return builder.load(_place(builder, pointer, index, _BLOCK), align=4)


@primitive(types.void)
def cut_lines(builder: Any, lines: Any, words: Any, start: Any, size: Any) -> None:
    """Store `size` bits, from bit `start` on, of each column of (words, BLOCK) 32-bit `words`."""
    index = builder.mul(builder.lshr(start, _I64(5)), _I64(BLOCK))
    low, high = (_block(builder, words, builder.add(index, _I64(skip))) for skip in (0, BLOCK))
    mask = builder.sub(builder.shl(_I64(1), size), _I64(1))
    places, mask = (_spread(builder, builder.trunc(v, _I32), _BLOCK) for v in (start, mask))
    bits = builder.and_(_call(builder, f"fshr.v{BLOCK}i32", _BLOCK, high, low, places), mask)
    builder.store(bits, _place(builder, lines, _I64(0), _BLOCK), align=4)


@primitive(types.int64)
def equal_to(builder: Any, block: Any, index: Any) -> Any:
    """A bit for each of BLOCK numbers that equals the one at `index`."""
    one = _spread(builder, builder.load(builder.gep(block, [index])), _BLOCK)
    same = builder.icmp_signed("==", _block(builder, block, _I64(0)), one)
    return builder.zext(builder.bitcast(same, ir.IntType(BLOCK)), _I64)


@primitive(types.void)
def fill(builder: Any, block: Any, bits: Any, number: Any) -> None:
    """Set those of BLOCK numbers whose bit is set."""
    new = _spread(builder, builder.trunc(number, _I32), _BLOCK)
    mixed = builder.select(_lanes(builder, bits, BLOCK), new, _block(builder, block, _I64(0)))
    builder.store(mixed, _place(builder, block, _I64(0), _BLOCK), align=4)
