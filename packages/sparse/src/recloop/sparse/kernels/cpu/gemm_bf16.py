"""bf16 operands for the GEMM kernel, using AVX-512's VDPBF16PS instruction.

Two bf16 values occupy one float32 element, so a matrix of pairs is packed and tiled like a float32
matrix. Term `k` of a dot product is paired with term `k + ceil(K / 2)`, which needs no transpose.
"""

from collections.abc import Sequence

from llvmlite import ir
from llvmlite.ir import IRBuilder, Value
from numba.extending import intrinsic

from recloop.sparse.kernels.cpu.compilation import jit_kernel
from recloop.sparse.kernels.cpu.kernel_types import Float32Array
from recloop.sparse.kernels.cpu.llvm_calls import Intrinsic, Values, get_task_range, parallel_helper
from recloop.sparse.kernels.cpu.numba_compat import (
    BaseContext,
    BFloat16Type,
    Signature,
    TypingContext,
    emit_external_call,
)
from recloop.sparse.kernels.cpu.simd import (
    NARROW_LANES,
    VectorType,
    add_offset,
    get_pointer,
    load_masked,
    narrow_zeros,
    store_masked,
)

_BF16_VECTOR = ir.VectorType(BFloat16Type(), 2 * NARROW_LANES)


def _emit_shuffle(builder: IRBuilder, a: Value, b: Value, lane_indices: Sequence[int]) -> Value:
    mask = ir.VectorType(ir.IntType(32), len(lane_indices))(list(lane_indices))
    return builder.shuffle_vector(a, b, mask)


@intrinsic
def _interleave_as_bf16(_: TypingContext, a: VectorType, b: VectorType) -> Intrinsic:
    """Round `a` and `b` to bf16, and put lane `i` of both into float32 lane `i`."""

    def codegen(context: BaseContext, builder: IRBuilder, _: Signature, args: Values) -> Value:
        name = "llvm.x86.avx512bf16.cvtne2ps2bf16.512"
        rounded = emit_external_call(builder, name, _BF16_VECTOR, *args)
        lane_indices = [lane // 2 + lane % 2 * NARROW_LANES for lane in range(2 * NARROW_LANES)]
        return builder.bitcast(_emit_shuffle(builder, rounded, rounded, lane_indices), args[0].type)

    return a(a, a), codegen


@intrinsic
def fma_bf16_pairs(_: TypingContext, a: VectorType, b: VectorType, c: VectorType) -> Intrinsic:
    """Return `c` plus the dot product of the bf16 pairs in `a` and `b`, lane-wise in float32."""

    def codegen(context: BaseContext, builder: IRBuilder, _: Signature, args: Values) -> Value:
        name = "llvm.x86.avx512bf16.dpbf16ps.512"
        registers = []
        for start in range(0, a.lanes, NARROW_LANES):
            lane_indices = range(start, start + NARROW_LANES)
            *operands, total = (_emit_shuffle(builder, arg, arg, lane_indices) for arg in args)
            operands = [builder.bitcast(operand, _BF16_VECTOR) for operand in operands]
            registers.append(emit_external_call(builder, name, total.type, total, *operands))
        while len(registers) > 1:  # concatenate them pairwise
            lane_indices = range(2 * registers[0].type.count)
            halves = zip(registers[::2], registers[1::2], strict=True)
            registers = [_emit_shuffle(builder, low, high, lane_indices) for low, high in halves]
        return registers[0]

    return a(a, a, a), codegen


@parallel_helper
def _run_pack_task(
    matrix: Float32Array, out: Float32Array, pair_rows: bool, task_index: int, task_count: int
) -> None:
    start, stop = get_task_range(len(out), task_index, task_count)
    row_count, column_count = matrix.shape
    out_rows, out_columns = out.shape
    zero = narrow_zeros()
    for row in range(start, stop):
        first_half = add_offset(get_pointer(matrix), row * column_count)
        target = add_offset(get_pointer(out), row * out_columns)
        second_half = add_offset(first_half, out_rows * column_count if pair_rows else out_columns)
        if pair_rows:
            second_count = column_count if row + out_rows < row_count else 0
        else:
            second_count = column_count - out_columns
        for j in range(0, out_columns, NARROW_LANES):
            first = load_masked(zero, first_half, j, out_columns - j)
            second = load_masked(zero, second_half, j, second_count - j)
            store_masked(_interleave_as_bf16(first, second), target, j, out_columns - j)


@jit_kernel("f4[:, ::1], f4[:, ::1], b1, i8", parallel=True)
def pack_bf16_pairs(
    matrix: Float32Array, out: Float32Array, pair_rows: bool, thread_count: int
) -> None:
    """Round `matrix` [M, N] to bf16 and pair its two halves, padding an odd size with zeros.

    `out` has shape [ceil(M / 2), N] if `pair_rows`, and otherwise [M, ceil(N / 2)].
    """
    _run_pack_task(matrix, out, pair_rows, thread_count)
