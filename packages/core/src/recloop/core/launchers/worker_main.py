"""The entry point of each worker process of the local launcher."""

import gc
import os
import signal
import sys
import threading
import time
from pathlib import Path


def _exit_with_launcher(launcher_pid: int) -> None:
    """Kill this process group when the launcher dies, since SIGKILL gives it no chance to."""
    while os.getppid() == launcher_pid:
        time.sleep(0.2)
    os.killpg(0, signal.SIGKILL)


def main(directory_name: str, device_type: str, launcher_pid: str, output_stream: str) -> None:
    threading.Thread(target=_exit_with_launcher, args=(int(launcher_pid),), daemon=True).start()
    if output_stream == "stderr":
        os.dup2(2, 1)
    gc.set_threshold(200_000)  # garbage collections during PyTorch's import cost a second
    import pickle

    import torch

    from recloop.core.launchers.job import join_process_group

    job_directory = Path(directory_name)
    rank = int(os.environ["RANK"])
    device = torch.device(f"cuda:{rank}" if device_type == "cuda" else device_type)
    rendezvous_options = {
        "init_method": f"file://{job_directory / 'rendezvous'}",
        "rank": rank,
        "world_size": int(os.environ["WORLD_SIZE"]),
    }
    job = pickle.loads((job_directory / "job").read_bytes())
    outcome = job.run(rank, lambda: join_process_group(device, **rendezvous_options))
    staging_path = job_directory / f"partial-{rank}"
    staging_path.write_bytes(pickle.dumps(outcome))
    staging_path.rename(job_directory / f"outcome-{rank}")
    if outcome.error is None:
        from recloop.core import workers

        workers.barrier()  # no rank may close a connection that another still reads from
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(outcome.error is not None)  # destroying a group with a pending collective would hang


if __name__ == "__main__":
    main(*sys.argv[1:])
