"""Settings of a ranking run, and the names of its entries in the run directory."""

import contextlib
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Literal

import torch
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from recloop.core import workers
from recloop.core.device.selection import choose_device
from recloop.core.errors import UserError
from recloop.core.launchers.dispatch import group_of_one, launch
from recloop.core.launchers.settings import LaunchSettings
from recloop.core.optim.lr_scheduler import ScheduleSettings
from recloop.core.optim.updater import UpdateSettings
from recloop.core.settings import Settings
from recloop.core.training.early_stopping import StoppingSettings
from recloop.core.training.trainer import LoopSettings
from recloop.sparse.data.settings import DataSettings
from recloop.sparse.embeddings.sharding_settings import ShardingSettings
from recloop.sparse.models.ranking_model import ClickModelSettings, Placement
from recloop.sparse.objectives.base import Objective
from recloop.sparse.objectives.binary import BINARY_OBJECTIVE

FINGERPRINT_SECTION = "sparse"  # key under `fixed` in run.json
FEATURES_DIRECTORY = "features"
PREPARED_DIRECTORY = "prepared"
DEFAULT_LEARNING_RATE = 0.001


class OptimizerSettings(Settings):
    """The optimizer of the dense parameters."""

    name: Literal["sgd", "adagrad", "adam"] = "adam"
    """The optimizer of the dense parameters. `adam` is AdamW."""
    lr: NonNegativeFloat | None = None
    """Learning rate. Defaults to 0.001, which `train` scales by
    `sqrt(min(batch_size / 1024, 1))`."""
    eps: PositiveFloat = 1e-8
    """Term added to the denominator of Adam and Adagrad."""
    weight_decay: NonNegativeFloat = 0.0
    """Weight decay: decoupled for `adam`, an L2 term in the gradient for the others."""


class TaskSettings(ClickModelSettings):
    """The settings of a `ClickTask`: the model and its optimization."""

    optimizer: OptimizerSettings = OptimizerSettings()
    """The optimizer of the dense parameters."""
    schedule: ScheduleSettings = ScheduleSettings()
    """The learning rate schedule of the dense and the embedding optimizer."""
    update: UpdateSettings = UpdateSettings()
    """Gradient accumulation, precision and gradient clipping."""

    @property
    def objective(self) -> Objective:
        """The objective of the labels."""
        return BINARY_OBJECTIVE


class WarmStartSettings(Settings):
    """Initialization from the weights of another run."""

    source: Path | None = None
    """A run directory or one of its checkpoint directories. Unset settings that determine tensor
    shapes or the encoding are inherited from it."""
    optimizer: bool = False
    """Whether to load the optimizer state too. Learning rates are never loaded."""


class RankingStoppingSettings(StoppingSettings):
    """Early stopping, with a nonzero default threshold."""

    min_delta: NonNegativeFloat = 1e-4
    """Minimum change of the metric that counts as an improvement. With 0, a run on separable data
    would never stop."""


class RegularisationSettings(Settings):
    """Regularisation of the embedding tables."""

    prior: NonNegativeFloat = 12.0
    """L2 penalty: `prior / 2 * |row|^2` for each embedding row is added to the loss summed over
    an epoch."""
    damping: NonNegativeFloat = 10.0
    """Sets the initial accumulator value of the embedding Adagrad to
    `damping / batch_size^2 / embeddings.width`."""


@functools.cache
def fbgemm_runs_on_cuda() -> bool:
    """Return whether the CUDA build of FBGEMM is installed and can be imported with TorchRec."""
    try:
        from recloop.sparse.sharded.compatibility import IS_FBGEMM_CUDA_BUILD
    except UserError:
        return False
    return IS_FBGEMM_CUDA_BUILD


class PlacementSettings(LaunchSettings):
    """Devices, workers and table sharding. They may change when a run resumes."""

    sharding: ShardingSettings = ShardingSettings()
    """Sharding and kernels of the embedding tables."""

    def _resolve_device_name(self, world_size: int) -> str:
        """Resolve `auto` to `cpu` if the tables need FBGEMM and its build lacks CUDA support."""
        if (
            self.device == "auto"
            and self.sharding.needs_torchrec(world_size)
            and torch.cuda.is_available()
            and not fbgemm_runs_on_cuda()
        ):
            return "cpu"
        return self.device

    def get_placement(self) -> Placement:
        """Return the placement of the calling worker."""
        device = choose_device(self._resolve_device_name(workers.get_world_size()))
        return Placement(device, self.sharding.is_sharded(), self.sharding)

    def run_on_workers[T](self, function: Callable[[], T]) -> T:
        """Launch the workers, call `function` on each, and return the result of rank 0."""

        def run_in_process_group() -> T:
            # TorchRec needs a process group even at world size 1.
            with group_of_one() if self.get_placement().sharded else contextlib.nullcontext():
                return function()

        device = self._resolve_device_name(self.workers or 1)
        return launch(run_in_process_group, self.model_copy(update={"device": device}))


class TrainSettings(TaskSettings, LoopSettings, PlacementSettings):
    """All settings of `train`."""

    stopping: RankingStoppingSettings = RankingStoppingSettings()
    """Early stopping."""
    data: DataSettings = DataSettings()
    """File format, column roles, encoding and the validation split."""
    batch_size: PositiveInt | None = None
    """Global batch size. Defaults to the largest power of two not above the square root of the
    training row count, clamped to [32, 2048]."""
    shuffle_window: PositiveInt = 1 << 22
    """Number of rows that are shuffled together. They should fit in memory."""
    regularisation: RegularisationSettings = RegularisationSettings()
    """Regularisation of the embedding tables."""
    warm_start: WarmStartSettings = WarmStartSettings()
    """Initialization from the weights of another run."""

    @property
    def uses_early_stopping(self) -> bool:
        """Whether `stopping.patience` is set, or neither `steps` nor `epochs` is."""
        return bool(self.stopping.patience) or not (self.steps or self.epochs)

    def get_resume_fingerprint(self) -> dict[str, object]:
        """Return, as JSON values, the settings that must not change when the run resumes."""
        fields = {
            *TaskSettings.model_fields,
            "batch_size",
            "regularisation",
            "shuffle_window",
            "warm_start",
        }
        values = self.model_dump(mode="json", include=fields, exclude={"update": {"accumulate"}})
        return values | {"data": self.data.dump_fingerprint()}
