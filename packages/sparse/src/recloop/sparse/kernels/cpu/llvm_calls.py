"""Decorators for helpers: functions that only kernels call, serially or on Numba's thread pool.

With `njit` and `prange`, LLVM optimizes and assembles a helper separately, and then again in each
caller and in each wrapper of a parallel loop. These helpers stay IR until their kernel is built.
"""

import functools
from collections.abc import Callable, Sequence

from llvmlite import ir
from llvmlite.ir import IRBuilder, Value
from numba import types
from numba.extending import intrinsic

from recloop.sparse.kernels.cpu.numba_compat import (
    BaseContext,
    CompileResult,
    Signature,
    TypingContext,
    cgutils,
    emit_helper_call,
    emit_helper_call_with_error_flag,
    emit_parallel_for,
    emit_raise,
    link_helper,
    lower_to_ir,
)

Values = Sequence[Value]
Intrinsic = tuple[Signature, Callable[[BaseContext, IRBuilder, Signature, Values], Value | None]]
"""What the definition of an `@intrinsic` returns: its signature and its code generator."""

_INDEX = cgutils.intp_t

_lower_once = functools.cache(lower_to_ir)


def jit_helper[**P, R](function: Callable[P, R], inline: bool = False) -> Callable[P, R]:
    """Declare a helper that runs in the caller's thread, specialized for its argument types."""

    @intrinsic
    def call_helper(_: TypingContext, *argument_types: types.Type) -> Intrinsic:
        helper = _lower_once(function, tuple(map(types.unliteral, argument_types)), inline)

        def codegen(context: BaseContext, builder: IRBuilder, _: Signature, args: Values) -> Value:
            link_helper(context, helper)
            values = cgutils.unpack_tuple(builder, args[0])
            return emit_helper_call(context, builder, helper, values)

        return helper.signature.return_type(types.StarArgTuple(helper.signature.args)), codegen

    return call_helper


def inline_helper[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Declare a helper that is always inlined, so that its vectors stay in registers."""
    return jit_helper(function, inline=True)


def _define_task_loop(
    context: BaseContext, module: ir.Module, helper: CompileResult, job_type: ir.Type
) -> ir.Function:
    """Define the ufunc loop that a pool thread calls to run a range of tasks.

    The array's base address is 0 and its stride is 1, so an element's address is its task index.
    `job_type` points to the struct (helper arguments and task count, error flag).
    """
    function_type = ir.FunctionType(ir.VoidType(), [_INDEX.as_pointer()] * 3 + [job_type])
    function = ir.Function(module, function_type, module.get_unique_name("run_tasks"))
    function.linkage = "internal"
    builder = IRBuilder(function.append_basic_block())
    first_task, range_length, _strides, job = function.args
    packed_args = cgutils.gep_inbounds(builder, job, 0, 0)
    error_flag = cgutils.gep_inbounds(builder, job, 0, 1)
    *shared_args, task_count = cgutils.unpack_tuple(builder, builder.load(packed_args))
    with cgutils.for_range(builder, builder.load(range_length)) as loop:
        task_index = builder.add(builder.load(first_task), loop.index)
        args = [*shared_args, task_index, task_count]
        has_raised = emit_helper_call_with_error_flag(context, builder, helper, args)
        with cgutils.if_unlikely(builder, has_raised):
            builder.store(cgutils.true_bit, error_flag)
    builder.ret_void()
    return function


def parallel_helper(function: Callable[..., None]) -> Callable[..., None]:
    """Declare a helper that runs as `task_count` tasks on Numba's thread pool.

    A call `helper(*args, task_count)` runs `function(*args, task_index, task_count)` once for
    each `task_index`. Any exception in a task is raised as `MemoryError`, so allocation must be
    the only operation in `function` that can fail.
    """

    @intrinsic
    def call_helper(_: TypingContext, *argument_types: types.Type) -> Intrinsic:
        call_types = (*map(types.unliteral, argument_types[:-1]), types.int64)
        helper = _lower_once(function, (*call_types, types.int64), False)

        def codegen(context: BaseContext, builder: IRBuilder, _: Signature, args: Values) -> Value:
            link_helper(context, helper)
            job_struct = cgutils.make_anonymous_struct(builder, [args[0], cgutils.false_bit])
            task_count = builder.extract_value(args[0], len(call_types) - 1)
            job = cgutils.alloca_once_value(builder, job_struct)
            # The tasks are presented as one array of `task_count` bytes at address 0.
            addresses = cgutils.alloca_once_value(builder, _INDEX(0))
            dimensions = cgutils.alloca_once_value(builder, task_count)
            strides = cgutils.alloca_once_value(builder, _INDEX(1))
            task_loop = _define_task_loop(context, builder.module, helper, job.type)
            emit_parallel_for(builder, task_loop, addresses, dimensions, strides, job)
            with cgutils.if_unlikely(builder, builder.extract_value(builder.load(job), 1)):
                emit_raise(context, builder, MemoryError, "Cannot allocate a CPU kernel's buffer.")
            return context.get_dummy_value()

        return types.void(types.StarArgTuple(call_types)), codegen

    return call_helper


@inline_helper
def get_task_range(item_count: int, task_index: int, task_count: int) -> tuple[int, int]:
    """Return (start, stop) of one of `task_count` nearly equal partitions of the items."""
    return item_count * task_index // task_count, item_count * (task_index + 1) // task_count
