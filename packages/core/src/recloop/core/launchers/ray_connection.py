"""Connection to Ray: an existing connection, a cluster address, or a private local instance.

This is the only module that uses Ray's private names.
"""

import contextlib
import logging
import os
import secrets
import site
import tempfile
from collections.abc import Iterator
from pathlib import Path

from recloop.core.errors import UserError
from recloop.core.launchers.environment import get_loopback_environment, set_environment

_DEFAULT_ENVIRONMENT = {
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # otherwise `uv run` makes Ray rebuild the environment
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.2",
    "RAY_TRAIN_ENABLE_PRINT_PATCH": "0",
    "RAY_DEDUP_LOGS_SKIP_REGEX": "State API may be temporarily",  # logged without a dashboard
}
_PRIVATE_INSTANCE_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
}


@contextlib.contextmanager
def connect_to_ray(address: str | None, cpu_count: int) -> Iterator[None]:
    """Connect to Ray for the duration of the block.

    Args:
        address: A cluster's address. None reuses the current connection or starts a local instance.
        cpu_count: The number of CPUs of a local instance.

    Raises:
        UserError: If `address` is unreachable, or is set while Ray is already connected.
    """
    environment = {
        name: os.environ.get(name, value) for name, value in _DEFAULT_ENVIRONMENT.items()
    }
    with contextlib.ExitStack() as stack:
        stack.enter_context(set_environment(environment))
        import ray

        if ray.is_initialized():
            if address is not None:
                raise UserError(
                    f"Cannot use ray.address={address!r}: this process is already connected to "
                    "Ray. Unset ray.address."
                )
        elif address is None:
            stack.enter_context(_start_private_instance(cpu_count))
        else:
            stack.callback(ray.shutdown)
            try:
                ray.init(address, logging_level=logging.ERROR)
            except (ConnectionError, ValueError) as error:
                raise UserError(f"Cannot connect to ray.address={address!r}: {error}") from None
        yield


@contextlib.contextmanager
def _start_private_instance(cpu_count: int) -> Iterator[None]:
    """Start a local Ray instance that is bound to loopback and sends no usage statistics.

    Ray still queries cloud metadata endpoints unless `$HOME` contains a cluster configuration. Its
    daemons therefore get a temporary home directory, and the workers get the real one.
    """
    import ray
    from ray._private import ray_constants
    from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

    with contextlib.ExitStack() as stack:
        temporary_home = stack.enter_context(
            tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        )
        Path(temporary_home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        worker_environment = {"HOME": str(Path.home()), "OMP_NUM_THREADS": str(cpu_count)}
        token_environment = {
            "RAY_AUTH_TOKEN": secrets.token_hex()
        }  # otherwise Ray stores one in `$HOME`
        stack.enter_context(
            set_environment(
                _PRIVATE_INSTANCE_ENVIRONMENT | get_loopback_environment() | token_environment
            )
        )
        AuthenticationTokenLoader.instance().reset_cache()
        stack.callback(AuthenticationTokenLoader.instance().reset_cache)
        # Ray read the loopback variable at import time, so its constant must be patched too.
        stack.callback(
            setattr, ray_constants, "ENABLE_RAY_CLUSTER", ray_constants.ENABLE_RAY_CLUSTER
        )
        ray_constants.ENABLE_RAY_CLUSTER = False
        stack.callback(ray.shutdown, wait_for_processes=True)
        with set_environment({"HOME": temporary_home, "PYTHONUSERBASE": site.getuserbase()}):
            ray.init(
                "local",
                num_cpus=cpu_count,
                include_dashboard=False,
                object_store_memory=256 << 20,  # only the job and its result pass through it
                logging_level=logging.ERROR,
                runtime_env={"env_vars": worker_environment},
            )
        yield
