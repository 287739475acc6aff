"""Capture and replay of a complete optimizer step as a CUDA graph."""

import contextlib
import functools
import gc
from collections.abc import Callable, Hashable, Iterator

import torch
from torch import Tensor

from recloop.core.optim.updater import Updater

StepFunction = Callable[[], Tensor]
_GRAPH_OPTIONS: tuple[str, ...] = ("lr", "capturable")
# Streams are reused because cuBLAS never frees the workspace that it allocates for each.
_get_capture_stream = functools.cache(torch.cuda.Stream)


class EagerRunner:
    """The graph runner for devices without CUDA graphs, which calls each function directly."""

    def warm_up(self, function: StepFunction) -> Tensor:
        """Run `function` once as a warm-up before capture, and return its result."""
        return function()

    def capture(self, function: StepFunction) -> StepFunction:
        """Return a callable that replays `function`."""
        return function


class CudaGraphRunner(EagerRunner):
    """Captures graphs into one memory pool. Consume each result before replaying another graph."""

    def __init__(self, device: torch.device) -> None:
        self._stream = _get_capture_stream(device)
        self._pool = torch.cuda.graph_pool_handle()

    def warm_up(self, function: StepFunction) -> Tensor:
        compute_stream = torch.cuda.current_stream(self._stream.device)
        self._stream.wait_stream(compute_stream)
        with torch.cuda.stream(self._stream):
            result = function()
        compute_stream.wait_stream(self._stream)
        return result

    def capture(self, function: StepFunction) -> StepFunction:
        graph = torch.cuda.CUDAGraph()
        # Unlike `torch.cuda.graph`, this keeps the pinned cache and runs no garbage collection.
        torch.cuda.synchronize(self._stream.device)
        torch.cuda.empty_cache()  # the graph's pool cannot use cached blocks
        with contextlib.ExitStack() as stack:
            if gc.isenabled():  # destroying another graph would invalidate the capture
                gc.disable()
                stack.callback(gc.enable)
            stack.enter_context(torch.cuda.stream(self._stream))
            # In the default mode, CUDA calls on the checkpoint thread would also invalidate it.
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            stack.callback(graph.capture_end)
            result = function()

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay


def create_graph_runner(device: torch.device) -> EagerRunner:
    return CudaGraphRunner(device) if device.type == "cuda" else EagerRunner()


class CapturedSteps:
    """A cache of one captured optimizer step per input shape.

    The first step of a shape is a warm-up, the second is captured, and later ones are replayed.
    Create a new instance after loading optimizer state, because graphs store its addresses.
    """

    def __init__(self, updater: Updater) -> None:
        self._updater = updater
        self._runner = create_graph_runner(updater.device)
        self._graphs: dict[Hashable, StepFunction | None] = {}
        self._param_groups = [
            group for optimizer in updater.optimizers.values() for group in optimizer.param_groups
        ]
        self._device_lrs = [torch.zeros((), device=updater.device) for _ in self._param_groups]
        self._host_lrs = [0.0] * len(self._param_groups)

    def step(self, shape_key: Hashable, step_fn: StepFunction) -> Tensor:
        """Run one optimizer step and return its loss.

        Args:
            shape_key: Identifies the graph. Steps with equal keys must have equal input shapes.
            step_fn: Reads static buffers and calls `Updater.enqueue_step`. A replay skips it.
        """
        for index, group in enumerate(self._param_groups):
            if group["lr"] != self._host_lrs[index]:
                self._device_lrs[index].fill_(group["lr"])
                self._host_lrs[index] = group["lr"]

        def step_with_device_lrs() -> Tensor:
            with self._use_device_lrs():
                return step_fn()

        if shape_key not in self._graphs:  # compiles kernels and allocates optimizer state
            self._graphs[shape_key] = None
            loss = self._runner.warm_up(step_with_device_lrs)
        else:
            replay = self._graphs[shape_key] or self._runner.capture(step_with_device_lrs)
            loss = replay()
            self._graphs[shape_key] = replay
        self._updater.finish_step()
        return loss.clone()

    @contextlib.contextmanager
    def _use_device_lrs(self) -> Iterator[None]:
        """Substitute tensor learning rates temporarily: schedulers and checkpoints need floats."""
        is_capturing = (
            self._updater.device.type == "cuda" and torch.cuda.is_current_stream_capturing()
        )
        previous_options: list[dict[str, object]] = []
        for group, device_lr in zip(self._param_groups, self._device_lrs, strict=True):
            previous_options.append({key: group[key] for key in _GRAPH_OPTIONS if key in group})
            group.update({"lr": device_lr, "capturable": is_capturing})
        try:
            yield
        finally:
            for group, options in zip(self._param_groups, previous_options, strict=True):
                del group["capturable"]
                group.update(options)
