import multiprocessing
import subprocess
import sys

import pytest

from recloop.core import LaunchSettings, launch

UNGUARDED_SCRIPT = """
import multiprocessing
import sys

from torch.utils.data import DataLoader, Dataset

from recloop import core
from recloop.core.observability.console import log_info

log_info("launching")


class Squares(Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return index**2


def sum_squares():
    sys.retained_lock = multiprocessing.Lock()  # still alive when the worker calls os._exit
    return sum(int(batch.sum()) for batch in DataLoader(Squares(), 2, num_workers=1))


for worker_count in (1, 2):
    print(core.launch(sum_squares, core.LaunchSettings(workers=worker_count, device="cpu")))
"""


FIT_THEN_EXIT_SCRIPT = """
import multiprocessing, os, sys

sys.path[:0] = sys.argv[1:]
from jobs import create_loop_settings, create_shuffled_loader, create_stochastic_task
from recloop.core import fit
from recloop.core.observability.console import log_info

log_info("training")
settings = create_loop_settings(steps=2, log={"progress": True})
fit(create_stochastic_task(), create_shuffled_loader(), settings)
print(multiprocessing.get_start_method(allow_none=True), flush=True)
os._exit(0)
"""


def run_script(directory, source, *arguments):
    (path := directory / "script.py").write_text(source)
    command = [sys.executable, path, *arguments]
    process = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert process.returncode == 0, process.stderr
    return process


def test_launch_unguarded_script_dataset_loads_in_dataloader_workers(tmp_path):
    process = run_script(tmp_path, UNGUARDED_SCRIPT)
    assert process.stdout.split() == ["14", "14"]
    assert process.stderr.count("launching") == 1
    assert "leaked" not in process.stderr


def test_progress_bar_leaks_no_semaphore_and_sets_no_start_method(tmp_path, request):
    process = run_script(tmp_path, FIT_THEN_EXIT_SCRIPT, request.path.parent.parent)
    assert process.stdout.split() == ["None"]
    assert "2/2" in process.stderr
    assert "leaked" not in process.stderr


@pytest.mark.parametrize(("configured", "expected"), [(None, "fork"), ("spawn", "spawn")])
def test_launch_preserves_caller_start_method(configured, expected):
    original = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method(configured, force=True)
    try:
        assert launch(multiprocessing.get_start_method, LaunchSettings()) == expected
        assert multiprocessing.get_start_method(allow_none=True) == configured
    finally:
        multiprocessing.set_start_method(original, force=True)
