"""The Triton step's side streams, checked for races by tracking memory accesses on the CPU."""

import contextlib

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from device_jobs import create_click_task, generate_click_batches, interpreted
from recloop.core import Updater
from recloop.sparse.kernels.triton import launch
from recloop.sparse.kernels.triton.step_context import StepContext
from recloop.sparse.training.triton_updater import TritonUpdater

pytestmark = interpreted


def get_storages(*values):
    tensors = [leaf for leaf in pytree.tree_leaves(values) if isinstance(leaf, torch.Tensor)]
    return [tensor.untyped_storage() for tensor in tensors if tensor.numel()]


def read_bytes(storage):
    return torch.empty(0, dtype=torch.uint8).set_(storage).clone()


class RaceDetector(TorchDispatchMode):
    """Finds conflicting accesses between a fork and its join, and inputs that are freed early.

    Freeing is a race too: the allocator would give the memory to the main stream at once.
    """

    def __init__(self, monkeypatch):
        super().__init__()
        self.races = []
        self.side_access_count = 0
        self._stream = None
        self._unjoined_accesses = []
        self._side_allocations = set()
        fork_stream, join_streams = StepContext.fork_stream, StepContext.join_streams
        launch_kernel = launch.launch_kernel

        @contextlib.contextmanager
        def track_fork(context, name, *inputs):
            with fork_stream(context, name, *inputs):
                self._stream = name
                yield
                self._stream = None

        def track_join(context):
            for _, reference, _, operation in self._unjoined_accesses:
                if reference.expired() and reference not in self._side_allocations:
                    self.races.append(f"an input of {operation} was freed before the join")
            self._unjoined_accesses.clear()
            join_streams(context)

        def track_launch(kernel, *args, **options):
            with _disable_current_modes():
                storages = get_storages(args)
                before = list(map(read_bytes, storages))
                launch_kernel(kernel, *args, **options)
                for storage, old in zip(storages, before, strict=True):
                    is_write = not old.equal(read_bytes(storage))
                    self._record_access(storage, is_write, kernel.fn.__name__)

        monkeypatch.setattr(StepContext, "fork_stream", track_fork)
        monkeypatch.setattr(StepContext, "join_streams", track_join)
        monkeypatch.setattr(launch, "launch_kernel", track_launch)

    def _record_access(self, storage, is_write, operation):
        reference = StorageWeakRef(storage)
        for stream, other, other_is_write, other_operation in self._unjoined_accesses:
            if stream != self._stream and other == reference and (is_write or other_is_write):
                self.races.append(f"{operation} conflicts with {other_operation}")
        if self._stream is not None:
            self._unjoined_accesses.append((self._stream, reference, is_write, operation))
            self.side_access_count += 1

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        name = function.__name__.partition(".")[0]
        if function.is_view:
            return result
        if not (name.endswith("_like") or name.startswith("new_")):
            for storage in get_storages(args, kwargs):
                self._record_access(storage, False, name)
        for storage in get_storages(args[0] if name.endswith("_") else result):
            if self._stream is not None and not name.endswith("_"):
                self._side_allocations.add(StorageWeakRef(storage))
            self._record_access(storage, True, name)
        return result


def detect_races(monkeypatch, model, update):
    task = create_click_task("triton", model=model | {"top": [8]}, update=update)
    (batch,) = generate_click_batches([4])
    with RaceDetector(monkeypatch) as detector:
        task.train_step(batch)
    assert detector.side_access_count > 0
    return detector.races


@pytest.mark.parametrize(
    ("model", "update"),
    [
        ({"name": "deepfm"}, {}),
        ({"name": "deepfm"}, {"accumulate": 2, "clip_norm": 0.01}),
        ({"name": "dlrm"}, {"precision": "fp16"}),
        ({"name": "dcnv2"}, {"clip_value": 0.01}),
        ({"name": "masknet", "blocks": 1}, {}),
    ],
)
def test_triton_step_has_no_stream_race(monkeypatch, model, update):
    assert detect_races(monkeypatch, model, update) == []


def test_missing_join_is_detected(monkeypatch):
    monkeypatch.setattr(TritonUpdater, "_forward_backward", Updater._forward_backward)
    assert "_flag_non_finite conflicts with _loss_forward" in detect_races(monkeypatch, {}, {})
