from .backend.engine import Engine
from .checkpoint.load import LoadReport
from .settings import EngineSettings, StepSettings
from .training.engine_group import Engines
from .training.task import EnginesTask

__all__ = ["Engine", "EngineSettings", "Engines", "EnginesTask", "LoadReport", "StepSettings"]
