"""Autograd functions over the Triton kernels.

Parameter gradients are computed on a side stream, which autograd does not know of. They are
therefore written to `.grad` directly, and are valid after `StepContext.join_streams`.
"""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from recloop.sparse.kernels.triton import binary_loss, dot_interaction, fm_interaction, gemm
from recloop.sparse.kernels.triton.launch import round_up
from recloop.sparse.kernels.triton.matrix_copy import copy_matrices, sum_matrices
from recloop.sparse.kernels.triton.step_context import SideStream, StepContext


def _make_rows_contiguous(matrix: Tensor) -> Tensor:
    return matrix if matrix.stride(1) == 1 else matrix.contiguous()


def _is_operand(matrix: Tensor, dtype: torch.dtype) -> bool:
    """Return whether `gemm` can read `matrix` without a copy."""
    is_aligned = matrix.shape[1] % gemm.ALIGNMENT == 0
    return is_aligned and matrix.dtype == dtype and matrix.is_contiguous()


def _accumulate_gradient(parameter: Tensor, gradient: Tensor) -> None:
    if parameter.requires_grad:
        parameter.grad = gradient if parameter.grad is None else parameter.grad.add_(gradient)


def _pack_operands(
    parts: Sequence[Tensor], weights: Sequence[Tensor], dtype: torch.dtype
) -> tuple[Tensor, list[Tensor]]:
    """Concatenate `parts`, and cast and pad them and `weights`, in one launch."""
    copies = []
    packed_weights = []
    for weight in weights:
        shape = tuple(round_up(size, gemm.ALIGNMENT) for size in weight.shape)
        if weight.shape == shape and _is_operand(weight, dtype):
            packed_weights.append(weight)
        else:
            packed_weights.append(weight.new_empty(shape, dtype=dtype))
            copies.append((weight, packed_weights[-1]))
    parts = [part for part in parts if part.shape[1]]
    packed_input = parts[0]
    if len(parts) > 1 or not _is_operand(packed_input, dtype):
        packed_input = parts[0].new_empty(len(parts[0]), packed_weights[0].shape[1], dtype=dtype)
        start = 0
        for part in parts:
            stop = None if part is parts[-1] else start + part.shape[1]  # the last one pads
            copies.append((_make_rows_contiguous(part), packed_input[:, start:stop]))
            start += part.shape[1]
    if copies:
        copy_matrices(copies)
    return packed_input, packed_weights


class FusedMLP(torch.autograd.Function):
    """Linear layers over the concatenated parts. With `gate`, `input + gate * layers(input)`."""

    @staticmethod
    def forward(
        ctx: Any,
        step: StepContext,
        activations: Sequence[str | None],
        gate: Tensor | None,
        *tensors: Tensor,
    ) -> Tensor:
        """`tensors` is each layer's weight and bias, followed by the parts of the input."""
        parameters = tensors[: 2 * len(activations)]
        parts = tensors[2 * len(activations) :]
        biases = parameters[1::2]
        gate = None if gate is None else _make_rows_contiguous(gate)
        hidden, weights = _pack_operands(parts, parameters[::2], step.compute_dtype)
        ctx.inputs = []
        ctx.saved_values = []
        for index, activation in enumerate(activations):
            ctx.inputs.append(hidden)
            is_last = index == len(activations) - 1
            # Logits keep float32, at no cost since they are narrow.
            is_logits = is_last and activation is None and len(weights[index]) == gemm.ALIGNMENT
            hidden, saved = gemm.compute_linear(
                hidden,
                weights[index],
                biases[index],
                activation,
                step.input_precision,
                torch.float32 if is_logits else step.compute_dtype,
                (ctx.inputs[0], gate) if is_last and gate is not None else None,
            )
            ctx.saved_values.append(saved)
        ctx.step = step
        ctx.activations = activations
        ctx.parameters = parameters
        ctx.weights = weights
        ctx.part_dims = [part.shape[1] for part in parts]
        ctx.gradient_dtype = parts[-1].dtype
        ctx.save_for_backward(gate)
        return hidden[:, : len(biases[-1])]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, output_gradient: Tensor) -> Any:
        step: StepContext = ctx.step
        (gate,) = ctx.saved_tensors
        output_gradient = _make_rows_contiguous(output_gradient)
        gradient, gate_gradient = output_gradient, None
        last_saved = ctx.saved_values[-1]
        if last_saved is not None or not _is_operand(gradient, step.compute_dtype):
            gradient, gate_gradient = gemm.compute_epilogue_gradient(
                gradient, ctx.activations[-1], last_saved, gate, step.compute_dtype
            )
        gradients = [gradient]
        for index in reversed(range(1, len(ctx.weights))):
            gradient = gemm.compute_input_gradient(
                gradient,
                ctx.weights[index],
                ctx.activations[index - 1],
                ctx.saved_values[index - 1],
                step.input_precision,
                step.compute_dtype,
            )
            gradients.insert(0, gradient)

        part_gradients: Sequence[Tensor | None] = [None] * len(ctx.part_dims)
        if any(ctx.needs_input_grad[-len(ctx.part_dims) :]):
            with step.fork_stream(SideStream.DENSE_UPDATE, *gradients, *ctx.inputs):
                _store_parameter_gradients(ctx, gradients)
            input_gradient = gemm.compute_input_gradient(
                gradient,
                ctx.weights[0],
                None,
                None,
                step.input_precision,
                ctx.gradient_dtype,
                addend=None if gate is None else output_gradient,
            )
            part_gradients = input_gradient[:, : sum(ctx.part_dims)].split(ctx.part_dims, dim=1)
        else:  # the end of the backward pass, so there is nothing left to overlap with
            _store_parameter_gradients(ctx, gradients)
        if gate_gradient is not None:
            gate_gradient = gate_gradient[:, : gate.shape[1]]
        return None, None, gate_gradient, *[None] * len(ctx.parameters), *part_gradients


def _store_parameter_gradients(ctx: Any, gradients: Sequence[Tensor]) -> None:
    partials = gemm.compute_weight_gradients(gradients, ctx.inputs, ctx.step.input_precision)
    results = [torch.empty_like(parameter) for parameter in ctx.parameters]
    sums = []
    for partial, weight, bias in zip(partials, results[::2], results[1::2], strict=True):
        bias_column = partial.shape[2] - gemm.ALIGNMENT
        sums.append((partial[:, :, :bias_column], weight))
        sums.append((partial[:, :, bias_column : bias_column + 1], bias[:, None]))
    sum_matrices(sums)
    for parameter, result in zip(ctx.parameters, results, strict=True):
        _accumulate_gradient(parameter, result)


class DotInteraction(torch.autograd.Function):
    supports_shape = staticmethod(dot_interaction.supports_shape)

    @staticmethod
    def forward(ctx: Any, step: StepContext, first: Tensor, rest: Tensor, dim: int) -> Tensor:
        first = _make_rows_contiguous(first)
        rest = _make_rows_contiguous(rest)
        ctx.options = dim, step.input_precision
        ctx.save_for_backward(first, rest)
        return dot_interaction.compute_interaction(
            first, rest, dim, step.compute_dtype, step.input_precision
        )

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> Any:
        first, rest = ctx.saved_tensors
        gradients = dot_interaction.compute_interaction_gradients(
            first, rest, _make_rows_contiguous(gradient), *ctx.options
        )
        return None, *gradients, None


class ShallowTerms(torch.autograd.Function):
    """Adds DeepFM's linear and pairwise terms. The dense features get no gradient."""

    supports_shape = staticmethod(fm_interaction.supports_shape)

    @staticmethod
    def forward(ctx: Any, step: StepContext, deep_logits: Tensor, *inputs: Tensor) -> Tensor:
        """`inputs` is the dense features, the slopes, the vectors and the importance."""
        inputs = tuple(tensor.contiguous() for tensor in inputs)
        ctx.step = step
        ctx.save_for_backward(*inputs)
        return fm_interaction.compute_logits(inputs, _make_rows_contiguous(deep_logits))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> Any:
        inputs = ctx.saved_tensors
        _, slopes, _, importance = inputs
        vector_gradient, per_example = fm_interaction.compute_gradients(
            inputs, gradient.contiguous()
        )
        with ctx.step.fork_stream(SideStream.DENSE_UPDATE, per_example):
            sums = per_example.sum(dim=0)
            _accumulate_gradient(importance, sums[: importance.numel()].view_as(importance))
            if slopes.numel():
                _accumulate_gradient(slopes, sums[importance.numel() :].view_as(slopes))
        return None, gradient, None, None, vector_gradient, None


class BinaryLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, step: StepContext, logits: Tensor, labels: Tensor, weights: Tensor | None
    ) -> Tensor:
        if labels.shape != logits.shape:
            raise ValueError(f"labels have shape {labels.shape}, but logits have {logits.shape}")
        inputs = logits, labels.contiguous(), None if weights is None else weights.contiguous()
        ctx.save_for_backward(*inputs)
        fork = step.fork_stream(SideStream.DENSE_UPDATE, *inputs)
        with fork if step.overlaps_loss else contextlib.nullcontext():
            return binary_loss.compute_loss(*inputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> Any:
        logits, labels, weights = ctx.saved_tensors
        gradient = binary_loss.compute_loss_gradient(logits, labels, weights, upstream)
        return None, gradient, None, None
