from .batch.bags import Bags
from .batch.ranking_batch import Batch
from .data.dataset.loader import Batches
from .data.dataset.preparation import Inputs, Prepared, prepare
from .data.features.spec import FeatureSpec
from .data.settings import DataSettings
from .embeddings.optimizer import TableOptimizer
from .embeddings.tables import EmbeddingTables, Table
from .inference.evaluation import evaluate, watch
from .inference.prediction import predict, write_predictions
from .metrics.binary import ClickMetrics
from .models.layers.mlp import MLP
from .models.ranking.dlrm import DLRM
from .models.ranking_model import ClickModel
from .models.settings import ModelInputs, ModelSettings
from .serving.export_writer import export
from .serving.scorer import Scorer
from .training.entry_point import train
from .training.ranking_task import ClickTask, staged
from .training.saved_run import SavedRun
from .training.settings import TaskSettings, TrainSettings

__all__ = [
    "DLRM",
    "MLP",
    "Bags",
    "Batch",
    "Batches",
    "ClickMetrics",
    "ClickModel",
    "ClickTask",
    "DataSettings",
    "EmbeddingTables",
    "FeatureSpec",
    "Inputs",
    "ModelInputs",
    "ModelSettings",
    "Prepared",
    "SavedRun",
    "Scorer",
    "Table",
    "TableOptimizer",
    "TaskSettings",
    "TrainSettings",
    "evaluate",
    "export",
    "predict",
    "prepare",
    "staged",
    "train",
    "watch",
    "write_predictions",
]
