"""The training and evaluation steps that `StageTask` and `FairscaleTask` share."""

import abc
from collections.abc import Mapping
from typing import cast

import torch
from torch import Tensor
from torch.utils import _pytree as pytree
from torchmetrics import Metric

from recloop.core.errors import UserError
from recloop.core.optim.updater import Updater
from recloop.core.tasks.base import StepResult, UpdaterTask
from recloop.pipe.runtime.malloc_tuning import retain_freed_memory
from recloop.pipe.runtime.micro_batches import MicroBatchSplitter, MicroBatchTargets, copy_tensors
from recloop.pipe.runtime.stage import Stage, derive_seed


class PipelineTask(UpdaterTask):
    """Base class of the pipeline tasks. `stage` is the last stage in this process."""

    shares_batches = True

    def __init__(
        self,
        updater: Updater,
        metrics: Mapping[str, Metric] | None,
        splitter: MicroBatchSplitter,
        stage: Stage,
    ) -> None:
        if updater.settings.accumulate > 1:
            raise UserError(
                f"accumulate={updater.settings.accumulate} is not supported in a pipeline; "
                "use accumulate=1 and set micro_batches"
            )
        super().__init__(updater)
        self.metrics = {name: metric.to(stage.device) for name, metric in (metrics or {}).items()}
        self._splitter = splitter
        self._stage = stage
        retain_freed_memory(stage.device)

    def _split_batch(self, batch: object, seed: int) -> tuple[list[object], MicroBatchTargets]:
        return self._splitter.split_batch(batch, seed)

    @abc.abstractmethod
    def _run_pipeline(self, inputs: list[object], targets: MicroBatchTargets) -> Tensor:
        """Return the batch's loss, in the form that this task's `Updater` expects."""

    def train_step(self, batch: object) -> StepResult:
        # The global RNG is not advanced, so the data order is the same as for the unsplit model.
        seed = derive_seed(torch.initial_seed(), self.updater.steps)
        inputs, targets = self._split_batch(batch, seed)
        loss = self.updater.step(targets.batch_size, lambda _: self._run_pipeline(inputs, targets))
        return StepResult(loss, targets.batch_size if self._stage.is_last else 0)

    @torch.no_grad()
    def eval_step(self, batch: object) -> StepResult:
        inputs, targets = self._split_batch(batch, int(torch.randint(2**32, ())))
        outputs: list[object] = []
        self._stage.collected_outputs = outputs if self.metrics else None
        try:
            loss = self._run_pipeline(inputs, targets)
        finally:
            self._stage.collected_outputs = None
        metric_inputs: tuple[object, ...] = ()
        if outputs:
            metric_inputs = self._concat_batches(outputs), self._concat_batches(targets.targets)
        return StepResult(loss, targets.batch_size if self._stage.is_last else 0, metric_inputs)

    def _concat_batches(self, micro_batches: list[object]) -> object:
        return pytree.tree_map(_concat_leaves, *copy_tensors(micro_batches, self._stage.device))


def _concat_leaves(*leaves: object) -> object:
    if not isinstance(leaves[0], Tensor):
        return leaves[0]
    return torch.cat(torch.atleast_1d(cast(list[Tensor], list(leaves))))
