"""The backends under test, small click tasks, and ways to watch a step without a GPU."""

import contextlib

import numpy as np
import pytest
import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from recloop.core.optim.cuda_graph import EagerRunner
from recloop.sparse import Bags, Batch, ClickModel, ClickTask, Table, TaskSettings
from recloop.sparse.embeddings.sharding_settings import ShardingSettings
from recloop.sparse.kernels.triton import launch
from recloop.sparse.models.ranking_model import Placement

interpreted = pytest.mark.skipif(torch.cuda.is_available(), reason="Triton runs on the GPU here")
TRITON = [
    pytest.param({"use_kernels": "triton"}, id="interpreter", marks=interpreted),
    pytest.param({"use_kernels": "triton", "device": "cuda"}, id="triton", marks=pytest.mark.gpu),
]
BACKENDS = [
    pytest.param({}, id="numba"),
    pytest.param({"use_kernels": False}, id="pytorch"),
    *TRITON,
    pytest.param({"device": "cuda"}, id="pytorch-cuda", marks=pytest.mark.gpu),
]
TABLES = [Table("user", 40, 8), Table("tags", 5, 4, "mean"), Table("item", 9, 8)]


def create_click_task(kernels="recloop", device="cpu", sharded=False, **overrides):
    """Nothing in it amplifies rounding."""
    defaults = {
        "model": {"top": [8]},
        "embeddings": {"width": 8, "init_scale": 0.3, "eps": 1e-3},
        "optimizer": {"lr": 0.02, "eps": 1e-3},
    }
    settings = TaskSettings.load(defaults, overrides)
    placement = Placement(torch.device(device), sharded, ShardingSettings(kernels=kernels))
    return ClickTask(ClickModel(2, TABLES, settings, placement), settings)


def generate_click_batches(sizes, max_bag_size=2, seed=0):
    rng = np.random.default_rng(seed)

    def generate_batch(size):
        lengths = rng.integers(0, max_bag_size + 1, (len(TABLES), size))
        ids = [
            rng.integers(0, t.rows, bag_sizes.sum())
            for t, bag_sizes in zip(TABLES, lengths, strict=True)
        ]
        bags = Bags.from_lengths(torch.tensor(np.concatenate(ids)), torch.tensor(lengths))
        floats = torch.tensor(rng.random((size, 4 + len(TABLES)), np.float32))
        numbers, labels, weights = floats[:, :2], floats[:, 2].round(), floats[:, 3]
        return Batch(numbers, bags, labels, weights, penalties=floats[:, 4:])

    return [generate_batch(size) for size in sizes]


class _Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        assert torch.Tag.data_dependent_output not in function.tags, function
        result = function(*args, **(kwargs or {}))
        # Aliases, since the tensors themselves would keep autograd's graph alive.
        call = pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs or {}, result))
        self.calls.append((function, *call))
        return result


class ReplayRunner(EagerRunner):
    """Does on the CPU what a CUDA graph does: the same operators again, on the same memory and
    with the same scalars, and none of the Python around them."""

    replays = 0

    def capture(self, work):
        launch_kernel = launch.launch_kernel

        def record_launch(*args, **kwargs):
            with _disable_current_modes():
                args = pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, args)
                launch_kernel(*args, **kwargs)
            recording.calls.append((launch_kernel, args, kwargs, None))

        with pytest.MonkeyPatch.context() as patch, _Recording() as recording:
            patch.setattr(launch, "launch_kernel", record_launch)
            result = work()
        already_run = [True]

        @torch.no_grad()
        def replay():
            if already_run:
                already_run.clear()
                return result
            ReplayRunner.replays += 1
            for function, args, kwargs, outputs in recording.calls:
                if getattr(function, "namespace", None) == "profiler":
                    continue
                again = pytree.tree_leaves(function(*args, **kwargs))
                for old, new in zip(pytree.tree_leaves(outputs), again, strict=True):
                    if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                        old.copy_(new)
            return result

        return replay


class SynchronizationCheck(TorchDispatchMode):
    """For the meta device, which has no values to read or to shape a result by.

    It also refuses what CUDA would refuse or wait for: host tensors mixed with the device's.
    """

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = [t for t in pytree.tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)]
        if function is torch.ops.aten._to_copy.default and args[0].is_cpu:
            assert kwargs.get("non_blocking") or kwargs.get("device") in (None, args[0].device)
        if any(t.is_meta for t in tensors):
            assert not any(t.is_cpu and t.dim() for t in tensors), function
            if function.name().startswith(("aten::_fused_", "aten::_amp_")):
                return None  # in place, and without a version for this device
        return function(*args, **kwargs)


def compile_for_hopper(run):
    """Return the kernels that `run` launches on meta tensors, compiled as they are for an H100."""
    from triton.backends.compiler import GPUTarget
    from triton.runtime import driver

    class NoDevice:
        def get_current_device(self):
            return 0

        def get_current_stream(self, device):
            return 0

        def get_current_target(self):
            return GPUTarget("cuda", 90, 32)

    driver.set_active(NoDevice())
    compiled = {}

    def compile_kernel(kernel, grid, device, *args, **options):
        result = kernel.run(*args, grid=grid, warmup=True, use_pdl=True, **options)
        compiled[result.hash] = result

    launch.launch_kernel = compile_kernel
    launch.get_device_properties = lambda _: launch.DeviceProperties(132, True, 232_448)
    run()
    return list(compiled.values())


def run_large_steps():
    tables = [Table("a", 2**31 - 1, 128), Table("b", 9, 128, "mean")]
    placement = Placement(
        torch.device("meta"), False, ShardingSettings(kernels="triton", memory_gb=1e9)
    )
    for name in ("dlrm", "deepfm"):
        settings = TaskSettings.load(
            {"model": {"name": name, "top": [256]}, "update": {"precision": "bf16"}},
            {"embeddings": {"width": 128, "init_scale": 0}},
        )
        bags = Bags.one_hot(torch.zeros(16384, 2, dtype=torch.int64))
        task = ClickTask(ClickModel(13, tables, settings, placement), settings)
        task.updater.autocast = contextlib.nullcontext  # the meta device has none
        task.train_step(Batch(torch.zeros(16384, 13), bags, torch.zeros(16384)))


if __name__ == "__main__":
    for kernel in compile_for_hopper(run_large_steps):
        ptx = kernel.asm["ptx"]
        print(
            kernel.name, *(word for word in (".v4.", "wgmma", "griddepcontrol.wait") if word in ptx)
        )
