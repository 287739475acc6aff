"""The assumptions about Numba's private API. `test_llvm_calls.py` covers the thread pool's ABI."""

import re
from pathlib import Path

import llvmlite.binding
import numba
import pytest
from llvmlite import ir

import recloop.sparse
from recloop.sparse.kernels.cpu import numba_compat


def increment(value):
    return value + 1


def test_configure_cache_reuses_code_only_for_same_digest(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))

    def create_dispatcher(source_digest):
        dispatcher = numba.njit(cache=True)(increment)
        numba_compat.configure_cache(dispatcher, source_digest)
        return dispatcher

    compiled = create_dispatcher("original")
    assert not numba_compat.has_cached_code(compiled)
    assert compiled(1) == 2

    loaded = create_dispatcher("original")
    assert numba_compat.has_cached_code(loaded)
    assert loaded(2) == 3
    assert loaded.stats.cache_hits.total() == 1
    assert not numba_compat.has_cached_code(create_dispatcher("edited"))


@pytest.mark.parametrize("name", ["_optimize_final_module", "_finalize_final_module"])
def test_lower_to_ir_calls_overridden_library_method(name, monkeypatch):
    calls = []
    method = getattr(numba_compat._LinkOnlyLibrary, name)
    monkeypatch.setattr(
        numba_compat._LinkOnlyLibrary, name, lambda self: calls.append(method(self))
    )
    helper = numba_compat.lower_to_ir(increment, (numba.int64,), inline=True)
    with numba_compat.global_compiler_lock:
        helper.library._ensure_finalized()  # as linking it into a kernel does
    assert len(calls) == 1
    assert helper.signature == numba.int64(numba.int64)
    assert "alwaysinline" in helper.library.get_llvm_str()


@pytest.mark.parametrize("symbol", ["get_num_threads", "numba_parallel_for"])
def test_thread_pool_after_start_exports_symbol(symbol):
    numba.get_num_threads()  # starts the thread pool
    assert llvmlite.binding.address_of_symbol(symbol)


def test_get_cpu_features_returns_llvm_flags():
    features = numba_compat.get_cpu_features() - {""}  # LLVM reports none on some platforms
    assert all(feature[0] in "+-" for feature in features)
    if llvmlite.binding.get_process_triple().startswith("x86_64"):
        assert "+sse2" in features


def test_bfloat16_type_prints_as_llvm_bfloat():
    assert str(ir.VectorType(numba_compat.BFloat16Type(), 2)) == "<2 x bfloat>"


def test_numba_core_is_imported_only_by_compat_module():
    paths = Path(recloop.sparse.__file__).parent.rglob("*.py")
    importers = [path.name for path in paths if re.search(rb"numba\.core\b", path.read_bytes())]
    assert importers == ["numba_compat.py"]
