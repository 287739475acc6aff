import multiprocessing
import os
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

os.environ["GLOO_SOCKET_IFNAME"] = "lo"
# For the processes that share the cores under `-n`: none spins, and Ray's do not yield to the rest.
os.environ.update(OMP_WAIT_POLICY="PASSIVE", RAY_worker_niceness="0")
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported
# Set before any test runs, since a DataLoader may be the first to start the fork server.
multiprocessing.set_forkserver_preload(["recloop.sparse", "torch._dynamo"])

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[*HealthCheck]
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--kills", type=int, default=3, help="SIGKILLs for each crash test")


def pytest_ignore_collect(collection_path, config):
    """`-m gpu` imports only its own files, since a GPU machine may lack what the others need."""
    if config.option.markexpr == "gpu" and collection_path.match("test_*.py"):
        return "mark.gpu" not in collection_path.read_text() or None
    return None


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def start():
    """Starts `function(*args, **kwargs)` in a real process that has its imports done."""
    context = multiprocessing.get_context("forkserver")
    started = []

    def start(function, *args, **kwargs):
        started.append(context.Process(target=function, args=args, kwargs=kwargs))
        started[-1].start()
        return started[-1]

    yield start
    for process in started:
        process.kill()


@pytest.fixture(scope="session")
def real_data():
    folder = Path(__file__).parent.parent / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the real data sets are not beside this checkout")
    return folder
