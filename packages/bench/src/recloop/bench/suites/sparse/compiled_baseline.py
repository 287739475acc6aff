"""Tuned plain PyTorch: static shapes, `torch.compile`, and the whole step in one CUDA graph."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from recloop.bench.suites.sparse.recloop_step import CPU, EPS, get_autocast_context
from recloop.bench.suites.sparse.torch_models import MODELS, IndexSelectDLRM
from recloop.bench.suites.sparse.workloads import NUMBER_INPUTS, RawBatch, Workload
from recloop.core.optim.cuda_graph import create_graph_runner

_MODELS = MODELS | {"dlrm": IndexSelectDLRM}
_WARM_UP_STEPS = 3


def supports_workload(workload: Workload) -> bool:
    optimizers = workload.table_optimizer, workload.dense_optimizer
    return optimizers == ("rowwise_adagrad", "adagrad") and not workload.ragged


class CompiledPyTorch:
    """Exact row-wise Adagrad for the tables, and Adagrad for the dense model.

    The constructor compiles, autotunes and captures the step on `warm_up_batch`, and then resets
    the accumulators. The caller initializes `weights()` afterwards, in place.
    `use_compile` defaults to true on a GPU.
    """

    def __init__(
        self,
        workload: Workload,
        device: torch.device = CPU,
        *,
        warm_up_batch: RawBatch,
        use_compile: bool | None = None,
    ) -> None:
        self._workload, self._device = workload, device
        batch_size, row_count = workload.batch_size, sum(workload.rows)
        with device:
            self._model = _MODELS[workload.model](workload)
            self._tables = torch.zeros(row_count, workload.width)
            self._table_sums = torch.zeros(row_count)
        self._parameters = list(self._model.parameters())
        self._dense_sums = [torch.zeros_like(parameter) for parameter in self._parameters]

        bag_sizes = torch.tensor(workload.bag_sizes)
        first_rows = torch.tensor([0, *itertools.accumulate(workload.rows[:-1])])
        lengths = bag_sizes.repeat_interleave(batch_size)
        self._row_offsets = first_rows.repeat_interleave(bag_sizes * batch_size).int().to(device)
        self._bag_offsets = (lengths.cumsum(0) - lengths).int().to(device)
        self._bag_indices = torch.arange(len(lengths)).repeat_interleave(lengths).to(device)

        self._input_buffer = self.pack_batch(warm_up_batch)
        sizes = [batch_size * NUMBER_INPUTS, batch_size, len(self._row_offsets)]
        dense_features, labels, ids = self._input_buffer.split(sizes)
        self._dense_features = dense_features.view(batch_size, NUMBER_INPUTS).detach()
        self._labels, self._ids = labels.detach(), ids.view(torch.int32)

        def compile_function(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
            if device.type == "cuda" if use_compile is None else use_compile:
                return torch.compile(function, dynamic=False, options=options or None)
            return function

        self._loss_fn = compile_function(self._compute_loss)
        self._update_dense_fn = compile_function(self._update_dense)
        self._merge_gradients_fn = compile_function(self._merge_gradients)
        # The autotuner restores mutated inputs in each trial, so it would time copying the tables.
        no_autotuning = {"triton.autotune_pointwise": False}
        self._update_rows_fn = compile_function(self._update_rows, **no_autotuning)

        recorder = create_graph_runner(device)
        for _ in range(_WARM_UP_STEPS):
            recorder.warm_up(self._run_step)
        self._replay = recorder.capture(self._run_step)
        for accumulator in self.get_accumulators():
            accumulator.zero_()

    def weights(self) -> list[Tensor]:
        return [*self._tables.split(list(self._workload.rows)), *self._parameters]

    def get_accumulators(self) -> list[Tensor]:
        return [self._table_sums, *self._dense_sums]

    def pack_batch(self, batch: RawBatch) -> Tensor:
        """Return the batch as one device tensor, so that a step needs one copy. Ids are int32."""
        ids = batch.ids.int().view(torch.float32)
        return torch.cat([batch.numbers.flatten(), batch.labels.float(), ids]).to(self._device)

    def step(self, batch: RawBatch) -> Tensor:
        return next(self.train_on_batches([self.pack_batch(batch)]))

    def train_on_batches(self, packed_batches: Iterable[Tensor]) -> Iterator[Tensor]:
        for batch in packed_batches:
            self._input_buffer.copy_(batch)
            yield self._replay().clone()  # the next replay overwrites the graph's output

    def _run_step(self) -> Tensor:
        rows = self._ids + self._row_offsets
        bags = nn.functional.embedding_bag(rows, self._tables, self._bag_offsets, mode="sum")
        pooled = bags.requires_grad_().unflatten(0, (-1, len(self._labels))).transpose(0, 1)
        with get_autocast_context(self._workload, self._device):
            loss = self._loss_fn(self._dense_features, pooled, self._labels)
        bag_gradients, *gradients = torch.autograd.grad(loss, [bags, *self._parameters])
        with torch.no_grad():
            self._update_dense_fn(gradients)
            self._update_rows_fn(*self._merge_gradients_fn(*rows.sort(), bag_gradients))
        return loss.detach()

    def _compute_loss(self, dense_features: Tensor, pooled: Tensor, labels: Tensor) -> Tensor:
        # Without this cast, `cat` promotes the interaction's input to float32.
        logits = self._model(dense_features, pooled.bfloat16() if self._workload.bf16 else pooled)
        return nn.functional.binary_cross_entropy_with_logits(logits[:, 0].float(), labels)

    def _update_dense(self, gradients: Sequence[Tensor]) -> None:
        parameters: Any = self._parameters
        gradients = list(gradients)
        torch._foreach_addcmul_(self._dense_sums, gradients, gradients)
        scales = torch._foreach_add(torch._foreach_sqrt(self._dense_sums), EPS)
        torch._foreach_addcdiv_(parameters, gradients, scales, -self._workload.learning_rate)

    def _merge_gradients(
        self, sorted_rows: Tensor, order: Tensor, bag_gradients: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Sum the gradients of each distinct row, and add their mean squares to the accumulator.

        Returns row indices and gradients, padded to the id count to keep shapes static.
        """
        is_first = torch.cat([sorted_rows[:1] >= 0, sorted_rows[1:] != sorted_rows[:-1]])
        segments = is_first.cumsum(0) - 1
        merged = bag_gradients.new_zeros(len(order), self._workload.width)
        merged.index_add_(0, segments, bag_gradients[self._bag_indices[order]])
        # Padding has a zero gradient; distinct rows keep its atomic adds uncontended.
        rows = torch.arange(len(order), device=order.device) % len(self._table_sums)
        rows = rows.index_put((segments,), sorted_rows.long())
        self._table_sums.index_add_(0, rows, merged.square().mean(dim=1))
        return rows, merged

    def _update_rows(self, rows: Tensor, gradients: Tensor) -> None:
        scales = -self._workload.learning_rate / (self._table_sums[rows].sqrt() + EPS)
        self._tables.index_add_(0, rows, gradients * scales[:, None])
