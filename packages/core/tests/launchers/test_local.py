import functools
import os
import signal
import threading
import time

import pytest
import torch

from jobs import is_running, launch_ddp_job, read_logged_values, run_ddp_job, wait_until
from recloop.core import LaunchSettings, RunError, RunFolder, UserError, launch

TWO_WORKERS = LaunchSettings(workers=2)


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read_worker_pids(directory):
    return [int(path.read_text()) for path in directory.glob("pid-*")]


@pytest.mark.parametrize(
    ("fault", "error_class", "message"),
    [
        ("raise", RunError, r"(?s)worker 1 failed.*in iter_batches.*KeyError: 'injected'"),
        ("kill", RunError, "worker 1 was killed by SIGKILL"),
        ("invalid_input", UserError, "^invalid row$"),
    ],
)
def test_launch_worker_failure_terminates_all_and_reports_cause(
    tmp_path, fault, error_class, message
):
    with pytest.raises(error_class, match=message):
        launch(functools.partial(run_ddp_job, 10**7, fault), TWO_WORKERS)
    assert time.time() - float((tmp_path / "fault-time").read_text()) < 30
    assert len(read_worker_pids(tmp_path)) == 2 and not any(
        map(is_running, read_worker_pids(tmp_path))
    )
    assert RunFolder("run").read_metadata()["status"] == "failed"


def test_launch_unresponsive_worker_is_killed(tmp_path):
    def fail_on_rank_one():
        (tmp_path / f"pid-{os.environ['RANK']}").write_text(str(os.getpid()))
        torch.distributed.barrier()
        return 1 / 0 if os.environ["RANK"] == "1" else time.sleep(1000)

    with pytest.raises(RunError, match="ZeroDivisionError"):
        launch(fail_on_rank_one, TWO_WORKERS)
    assert not any(map(is_running, read_worker_pids(tmp_path)))


def test_launch_sigterm_saves_and_resume_matches_single_worker(tmp_path, start):
    launcher = start(launch_ddp_job, tmp_path, 10**7)
    wait_until(lambda: read_logged_values(tmp_path / "run"))
    launcher.terminate()
    launcher.join(60)
    assert launcher.exitcode == 128 + signal.SIGTERM
    assert RunFolder("run").read_metadata()["status"] == "stopped"
    stop_step = RunFolder("run").list_checkpoints()[-1].step
    with pytest.raises(UserError, match="dataloader state for workers=2"):
        run_ddp_job(stop_step + 5)
    handler = signal.getsignal(signal.SIGINT)
    resumed_from, final_weights, thread_count = launch(
        functools.partial(run_ddp_job, stop_step + 5), TWO_WORKERS
    )
    assert signal.getsignal(signal.SIGINT) == handler
    assert (resumed_from, thread_count) == (stop_step, max(torch.get_num_threads() // 2, 1))
    (tmp_path / "run").rename("two-workers")
    assert final_weights == pytest.approx(run_ddp_job(stop_step + 5)[1], abs=1e-3)


def test_launch_killed_launcher_terminates_workers(tmp_path, start):
    launcher = start(launch_ddp_job, tmp_path, 10**7)
    wait_until(lambda: read_logged_values(tmp_path / "run"))
    launcher.kill()
    wait_until(lambda: not any(map(is_running, read_worker_pids(tmp_path))), timeout_s=30)


def test_launch_invalid_job_or_settings_raises_user_error():
    lock = threading.Lock()
    with pytest.raises(UserError, match="Cannot pickle the job"):
        launch(lambda: lock, TWO_WORKERS)
    with pytest.raises(UserError, match="requires --launcher ray"):
        launch(int, LaunchSettings(ray={"address": "auto"}))
