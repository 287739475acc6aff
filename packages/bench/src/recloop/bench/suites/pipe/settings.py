"""The settings of `recbench run pipe`."""

from pathlib import Path
from typing import Literal, get_args

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from recloop.core import CheckpointSettings, Settings
from recloop.core.device.selection import DeviceName
from recloop.pipe import LanguageModelSettings
from recloop.pipe.partition.plan import Criterion
from recloop.pipe.split import Recompute, Schedule

Contender = Literal["pipeline", "even", "fairscale", "one-thread", "all-cores"]


class PipeSettings(Settings):
    """The model, data, partitioning and candidates of the pipeline suite."""

    data: Path | None = None
    """A text file or a WikiText directory. By default, tokens are generated."""
    test: Path | None = None
    """The evaluation text. By default, the last tenth of the `data` file."""
    model: LanguageModelSettings = LanguageModelSettings()
    """The Transformer's architecture."""
    vocabulary: int = Field(10_000, ge=2)
    """The vocabulary size of generated tokens."""
    most_words: int = Field(50_000, ge=2)
    """The maximum vocabulary size for `data`."""
    batch_size: PositiveInt = 128
    """Sequences per batch."""
    lr: PositiveFloat = 0.002
    """Adam's learning rate."""
    clip_value: PositiveFloat = 0.05
    """The limit for element-wise gradient clipping."""
    seed: int = Field(0, ge=0, lt=2**32)
    """The seed for the weights, generated tokens and batch order."""

    stages: PositiveInt | None = None
    """The number of pipeline stages. By default, the length of a `balance` list, or 2."""
    balance: Criterion | list[PositiveInt] = "time"
    """The partitioning criterion, or the number of layers in each stage."""
    memory_cap_gb: PositiveFloat | None = None
    """The limit on each stage's predicted memory, in GB."""
    micro_batches: PositiveInt = 16
    """Micro-batches per batch, limited to the batch size."""
    schedule: Schedule | None = None
    """The pipeline schedule. By default 1F1B if `micro_batches >= stages`, else GPipe."""
    recompute: Recompute = "never"
    """Which micro-batches use activation checkpointing."""
    unsplit_pieces: PositiveInt | None = None
    """Gradient accumulation steps of the unpartitioned candidates. By default 1 on a GPU, and on a
    CPU the fewest for which the allocator reuses the logits' memory, which is the fastest."""
    device: DeviceName = "cpu"
    """The device type to train on."""
    threads_per_stage: PositiveInt | None = None
    """Intra-op threads per stage. By default, PyTorch's threads are divided among the stages."""

    contenders: list[Contender] = Field(list(get_args(Contender)), min_length=1)
    """The candidates to run. By default all, or only `pipeline` if `keep_in` is set."""
    batches: PositiveInt | None = None
    """The maximum number of training steps. By default 5, unless `epochs` is set."""
    epochs: PositiveInt | None = None
    """The number of passes over the training text."""
    warm_up: NonNegativeInt = 2
    """The number of untimed steps. The heap still grows in the second step."""
    eval_batches: PositiveInt | None = None
    """The maximum number of evaluation batches. By default 1, or all with `epochs` or `keep_in`."""
    keep_in: Path | None = None
    """The directory for each candidate's checkpoints and logs. An existing run is resumed."""
    checkpoint: CheckpointSettings = CheckpointSettings()
    """The checkpoint interval and retention, with `keep_in`."""


SIZES: dict[str, dict[str, object]] = {
    "small": {},
    "fairscale": {
        "model": {
            "layers": 10,
            "width": 2048,
            "feed_forward": 2048,
            "heads": 32,
            "length": 32,
            "dropout": 0,
        },
        "batch_size": 8,
        "micro_batches": 4,
        "lr": 0.001,
    },
}
