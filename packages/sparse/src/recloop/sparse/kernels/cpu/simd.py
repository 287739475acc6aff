"""Explicit float32 SIMD vectors and raw pointers for Numba.

LLVM's auto-vectorizer cannot keep a row of unknown length, or a GEMM tile, in registers. With
these types one compiled kernel supports every embedding dimension. A `like` argument only selects
the lane count. Indices, offsets and strides count elements, not bytes.
"""

import operator
from collections.abc import Callable

import numpy as np
from llvmlite import ir
from llvmlite.ir import IRBuilder, Value
from numba import types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from recloop.sparse.kernels.cpu.kernel_types import Float32Array, FloatPointer, Vector
from recloop.sparse.kernels.cpu.llvm_calls import Intrinsic, Values, inline_helper
from recloop.sparse.kernels.cpu.numba_compat import (
    BaseContext,
    Signature,
    TypingContext,
    cgutils,
    emit_external_call,
    get_cpu_features,
)

_CPU_FEATURES = get_cpu_features()
_HAS_AVX512 = "+avx512f" in _CPU_FEATURES
HAS_WIDE_REGISTERS = _HAS_AVX512 or {"+avx2", "+fma"} <= _CPU_FEATURES
# With AMX, PyTorch's bf16 GEMM uses tile registers, which these kernels do not.
HAS_BF16_GEMM = "+avx512bf16" in _CPU_FEATURES and "+amx-bf16" not in _CPU_FEATURES
HAS_BF16 = bool({"+avx512bf16", "+amx-bf16", "+bf16"} & _CPU_FEATURES)
NARROW_LANES = 16 if _HAS_AVX512 else 8  # one register
WIDE_LANES = 64 if _HAS_AVX512 else 16  # six accumulators and their operands fill the registers
CACHE_LINE_FLOATS = 16

_FLOAT32 = ir.FloatType()
_INT32 = ir.IntType(32)


class VectorType(types.Type):
    """The Numba type of a `Vector`."""

    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        super().__init__(name=f"float32x{lanes}")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: object, vector_type: VectorType) -> None:
        super().__init__(manager, vector_type, ir.VectorType(_FLOAT32, vector_type.lanes))


def _emit_broadcast(builder: IRBuilder, scalar: Value, lanes: int) -> Value:
    undefined = ir.VectorType(scalar.type, lanes)(ir.Undefined)
    vector = builder.insert_element(undefined, scalar, _INT32(0))
    return builder.shuffle_vector(vector, undefined, ir.VectorType(_INT32, lanes)(None))


def _emit_prefix_mask(builder: IRBuilder, count: Value, lanes: int) -> Value:
    limit = _emit_broadcast(builder, builder.trunc(count, _INT32), lanes)
    return builder.icmp_signed("<", ir.VectorType(_INT32, lanes)(list(range(lanes))), limit)


def _emit_vector_address(builder: IRBuilder, base: Value, index: Value, lanes: int) -> Value:
    return builder.bitcast(builder.gep(base, [index]), ir.VectorType(_FLOAT32, lanes).as_pointer())


def _emit_masked_load(
    builder: IRBuilder, base: Value, index: Value, count: Value, lanes: int
) -> Value:
    address = _emit_vector_address(builder, base, index, lanes)
    mask = _emit_prefix_mask(builder, count, lanes)
    result_type = ir.VectorType(_FLOAT32, lanes)
    name = f"llvm.masked.load.v{lanes}f32.p0"
    return emit_external_call(
        builder, name, result_type, address, _INT32(4), mask, result_type(None)
    )


@intrinsic
def get_pointer(_: TypingContext, array: types.Array) -> Intrinsic:
    """Return the address of an array's first element. The caller keeps the array alive."""

    def codegen(context: BaseContext, builder: IRBuilder, _: Signature, args: Values) -> Value:
        return context.make_array(array)(context, builder, args[0]).data

    return types.CPointer(array.dtype)(array), codegen


@intrinsic
def add_offset(_: TypingContext, base: types.CPointer, offset: types.Integer) -> Intrinsic:
    """Return the pointer `base + offset`."""

    def codegen(context: BaseContext, builder: IRBuilder, _: Signature, args: Values) -> Value:
        return builder.gep(args[0], [args[1]])

    return base(base, types.int64), codegen


@intrinsic
def prefetch(_: TypingContext, base: types.CPointer, index: types.Integer) -> Intrinsic:
    """Start loading the cache line of `base[index]`. An invalid address does not fault."""

    def codegen(context: BaseContext, builder: IRBuilder, _: Signature, args: Values) -> None:
        address = builder.bitcast(builder.gep(args[0], [args[1]]), cgutils.voidptr_t)
        hints = _INT32(0), _INT32(3), _INT32(1)  # read access, highest locality, data cache
        emit_external_call(builder, "llvm.prefetch.p0", ir.VoidType(), address, *hints)

    return types.void(base, types.int64), codegen


@intrinsic
def fetch_and_increment(_: TypingContext, counter: types.CPointer) -> Intrinsic:
    """Atomically add one to an int64 and return its previous value."""

    def codegen(context: BaseContext, builder: IRBuilder, _: Signature, args: Values) -> Value:
        return builder.atomic_rmw("add", args[0], ir.IntType(64)(1), "monotonic")

    return types.int64(counter), codegen


def _define_zeros(lanes: int) -> Callable[[], Vector]:
    @intrinsic
    def create_zeros(_: TypingContext) -> Intrinsic:
        return VectorType(lanes)(), lambda *_: ir.VectorType(_FLOAT32, lanes)(None)

    return create_zeros


narrow_zeros = _define_zeros(NARROW_LANES)
wide_zeros = _define_zeros(WIDE_LANES)


@intrinsic
def splat(_: TypingContext, like: VectorType, value: types.Number) -> Intrinsic:
    """Return a vector with `value` in every lane."""

    def codegen(context: BaseContext, builder: IRBuilder, _: Signature, args: Values) -> Value:
        return _emit_broadcast(builder, args[1], like.lanes)

    return like(like, types.float32), codegen


@intrinsic
def load_vector(
    _: TypingContext, like: VectorType, base: types.CPointer, index: types.Integer
) -> Intrinsic:
    """Load all lanes from `base + index`, which need not be aligned."""

    def codegen(context: BaseContext, builder: IRBuilder, _: Signature, args: Values) -> Value:
        return builder.load(_emit_vector_address(builder, args[1], args[2], like.lanes), align=4)

    return like(like, base, types.int64), codegen


@intrinsic
def load_masked(
    _: TypingContext,
    like: VectorType,
    base: types.CPointer,
    index: types.Integer,
    count: types.Integer,
) -> Intrinsic:
    """Load the first `count` lanes. The others are zero, and their memory is not accessed."""

    def codegen(context: BaseContext, builder: IRBuilder, _: Signature, args: Values) -> Value:
        return _emit_masked_load(builder, args[1], args[2], args[3], like.lanes)

    return like(like, base, types.int64, types.int64), codegen


@intrinsic
def store_vector(
    _: TypingContext, value: VectorType, base: types.CPointer, index: types.Integer
) -> Intrinsic:
    """Store all lanes at `base + index`, which need not be aligned."""

    def codegen(context: BaseContext, builder: IRBuilder, _: Signature, args: Values) -> None:
        address = _emit_vector_address(builder, args[1], args[2], value.lanes)
        builder.store(args[0], address, align=4)

    return types.void(value, base, types.int64), codegen


@intrinsic
def store_masked(
    _: TypingContext,
    value: VectorType,
    base: types.CPointer,
    index: types.Integer,
    count: types.Integer,
) -> Intrinsic:
    """Store the first `count` lanes. `count` may exceed the lane count."""

    def codegen(context: BaseContext, builder: IRBuilder, _: Signature, args: Values) -> None:
        address = _emit_vector_address(builder, args[1], args[2], value.lanes)
        is_full = builder.icmp_signed(">=", args[3], args[3].type(value.lanes))
        with builder.if_else(is_full) as (then, otherwise):  # AVX2's masked store is slow
            with then:
                builder.store(args[0], address, align=4)
            with otherwise:
                mask = _emit_prefix_mask(builder, args[3], value.lanes)
                name = f"llvm.masked.store.v{value.lanes}f32.p0"
                emit_external_call(builder, name, ir.VoidType(), args[0], address, _INT32(4), mask)

    return types.void(value, base, types.int64, types.int64), codegen


@intrinsic
def transpose_block(
    _: TypingContext,
    source: types.CPointer,
    source_stride: types.Integer,
    row_count: types.Integer,
    column_count: types.Integer,
    target: types.CPointer,
    target_stride: types.Integer,
) -> Intrinsic:
    """Transpose a block of `row_count` by `column_count`, zero-padded to NARROW_LANES square."""

    def codegen(context: BaseContext, builder: IRBuilder, _: Signature, args: Values) -> None:
        source, source_stride, row_count, column_count, target, target_stride = args
        lanes = NARROW_LANES
        half = lanes // 2
        index_type = source_stride.type
        block = []
        for row in map(index_type, range(lanes)):
            in_bounds = builder.icmp_signed("<", row, row_count)
            count = builder.select(in_bounds, column_count, index_type(0))
            offset = builder.mul(row, source_stride)
            block.append(_emit_masked_load(builder, source, offset, count, lanes))
        interleave_masks = [
            ir.VectorType(_INT32, lanes)([start + i // 2 + i % 2 * lanes for i in range(lanes)])
            for start in (0, half)
        ]
        for _round in range(half.bit_length()):  # log2(lanes) perfect shuffles are a transpose
            pairs = zip(block[:half], block[half:], strict=True)
            block = [
                builder.shuffle_vector(a, b, mask) for a, b in pairs for mask in interleave_masks
            ]
        for row, vector in enumerate(block):
            offset = builder.mul(index_type(row), target_stride)
            builder.store(vector, _emit_vector_address(builder, target, offset, lanes), align=4)

    return types.void(source, types.int64, types.int64, types.int64, target, types.int64), codegen


@intrinsic
def fma(_: TypingContext, a: VectorType, b: VectorType, c: VectorType) -> Intrinsic:
    """Return `a * b + c`, fused where the CPU supports it."""

    def codegen(context: BaseContext, builder: IRBuilder, _: Signature, args: Values) -> Value:
        return emit_external_call(builder, f"llvm.fmuladd.v{a.lanes}f32", args[0].type, *args)

    return a(a, a, a), codegen


@intrinsic
def sqrt(_: TypingContext, a: VectorType) -> Intrinsic:
    """Return the lane-wise square root."""

    def codegen(context: BaseContext, builder: IRBuilder, _: Signature, args: Values) -> Value:
        return emit_external_call(builder, f"llvm.sqrt.v{a.lanes}f32", args[0].type, *args)

    return a(a), codegen


@intrinsic
def sum_lanes(_: TypingContext, a: VectorType) -> Intrinsic:
    """Return the horizontal sum. The compiler chooses the order of the additions."""

    def codegen(context: BaseContext, builder: IRBuilder, _: Signature, args: Values) -> Value:
        name = f"llvm.vector.reduce.fadd.v{a.lanes}f32"
        return emit_external_call(
            builder, name, _FLOAT32, _FLOAT32(-0.0), args[0], fastmath=("reassoc",)
        )

    return types.float32(a), codegen


@intrinsic
def select_less_equal(
    _: TypingContext, a: VectorType, b: VectorType, if_true: VectorType, if_false: VectorType
) -> Intrinsic:
    """Return `if_true if a <= b else if_false`, lane-wise. NaN selects `if_false`."""

    def codegen(context: BaseContext, builder: IRBuilder, _: Signature, args: Values) -> Value:
        return builder.select(builder.fcmp_ordered("<=", args[0], args[1]), args[2], args[3])

    return a(a, a, a, a), codegen


@intrinsic
def _shift_into_exponent(_: TypingContext, a: VectorType) -> Intrinsic:
    """Shift the low mantissa bits of each lane into its exponent field."""

    def codegen(context: BaseContext, builder: IRBuilder, _: Signature, args: Values) -> Value:
        bits = builder.bitcast(args[0], ir.VectorType(_INT32, a.lanes))
        shifted = builder.shl(bits, _emit_broadcast(builder, _INT32(23), a.lanes))
        return builder.bitcast(shifted, args[0].type)

    return a(a), codegen


def _define_operator(python_operator: Callable[..., object], instruction: str) -> None:
    @type_callable(python_operator)
    def create_typer(_: TypingContext) -> Callable[[types.Type, types.Type], VectorType | None]:
        return lambda a, b: a if isinstance(a, VectorType) and a == b else None

    @lower_builtin(python_operator, VectorType, VectorType)
    def codegen(context: BaseContext, builder: IRBuilder, _: Signature, args: Values) -> Value:
        return getattr(builder, instruction)(*args)


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")


@inline_helper
def prefetch_floats(base: FloatPointer, start: int, count: int) -> None:
    """Prefetch `base[start : start + count]`."""
    for j in range(0, count, CACHE_LINE_FLOATS):
        prefetch(base, start + j)


@inline_helper
def get_aligned_pointer(buffer: Float32Array) -> FloatPointer:
    """Return the first cache-line boundary in `buffer`, which needs CACHE_LINE_FLOATS extra."""
    return add_offset(get_pointer(buffer), (-np.int64(buffer.ctypes.data) & 63) >> 2)


@inline_helper
def exp(x: Vector) -> Vector:
    """Return e**x within a few ULPs, with `x` clamped to [-60, 60]."""
    low = splat(x, -60.0)
    high = splat(x, 60.0)
    x = select_less_equal(high, x, high, select_less_equal(x, low, low, x))
    # Adding 1.5 * 2**23 rounds x / ln 2 to an integer in the low bits; 127 is the exponent bias.
    shift = splat(x, 12582912.0 + 127.0)
    shifted = fma(x, splat(x, 1.4426950408889634), shift)
    exponent = shifted - shift
    # Cody-Waite range reduction: x - exponent * ln 2, with ln 2 split into two constants.
    remainder = fma(exponent, splat(x, 2.12194440e-4), fma(exponent, splat(x, -0.693359375), x))
    series = splat(x, 1 / 5040)
    for coefficient in (1 / 720, 1 / 120, 1 / 24, 1 / 6, 1 / 2, 1.0, 1.0):
        series = fma(series, remainder, splat(x, coefficient))
    return series * _shift_into_exponent(shifted)
