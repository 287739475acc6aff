"""Click data, fast embedding tables and ranking models."""

from recloop.sparse.bags import Bags
from recloop.sparse.batch import Batch
from recloop.sparse.data.batches import Batches
from recloop.sparse.data.preparing import Inputs, Prepared, prepare
from recloop.sparse.data.settings import DataSettings
from recloop.sparse.data.spec import FeatureSpec
from recloop.sparse.dlrm import DLRM, ModelSettings
from recloop.sparse.layers import MLP
from recloop.sparse.model import ClickModel
from recloop.sparse.runs import SavedRun, TrainSettings
from recloop.sparse.scoring import evaluate, predict, watch, write_predictions
from recloop.sparse.table_optimizer import TableOptimizer
from recloop.sparse.tables import EmbeddingTables, Table
from recloop.sparse.task import ClickTask, TaskSettings
from recloop.sparse.training import staged, train

__all__ = [
    "DLRM",
    "MLP",
    "Bags",
    "Batch",
    "Batches",
    "ClickModel",
    "ClickTask",
    "DataSettings",
    "EmbeddingTables",
    "FeatureSpec",
    "Inputs",
    "ModelSettings",
    "Prepared",
    "SavedRun",
    "Table",
    "TableOptimizer",
    "TaskSettings",
    "TrainSettings",
    "evaluate",
    "predict",
    "prepare",
    "staged",
    "train",
    "watch",
    "write_predictions",
]
