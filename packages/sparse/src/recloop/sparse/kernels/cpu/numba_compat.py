"""Every use of the private API of Numba and llvmlite.

No other module imports `numba.core`. The package pins Numba's minor version for this module, and
`test_numba_compat.py` checks its assumptions.
"""

from collections.abc import Callable, Sequence

from llvmlite import ir
from numba import types
from numba.core import cgutils, compiler
from numba.core.base import BaseContext
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import CompileResult
from numba.core.compiler_lock import global_compiler_lock
from numba.core.dispatcher import Dispatcher
from numba.core.registry import cpu_target
from numba.core.runtime import rtsys
from numba.core.typing import Context as TypingContext
from numba.core.typing import Signature

__all__ = [
    "BFloat16Type",
    "BaseContext",
    "CompileResult",
    "Dispatcher",
    "Signature",
    "TypingContext",
    "cgutils",
    "configure_cache",
    "emit_external_call",
    "emit_helper_call",
    "emit_helper_call_with_error_flag",
    "emit_parallel_for",
    "emit_raise",
    "get_cpu_features",
    "global_compiler_lock",
    "has_cached_code",
    "link_helper",
    "lower_to_ir",
]


class BFloat16Type(ir.Type):
    """LLVM's `bfloat`, which llvmlite does not define."""

    def _to_string(self) -> str:
        return "bfloat"


class _LinkOnlyLibrary(JITCodeLibrary):
    """A library that is linked into its callers as IR, without its own code generation."""

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


def get_cpu_features() -> frozenset[str]:
    """Return the LLVM feature flags that Numba compiles for, such as `+avx2` and `-avx512f`."""
    _triple, _cpu_name, features = cpu_target.target_context.codegen().magic_tuple()
    return frozenset(features.split(","))


def configure_cache(dispatcher: Dispatcher, source_digest: str) -> None:
    """Validate the on-disk cache of `dispatcher` by `source_digest`, and make it load faster."""
    cache = dispatcher._cache  # type: ignore[attr-defined]
    # Numba checks only the kernel's file, and would keep stale code of imported helpers.
    cache._cache_file._source_stamp = source_digest
    # Cached code needs the runtime, but not the 0.5 s of compiler imports in `load_overload`.
    rtsys.initialize(dispatcher.targetctx)
    cache.load_overload = cache._load_overload


def has_cached_code(dispatcher: Dispatcher) -> bool:
    """Return whether the on-disk cache has an up-to-date entry for `dispatcher`."""
    return bool(dispatcher._cache._cache_file._load_index())  # type: ignore[attr-defined]


def lower_to_ir(
    function: Callable[..., object], argument_types: tuple[types.Type, ...], inline: bool
) -> CompileResult:
    """Type and lower `function` to LLVM IR, without wrappers or machine code."""
    flags = compiler.Flags()
    flags.nrt = True
    flags.no_compile = True
    flags.no_cpython_wrapper = True
    flags.no_cfunc_wrapper = True
    flags.error_model = "numpy"
    flags.forceinline = inline
    target_context = cpu_target.target_context
    library = _LinkOnlyLibrary(target_context.codegen(), function.__name__)
    return compiler.compile_extra(
        cpu_target.typing_context,
        target_context,
        function,
        argument_types,
        return_type=None,
        flags=flags,
        locals={},
        library=library,
    )


def link_helper(context: BaseContext, helper: CompileResult) -> None:
    """Link the IR of `helper` into the function that is being compiled."""
    context.add_linking_libs([helper.library])


def emit_helper_call(
    context: BaseContext, builder: ir.IRBuilder, helper: CompileResult, args: Sequence[ir.Value]
) -> ir.Value:
    """Emit a call to a linked helper, and return its result. Exceptions propagate."""
    return context.call_internal(builder, helper.fndesc, helper.signature, args)


def emit_helper_call_with_error_flag(
    context: BaseContext, builder: ir.IRBuilder, helper: CompileResult, args: Sequence[ir.Value]
) -> ir.Value:
    """Emit a call to a linked helper, and return an `i1` that is set if it raised."""
    status, _ = context.call_internal_no_propagate(builder, helper.fndesc, helper.signature, args)
    return status.is_error


def emit_raise(
    context: BaseContext, builder: ir.IRBuilder, error_type: type[Exception], message: str
) -> None:
    """Emit a return from the current function that raises `error_type(message)`."""
    context.call_conv.return_user_exc(builder, error_type, (message,))


def emit_external_call(
    builder: ir.IRBuilder,
    name: str,
    return_type: ir.Type,
    *args: ir.Value,
    fastmath: tuple[str, ...] = (),
) -> ir.Value:
    """Emit a call to a C function or an LLVM intrinsic."""
    function_type = ir.FunctionType(return_type, [arg.type for arg in args])
    function = cgutils.get_or_insert_function(builder.module, function_type, name)
    return builder.call(function, args, fastmath=fastmath)


def emit_parallel_for(
    builder: ir.IRBuilder,
    loop: ir.Function,
    addresses: ir.Value,
    dimensions: ir.Value,
    strides: ir.Value,
    data: ir.Value,
) -> None:
    """Emit a call that splits a ufunc loop over one array among the threads of Numba's pool.

    The four pointers are those of NumPy's ufunc loop ABI. The pool must have been started.
    """
    pointers = [
        builder.bitcast(value, cgutils.voidptr_t)
        for value in (loop, addresses, dimensions, strides, data)
    ]
    thread_count = emit_external_call(builder, "get_num_threads", ir.IntType(32))
    thread_count = builder.sext(thread_count, cgutils.intp_t)
    inner_dimension_count = cgutils.intp_t(0)
    array_count = cgutils.intp_t(1)
    emit_external_call(
        builder,
        "numba_parallel_for",
        ir.VoidType(),
        *pointers,
        inner_dimension_count,
        array_count,
        thread_count,
    )
