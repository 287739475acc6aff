"""The Ray Train launcher, which restarts all workers when one dies."""

import concurrent.futures
import contextlib
import math
import os
import pickle
import socket
import tempfile
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch.distributed as dist

from recloop.core.distributed import signals
from recloop.core.errors import RunError, UserError
from recloop.core.launchers.job import Job, find_first_error, join_process_group
from recloop.core.launchers.ray_connection import connect_to_ray
from recloop.core.launchers.settings import LaunchSettings
from recloop.core.observability.console import log_info, log_warning

if TYPE_CHECKING:  # Ray must be imported after `connect_to_ray` sets its environment variables
    from ray.actor import ActorHandle
    from ray.train.torch import TorchTrainer

_POLL_INTERVAL_S = 0.25
_SHUTDOWN_TIMEOUT_S = 8.0


def _define_coordinator_class() -> type:
    """Define the class locally, so that it is pickled by value and its actor imports no PyTorch."""

    class CoordinatorActor:
        """Holds the state that the driver and the workers share."""

        def __init__(self) -> None:
            self._status = {"stop_signal": 0, "has_fatal_error": False, "can_save": False}
            self._attempt_count = 0
            self._outcomes: list[bytes] = []

        def begin_attempt(self) -> int:
            self._attempt_count += 1
            self._outcomes = []
            self._status["can_save"] = False
            return self._attempt_count

        def report_outcome(self, pickled_outcome: bytes, is_fatal: bool) -> None:
            self._outcomes.append(pickled_outcome)
            self._status["has_fatal_error"] |= is_fatal

        def update_status(self, **updates: int) -> dict[str, int]:
            self._status |= updates
            return self._status

        def get_outcomes(self) -> list[bytes]:
            return self._outcomes

    return CoordinatorActor


def run_with_ray[T](job: Job[T], world_size: int, settings: LaunchSettings) -> T:
    """Run `job` on Ray Train workers. Return rank 0's result or raise the first error."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(connect_to_ray(settings.ray.address, world_size * job.thread_count))
        import ray
        from ray.train import TrainingFailedError

        coordinator = ray.remote(num_cpus=0)(_define_coordinator_class()).remote()
        stack.callback(ray.kill, coordinator)
        storage_path = stack.enter_context(tempfile.TemporaryDirectory(prefix="recloop-"))
        trainer = _create_trainer(job, coordinator, world_size, settings, storage_path)
        # On the main thread, Ray would handle SIGINT itself and abort without a checkpoint.
        with signals.StopSignalHandler() as stop_handler:
            future = _run_in_daemon_thread(trainer.fit)
            while not concurrent.futures.wait([future], _POLL_INTERVAL_S).done:
                stop_signal = stop_handler.signal_number
                if stop_signal and not _request_graceful_stop(coordinator, stop_signal):
                    raise SystemExit(128 + stop_signal)
        ray_error = future.exception()
        outcomes = [pickle.loads(outcome) for outcome in ray.get(coordinator.get_outcomes.remote())]
    if ray_error is not None and not isinstance(ray_error, TrainingFailedError):
        raise ray_error
    worker_error = find_first_error(outcomes)
    if ray_error is not None:
        if worker_error and len(outcomes) == world_size:
            cause = str(worker_error)
        else:
            cause = f"{ray_error}\n{worker_error or ''}"
        message = f"The job failed after ray.restarts={settings.ray.restarts} restarts: {cause}"
        raise RunError(message.strip())
    if worker_error is not None:
        raise worker_error
    return pickle.loads(next(outcome.result for outcome in outcomes if outcome.rank == 0))


def _request_graceful_stop(coordinator: "ActorHandle", signal_number: int) -> bool:
    """Forward a signal, and return whether the workers are in a loop that will save and stop."""
    import ray

    try:
        request = coordinator.update_status.remote(stop_signal=signal_number)
        status = ray.get(request, timeout=_SHUTDOWN_TIMEOUT_S)
    except ray.exceptions.RayError:
        return False
    return status["can_save"]


def _run_in_daemon_thread[T](function: Callable[[], T]) -> concurrent.futures.Future[T]:
    """Start `function` on a thread that, unlike an executor's, does not block process exit."""
    future: concurrent.futures.Future[T] = concurrent.futures.Future()

    def run_function() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run_function, daemon=True).start()
    return future


def _create_trainer[T](
    job: Job[T],
    coordinator: "ActorHandle",
    world_size: int,
    settings: LaunchSettings,
    storage_path: str,
) -> "TorchTrainer":
    import ray
    from ray import train
    from ray.train.backend import Backend
    from ray.train.torch import TorchConfig, TorchTrainer

    class NoProcessGroupBackend(Backend):
        """Skips Ray's process group setup, whose store would listen on every interface."""

        share_cuda_visible_devices = True

    class NoProcessGroupConfig(TorchConfig):
        backend_cls = NoProcessGroupBackend

    cluster_resources = ray.cluster_resources()
    gpu_count = cluster_resources.get("GPU", 0)
    if settings.device == "cuda" and not (gpu_count or settings.ray.address):
        raise UserError("Cannot use device='cuda': Ray finds no GPU.")
    use_gpu = settings.device == "cuda" or (settings.device == "auto" and gpu_count >= world_size)
    worker_resources = {"CPU": job.thread_count}
    if use_gpu:
        worker_resources["GPU"] = 1
    if any(
        world_size * amount > cluster_resources.get(resource, 0)
        for resource, amount in worker_resources.items()
    ):
        log_warning(
            f"{world_size} workers need {worker_resources} each; waiting for the Ray cluster to "
            "scale up"
        )
    alive_node_ids = {node["NodeID"] for node in ray.nodes() if node["Alive"]}
    node_ids = settings.ray.nodes
    if node_ids and (len(node_ids) != world_size or not alive_node_ids.issuperset(node_ids)):
        raise UserError(
            f"Invalid ray.nodes={list(node_ids)}: expected {world_size} node IDs, one per worker, "
            f"from {sorted(alive_node_ids)}."
        )
    return TorchTrainer(
        lambda: _run_worker(job, coordinator),
        torch_config=NoProcessGroupConfig(),
        scaling_config=train.ScalingConfig(
            num_workers=world_size,
            use_gpu=use_gpu,
            resources_per_worker=worker_resources,
            label_selector=[{"ray.io/node-id": node_id} for node_id in node_ids] or None,
        ),
        run_config=train.RunConfig(
            storage_path=storage_path,
            failure_config=train.FailureConfig(max_failures=settings.ray.restarts),
        ),
    )


def _create_rendezvous_store(rank: int, world_size: int) -> dist.Store:
    """Create a `TCPStore` whose server listens only on rank 0's Ray node address."""
    import ray
    from ray.train.collective import broadcast_from_rank_zero

    if rank > 0:
        host, port = broadcast_from_rank_zero(None)
        return dist.TCPStore(host, port, world_size)
    host = ray.util.get_node_ip_address()
    listener = socket.create_server((host, 0), family=socket.getaddrinfo(host, 0)[0][0])
    host, port = broadcast_from_rank_zero((host, listener.getsockname()[1]))
    return dist.TCPStore(host, port, world_size, is_master=True, master_listen_fd=listener.detach())


def _run_worker[T](job: Job[T], coordinator: "ActorHandle") -> None:
    """Run the job on one worker. Raising makes Ray restart all workers, so fatal errors return."""
    import ray
    from ray.train import get_context
    from ray.train.torch import get_device

    context = get_context()
    rank = context.get_world_rank()
    world_size = context.get_world_size()
    device = get_device()
    os.environ["LOCAL_RANK"] = str(context.get_local_rank())
    os.environ["LOCAL_WORLD_SIZE"] = str(context.get_local_world_size())
    if rank == 0 and ray.get(coordinator.begin_attempt.remote()) > 1:
        log_info("a worker failed, and Ray restarted all workers")
    store = _create_rendezvous_store(rank, world_size)

    def init_process_group() -> None:
        join_process_group(device, store=store, rank=rank, world_size=world_size)

    future = _run_in_daemon_thread(lambda: job.run(rank, init_process_group))
    deadline_s = math.inf
    while not concurrent.futures.wait([future], _POLL_INTERVAL_S).done:
        updates = {"can_save": True} if signals.has_active_handler() else {}
        status = ray.get(coordinator.update_status.remote(**updates))
        signals.forward_signal(status["stop_signal"])
        if status["has_fatal_error"]:  # this worker may be blocked on one that has exited
            deadline_s = min(deadline_s, time.monotonic() + _SHUTDOWN_TIMEOUT_S)
        if time.monotonic() > deadline_s:
            return
    outcome = future.result()
    ray.get(coordinator.report_outcome.remote(pickle.dumps(outcome), outcome.is_fatal))
    if outcome.error is None:
        return
    if not ray.get(coordinator.update_status.remote())["has_fatal_error"]:
        raise RuntimeError(str(outcome.error))
