"""DistributedDataParallel workers on the nodes of a Ray cluster, without Ray Train.

Ray actors only start the worker processes, which do not use Ray.
"""

import os
import pickle
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist

from recloop.core import LaunchSettings, RunError, UserError, workers
from recloop.core.launchers.job import Job, find_first_error, join_process_group
from recloop.core.launchers.ray_connection import connect_to_ray

NODE_ID_VARIABLE = "RECBENCH_NODE"
_PLACEMENT_TIMEOUT_S = 60


def choose_nodes(address: str, world_size: int, cpus_per_worker: int, on_gpu: bool) -> list[str]:
    """Return the node ids of a PACK placement group. All candidates are pinned to them."""
    with connect_to_ray(address, 0):
        import ray

        bundle = {"CPU": cpus_per_worker} | ({"GPU": 1} if on_gpu else {})
        group = ray.util.placement_group([bundle] * world_size, strategy="PACK")
        try:
            if not group.wait(_PLACEMENT_TIMEOUT_S):
                raise UserError(
                    f"the cluster could not place {world_size} workers with resources {bundle} "
                    f"within {_PLACEMENT_TIMEOUT_S} s"
                )
            nodes = ray.util.placement_group_table(group)["bundles_to_node_id"]
        finally:
            ray.util.remove_placement_group(group)
    return sorted(nodes.values())


def _define_actor_class() -> type:
    class WorkerActor:
        """A local class is pickled by value, so the actor does not import PyTorch."""

        def open_listener(self) -> tuple[str, int]:
            import ray

            host = ray.util.get_node_ip_address()
            self.listener = socket.create_server(
                (host, 0), family=socket.getaddrinfo(host, 0)[0][0]
            )
            return host, self.listener.getsockname()[1]

        def run(self, job: bytes, environment: dict[str, str]) -> bytes | str:
            import ray

            environment[NODE_ID_VARIABLE] = ray.get_runtime_context().get_node_id()
            with tempfile.TemporaryDirectory(prefix="recloop-") as directory:
                path = Path(directory, "job")
                path.write_bytes(job)
                listener = self.listener.detach()
                command = [sys.executable, "-m", __name__, str(path), str(listener)]
                process = subprocess.run(command, env=os.environ | environment, pass_fds=[listener])
                return (
                    f"exited with {process.returncode}" if process.returncode else path.read_bytes()
                )

    return WorkerActor


def launch_on_nodes[T](call: Callable[[], T], settings: LaunchSettings) -> T:
    """Like `core.launch`, with one worker for each entry of `settings.ray.nodes`."""
    nodes = settings.ray.nodes
    cpus_per_worker = settings.threads_per_worker or 1
    on_gpu = settings.device == "cuda"
    with connect_to_ray(settings.ray.address, 0):
        import ray

        actor_class = ray.remote(num_cpus=cpus_per_worker, num_gpus=int(on_gpu))(
            _define_actor_class()
        )
        actors = [
            actor_class.options(label_selector={"ray.io/node-id": node}).remote() for node in nodes
        ]
        host, port = ray.get([actor.open_listener.remote() for actor in actors])[0]
        job = ray.put(pickle.dumps((Job.from_function(call, cpus_per_worker), host, port, on_gpu)))
        environment = {"WORLD_SIZE": str(len(nodes)), "OMP_NUM_THREADS": str(cpus_per_worker)}
        running = [
            actor.run.remote(job, environment | {"RANK": str(rank)})
            for rank, actor in enumerate(actors)
        ]
        outcomes = {}
        while running:
            (finished,), running = ray.wait(running)
            if isinstance(response := ray.get(finished), str):
                raise RunError(f"a DistributedDataParallel worker {response}")
            outcome = pickle.loads(response)
            if error := find_first_error([outcome]):
                raise error
            outcomes[outcome.rank] = outcome
    return pickle.loads(outcomes[0].result)


def _run_worker(path: Path, listener: int) -> None:
    job, host, port, on_gpu = pickle.loads(path.read_bytes())
    rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    # A store that opened its own socket would listen on every interface.
    if rank == 0:
        store = dist.TCPStore(host, port, world_size, is_master=True, master_listen_fd=listener)
    else:
        store = dist.TCPStore(host, port, world_size)
    device = torch.device("cuda:0" if on_gpu else "cpu")  # Ray exposes one GPU to each worker
    outcome = job.run(
        rank, lambda: join_process_group(device, world_size=world_size, store=store, rank=rank)
    )
    path.write_bytes(pickle.dumps(outcome))
    if outcome.error is None:
        workers.barrier()
    os._exit(0)  # destroying a process group with a pending collective would hang


if __name__ == "__main__":
    _run_worker(Path(sys.argv[1]), int(sys.argv[2]))
