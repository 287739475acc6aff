import os
import subprocess
import sys

import numba
import numpy as np
import pytest

from recloop.sparse.kernels.cpu.llvm_calls import parallel_helper


@parallel_helper
def record_task(results, last_buffer_size, task_index, task_count):
    buffer = np.empty(last_buffer_size if task_index == task_count - 1 else 1, np.int64)
    buffer[0] = task_count
    results[task_index] += buffer[0]


@numba.njit
def run_tasks(results, last_buffer_size, task_count):
    record_task(results, last_buffer_size, task_count)


def check_parallel_helper():
    numba.get_num_threads()  # starts the thread pool
    for task_count in (1, 2, 7):
        results = np.zeros(9, np.int64)
        run_tasks(results, 1, task_count)
        assert results.tolist() == [task_count] * task_count + [0] * (9 - task_count)
    with pytest.raises(MemoryError):
        run_tasks(results, 1 << 58, 3)


def test_parallel_helper_on_default_layer_runs_tasks_once_and_raises_memory_error():
    check_parallel_helper()


def test_parallel_helper_on_workqueue_layer_runs_tasks_once_and_raises_memory_error():
    overrides = {"NUMBA_THREADING_LAYER": "workqueue", "NUMBA_NUM_THREADS": "3"}
    subprocess.run([sys.executable, __file__], env=os.environ | overrides, check=True)


if __name__ == "__main__":
    check_parallel_helper()
