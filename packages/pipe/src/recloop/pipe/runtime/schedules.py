"""Running this rank's stage on batches of any shape.

This is the only module that imports `torch.distributed.pipelining`, and it uses public names only.
"""

import contextlib
import functools
from collections.abc import Hashable
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe
from torch.utils import _pytree as pytree
from torch.utils.checkpoint import checkpoint

from recloop.core import workers
from recloop.core.errors import RunError, UserError
from recloop.pipe.runtime.activation_codec import ActivationCodec, ActivationSpec
from recloop.pipe.runtime.micro_batches import MicroBatchTargets
from recloop.pipe.runtime.stage import Stage, preserve_buffers
from recloop.pipe.split import Split

# Each cached schedule holds receive buffers for the input and the gradient of every micro-batch.
_SCHEDULE_CACHE_SIZE = 4


class _BoundarySpecs(NamedTuple):
    """One micro-batch's specs before and after this stage. None at the ends of the pipeline."""

    input: ActivationSpec | None
    output: ActivationSpec | None


def _copy_for_pickling(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True).requires_grad_(tensor.requires_grad)


def _create_codec(specs: list[ActivationSpec | None]) -> ActivationCodec | None:
    return None if specs[0] is None else ActivationCodec(cast(list[ActivationSpec], specs))


def _create_example_tensors(codec: ActivationCodec | None) -> Tensor | tuple[Tensor, ...]:
    return codec.create_meta_tensors() if codec else torch.zeros(1)


class _StageModule(nn.Module):
    """A `Stage` as the module of a `PipelineStage`, which calls it per micro-batch, in order."""

    def __init__(
        self,
        stage: Stage,
        recomputed_count: int = 0,
        input_codec: ActivationCodec | None = None,
        output_codec: ActivationCodec | None = None,
    ) -> None:
        super().__init__()
        self._stage = stage
        self._recomputed_count = recomputed_count
        self._input_codec = input_codec
        self._output_codec = output_codec

    def start_batch(self, inputs: list[object], targets: MicroBatchTargets) -> None:
        self._inputs = inputs
        self._targets = targets
        self._micro_batch_indices = iter(range(len(targets.loss_weights)))
        self.total_loss = torch.zeros(1, device=self._stage.device)

    def forward(self, *encoded: Tensor) -> Tensor | tuple[Tensor, ...]:
        stage = self._stage
        index = next(self._micro_batch_indices)
        if self._input_codec:
            value = self._input_codec.decode(encoded, index)
        else:
            value = self._inputs[index]
        if index < self._recomputed_count and torch.is_grad_enabled():
            value = checkpoint(
                stage,
                value,
                self._targets,
                index,
                use_reentrant=False,
                context_fn=lambda: (contextlib.nullcontext(), preserve_buffers(stage.layers)),
            )
        else:
            value = stage(value, self._targets, index)
        if self._output_codec:
            return self._output_codec.encode(value, index)
        loss = cast(Tensor, value)
        self.total_loss = self.total_loss + loss.detach()
        return loss


class ScheduleRunner:
    """Builds, caches and runs one pipeline schedule per combination of micro-batch shapes.

    All ranks make the same calls, so their caches hold and evict the same schedules.
    """

    def __init__(self, stage: Stage, split: Split) -> None:
        self._stage = stage
        self._split = split
        self._boundary_specs: dict[Hashable, _BoundarySpecs] = {}
        self._get_schedule = functools.lru_cache(_SCHEDULE_CACHE_SIZE)(self._build_schedule)

    def run_batch(
        self, inputs: list[object], targets: MicroBatchTargets, shape_keys: tuple[Hashable, ...]
    ) -> Tensor:
        """Run the forward passes and, if gradients are enabled, the backward passes.

        Args:
            inputs: The input of each micro-batch on the first stage, and empty on the others.
            targets: The targets, which are the same on all stages.
            shape_keys: One per micro-batch. Equal keys imply equal activation shapes.

        Returns:
            The batch's loss on the last stage, and zero on the others.
        """
        if workers.get_world_size() == 1:
            return self._run_single_stage(inputs, targets)
        for index, key in enumerate(shape_keys):
            if key not in self._boundary_specs:
                value = inputs[index] if inputs else None
                self._boundary_specs[key] = self._infer_boundary_specs(value, targets)
        module, schedule = self._get_schedule(shape_keys, torch.is_grad_enabled())
        module.start_batch(inputs, targets)
        # The schedule requires tensors to split. The module reads the real data by index.
        placeholder = torch.zeros(len(shape_keys))
        args = [placeholder] if inputs else []
        try:
            schedule.step(*args, target=placeholder, return_outputs=False)
        except RuntimeError as error:
            if isinstance(error.__cause__, UserError | RunError):
                raise error.__cause__ from None
            raise
        return module.total_loss.reshape(())

    def _run_single_stage(self, inputs: list[object], targets: MicroBatchTargets) -> Tensor:
        """Run without `PipelineStage`, which requires a process group."""
        module = _StageModule(self._stage)
        module.start_batch(inputs, targets)
        for _ in inputs:
            loss = module()
            if loss.requires_grad:
                loss.backward()
        return module.total_loss.reshape(())

    def _infer_boundary_specs(self, value: object, targets: MicroBatchTargets) -> _BoundarySpecs:
        """Run one micro-batch through all stages but the last, and record its specs.

        PyTorch's shape inference would pass uninitialized embedding indices to later stages.
        """

        def run_forward() -> object:
            with preserve_buffers(self._stage.layers):
                output = self._stage(value, targets, 0)
            return pytree.tree_map_only(Tensor, _copy_for_pickling, output)

        specs: list[ActivationSpec | None] = [None]
        for stage_index in range(workers.get_world_size() - 1):
            value = workers.run_on_rank(stage_index, run_forward)
            specs.append(ActivationSpec.from_value(value))
        specs.append(None)
        rank = workers.get_rank()
        return _BoundarySpecs(specs[rank], specs[rank + 1])

    def _build_schedule(
        self, shape_keys: tuple[Hashable, ...], is_training: bool
    ) -> tuple[_StageModule, Schedule1F1B | ScheduleGPipe]:
        stage_count = workers.get_world_size()
        micro_batch_count = len(shape_keys)
        input_codec = _create_codec([self._boundary_specs[key].input for key in shape_keys])
        output_codec = _create_codec([self._boundary_specs[key].output for key in shape_keys])
        recomputed_count = self._split.count_recomputed()
        module = _StageModule(self._stage, recomputed_count, input_codec, output_codec)
        pipeline_stage = PipelineStage(
            module,
            workers.get_rank(),
            stage_count,
            self._stage.device,
            _create_example_tensors(input_codec),
            _create_example_tensors(output_codec),
        )
        # A short batch may have too few micro-batches for 1F1B. GPipe gives the same gradients.
        supports_1f1b = is_training and micro_batch_count >= stage_count
        uses_1f1b = supports_1f1b and self._split.schedule == "1f1b"
        schedule_class = Schedule1F1B if uses_1f1b else ScheduleGPipe
        loss_fn = (lambda loss, _: loss) if is_training else None
        return module, schedule_class(pipeline_stage, micro_batch_count, loss_fn, scale_grads=False)
