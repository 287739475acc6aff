import gc
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest

from recloop.sparse.kernels.cpu import compilation


def increment(value):
    return value + 1


def test_jit_kernel_with_concurrent_first_calls_loads_once(monkeypatch):
    thread_count = 4
    barrier = threading.Barrier(thread_count, timeout=60)

    def load_with_delay(function, argument_types, parallel):
        time.sleep(0.1)  # lets the other threads call the kernel before it is loaded
        return function

    load_kernel = Mock(side_effect=load_with_delay)
    monkeypatch.setattr(compilation, "_load_kernel", load_kernel)
    kernel = compilation.jit_kernel("i8")(increment)

    def call_after_barrier(value):
        barrier.wait()
        return kernel(value)

    with ThreadPoolExecutor(thread_count) as executor:
        assert list(executor.map(call_after_barrier, range(thread_count))) == [1, 2, 3, 4]
    assert load_kernel.call_count == 1


def test_jit_kernel_after_failed_load_restores_gc_and_retries(monkeypatch):
    monkeypatch.setattr(compilation, "_load_kernel", Mock(side_effect=[OSError, increment]))
    kernel = compilation.jit_kernel("i8")(increment)
    was_gc_enabled = gc.isenabled()
    with pytest.raises(OSError):
        kernel(1)
    assert gc.isenabled() == was_gc_enabled
    assert kernel(1) == 2
