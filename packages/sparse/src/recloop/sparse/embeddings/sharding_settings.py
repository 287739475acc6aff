"""The settings that determine how tables are sharded, and which kernels run them."""

import os
from typing import Literal

import torch
from pydantic import Field, PositiveFloat

from recloop.core import workers
from recloop.core.settings import Settings
from recloop.sparse.data.settings import Column
from recloop.sparse.embeddings.backends.selection import KernelSetting

ShardingKind = Literal["auto", "table_wise", "row_wise", "column_wise"]


class ShardingSettings(Settings):
    """The distribution of embedding tables over workers. It may change when a run resumes."""

    kind: ShardingKind = "auto"
    """The sharding type of the tables: `table_wise`, `row_wise`, `column_wise`, or `auto` to let
    the planner choose."""
    kinds: dict[Column, ShardingKind] = Field(default_factory=dict)
    """Sharding types by table name, which override `kind`."""
    kernels: KernelSetting = "recloop"
    """The embedding kernels. `recloop` is Numba on the CPU, Triton on one GPU and FBGEMM on
    several. The alternatives are `fbgemm` and, on one worker, `triton` and `pytorch`."""
    memory_gb: PositiveFloat | None = None
    """The memory budget of each worker, in GB. The default is the memory of its GPU, or the host
    memory divided by the number of workers on the host."""

    def needs_torchrec(self, world_size: int) -> bool:
        """Return whether TorchRec runs the tables of a job with `world_size` workers."""
        return world_size > 1 or self.kernels == "fbgemm"

    def is_sharded(self) -> bool:
        """Return whether TorchRec runs the tables in the current process group."""
        return self.needs_torchrec(workers.get_world_size())

    def get_memory_bytes(self, device: torch.device) -> int:
        """Return this worker's memory budget on `device`."""
        if self.memory_gb is not None:
            return int(self.memory_gb * 1e9)
        if device.type == "cuda":
            return torch.cuda.get_device_properties(device).total_memory
        host_bytes = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        return host_bytes // workers.get_local_world_size()
