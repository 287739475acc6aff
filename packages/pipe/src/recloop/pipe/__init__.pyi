from .lm.corpus import Corpus, TokenBatches
from .lm.transformer import LanguageModelSettings, language_model, next_word_loss
from .partition.plan import LayerCost, Plan, Profile, StageCost
from .partition.profiler import profile
from .partition.solver import balance
from .split import Split
from .tasks.fairscale_task import FairscaleTask
from .tasks.stage_task import StageTask

__all__ = [
    "Corpus",
    "FairscaleTask",
    "LanguageModelSettings",
    "LayerCost",
    "Plan",
    "Profile",
    "Split",
    "StageCost",
    "StageTask",
    "TokenBatches",
    "balance",
    "language_model",
    "next_word_loss",
    "profile",
]
