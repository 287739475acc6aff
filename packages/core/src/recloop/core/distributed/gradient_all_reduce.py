"""Data-parallel gradient reduction with one collective per step."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn


class GradientAllReduce:
    """Sums the gradients of replicated parameters and the loss in one flat buffer.

    Gradients of other tensors, such as pooled embeddings, stay local. Only their squared norm is
    reduced, so that all ranks clip, skip or fail identically.

    Args:
        parameters: The parameters that every rank replicates.
    """

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self._parameters = [parameter for parameter in parameters if parameter.requires_grad]
        self._replicated_ids = set(map(id, parameters))
        sizes = [parameter.numel() for parameter in self._parameters]
        # The layout is [gradients..., loss, squared norm of the local gradients].
        self._buffer = torch.zeros(sum(sizes) + 2, device=parameters[0].device)
        *flat_views, self._scalars = self._buffer.split([*sizes, 2])
        self._gradient_views = [
            view.view_as(parameter)
            for view, parameter in zip(flat_views, self._parameters, strict=True)
        ]
        self._peer_buffer: Tensor | None = None
        self.flat_gradients = self._buffer[:-2]
        """All reduced gradients, as one flat view."""

    def __call__(self, loss: Tensor, optimized_tensors: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Replace each replicated parameter's gradient by its sum over all ranks.

        Args:
            loss: This rank's scalar loss.
            optimized_tensors: All tensors that the optimizers update, replicated or not.

        Returns:
            The summed loss, and the global L2 norm of the gradients that stay local.
        """
        local_gradients = [
            tensor.grad
            for tensor in optimized_tensors
            if id(tensor) not in self._replicated_ids and tensor.grad is not None
        ]
        if local_gradients:
            squared_norm = nn.utils.get_total_norm(local_gradients).square()
        else:
            squared_norm = self._buffer.new_zeros(())
        flat_gradients = [
            parameter.new_zeros(parameter.numel())
            if parameter.grad is None
            else parameter.grad.reshape(-1)
            for parameter in self._parameters
        ]
        torch.cat([*flat_gradients, torch.stack([loss.float(), squared_norm])], out=self._buffer)
        self._all_reduce_buffer()
        for parameter, gradient in zip(self._parameters, self._gradient_views, strict=True):
            parameter.grad = gradient
        loss, squared_norm = self._scalars.clone()
        self.flat_gradients[:1] += (
            0 * squared_norm
        )  # propagates an overflow to every rank's loss scaler
        return loss, squared_norm.sqrt()

    def _all_reduce_buffer(self) -> None:
        if not self._buffer.is_cpu or dist.get_world_size() != 2:
            dist.all_reduce(self._buffer)
            return
        # For two ranks, one all-to-all sends the same bytes as Gloo's ring in a single round.
        if self._peer_buffer is None:
            self._peer_buffer = torch.empty_like(self._buffer)
        split_sizes = [len(self._buffer) * (peer != dist.get_rank()) for peer in range(2)]
        dist.all_to_all_single(self._peer_buffer, self._buffer, split_sizes, split_sizes)
        self._buffer += self._peer_buffer
