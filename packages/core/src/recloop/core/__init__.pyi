from .checkpoint.async_writer import CheckpointSettings
from .checkpoint.run_directory import RunFolder
from .data.batch_ops import to_device
from .data.distributed_loader import SharedBatches
from .device.selection import choose_device
from .distributed.sharded_tensor import Shards
from .errors import NonFiniteError, RunError, StoppedBySignal, UserError
from .launchers.dispatch import group_of_one, launch
from .launchers.settings import LaunchSettings
from .observability.loggers import Logger
from .optim.lr_scheduler import ScheduleSettings, WarmupDecay
from .optim.updater import Updater, UpdateSettings
from .settings import Settings
from .tasks.base import Evaluable, StepResult, Task, UpdaterTask
from .tasks.module_task import ModuleTask
from .training.checkpoint_evaluator import watch
from .training.early_stopping import StoppingSettings
from .training.evaluation import evaluate
from .training.loop import fit
from .training.train_metrics import LogSettings
from .training.trainer import FitResult, LoopSettings
from .training.warm_start import WarmStart, WarmStartReport

__all__ = [
    "CheckpointSettings",
    "Evaluable",
    "FitResult",
    "LaunchSettings",
    "LogSettings",
    "Logger",
    "LoopSettings",
    "ModuleTask",
    "NonFiniteError",
    "RunError",
    "RunFolder",
    "ScheduleSettings",
    "Settings",
    "Shards",
    "SharedBatches",
    "StepResult",
    "StoppedBySignal",
    "StoppingSettings",
    "Task",
    "UpdateSettings",
    "Updater",
    "UpdaterTask",
    "UserError",
    "WarmStart",
    "WarmStartReport",
    "WarmupDecay",
    "choose_device",
    "evaluate",
    "fit",
    "group_of_one",
    "launch",
    "to_device",
    "watch",
]
