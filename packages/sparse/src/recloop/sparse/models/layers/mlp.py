"""A multilayer perceptron with fused bias and activation."""

import itertools
from collections.abc import Sequence
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from recloop.sparse.kernels.buffer_pool import allocate_scratch
from recloop.sparse.kernels.cpu import gemm
from recloop.sparse.kernels.cpu.compilation import sync_thread_count
from recloop.sparse.kernels.cpu.gemm_bf16 import pack_bf16_pairs
from recloop.sparse.kernels.cpu.kernel_types import Float32Array
from recloop.sparse.kernels.triton.step_context import StepContext, get_active_step
from recloop.sparse.models.layers.dispatch import (
    AutogradContext,
    is_bf16_autocast,
    supports_cpu_kernels,
    to_numpy,
)
from recloop.sparse.models.layers.elementwise import addcmul_pooled, concat_features
from recloop.sparse.models.settings import Activation

_FORWARD_EPILOGUES = {"relu": gemm.BIAS_RELU, "silu": gemm.BIAS_SILU}
_BACKWARD_EPILOGUES = {"relu": gemm.RELU_BACKWARD, "silu": gemm.MULTIPLY_DERIVATIVE}
_NO_BIAS = np.zeros(0, np.float32)
_MIN_BF16_DIM = 32  # below this, converting the operands costs more than the bf16 GEMM saves


def _convert_to_bf16_pairs(matrix: Float32Array, axis: int, thread_count: int) -> Float32Array:
    if not matrix.flags.c_contiguous:
        return _convert_to_bf16_pairs(matrix.T, 1 - axis, thread_count).T
    shape = list(matrix.shape)
    shape[axis] = -(-shape[axis] // 2)
    pairs = allocate_scratch(*shape)
    pack_bf16_pairs(matrix, pairs, axis == 0, thread_count)
    return pairs


def _run_gemm(
    use_bf16: bool,
    a: Float32Array,
    b: Float32Array,
    out: Float32Array,
    epilogue: int,
    bias: Float32Array,
    derivative: Float32Array,
) -> None:
    thread_count = sync_thread_count()
    if use_bf16:
        a = _convert_to_bf16_pairs(a, 1, thread_count)
        b = _convert_to_bf16_pairs(b, 0, thread_count)
        gemm.multiply_bf16_pairs(a, b, out, epilogue, bias, derivative, thread_count)
    else:
        gemm.multiply_matrices(a, b, out, epilogue, bias, derivative, thread_count)


class _MLPContext(AutogradContext):
    activation: Activation
    activation_count: int
    use_bf16: list[bool]


class _CpuMLP(torch.autograd.Function):
    """All layers as one autograd node. `parameters` alternates weights and biases."""

    @staticmethod
    def forward(
        ctx: _MLPContext,
        activation: Activation,
        activation_count: int,
        x: Tensor,
        *parameters: Tensor,
    ) -> Tensor:
        weights = [to_numpy(weight) for weight in parameters[::2]]
        is_autocast = is_bf16_autocast()
        ctx.use_bf16 = [is_autocast and min(weight.shape) >= _MIN_BF16_DIM for weight in weights]
        ctx.activation = activation
        ctx.activation_count = activation_count
        inputs = [to_numpy(x)]
        derivatives = []
        for index, (weight, bias) in enumerate(zip(weights, parameters[1::2], strict=True)):
            if inputs[-1].shape[1] != weight.shape[1] or bias.shape != weight.shape[:1]:
                raise ValueError(
                    f"MLP layer {index} expects an input of shape (B, {weight.shape[1]}) and a "
                    f"bias of shape {weight.shape[:1]}, got {inputs[-1].shape} and "
                    f"{tuple(bias.shape)}."
                )
            epilogue = _FORWARD_EPILOGUES[activation] if index < activation_count else gemm.BIAS
            out = allocate_scratch(len(x), len(weight))
            # ReLU's derivative is computed from its output, so only SiLU needs a second buffer.
            derivative = allocate_scratch(*out.shape) if epilogue == gemm.BIAS_SILU else out
            _run_gemm(
                ctx.use_bf16[index], inputs[-1], weight.T, out, epilogue, to_numpy(bias), derivative
            )
            inputs.append(out)
            derivatives.append(derivative)
        output = torch.from_numpy(inputs.pop())
        intermediates = map(torch.from_numpy, inputs[1:] + derivatives[:-1])
        # Saving `output` itself lets autograd detect an in-place change of it.
        last_derivative = output if derivatives[-1] is out else torch.from_numpy(derivatives[-1])
        ctx.save_for_backward(*parameters[::2], x, *intermediates, last_derivative)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: _MLPContext, output_grad: Tensor) -> tuple[Tensor | None, ...]:
        saved = [to_numpy(tensor) for tensor in ctx.saved_tensors]
        layer_count = len(saved) // 3
        weights = saved[:layer_count]
        inputs = saved[layer_count : 2 * layer_count]
        derivatives = saved[2 * layer_count :]
        grad = to_numpy(output_grad)
        if ctx.activation_count == layer_count:
            grad = grad * (derivatives[-1] > 0 if ctx.activation == "relu" else derivatives[-1])
        parameter_grads = []  # in reverse order
        for index in reversed(range(layer_count)):
            use_bf16 = ctx.use_bf16[index]
            weight_grad = allocate_scratch(*weights[index].shape)
            _run_gemm(
                use_bf16,
                grad.T,
                inputs[index],
                weight_grad,
                gemm.NO_EPILOGUE,
                _NO_BIAS,
                weight_grad,
            )
            bias_grad = gemm.sum_columns(grad)
            parameter_grads += [torch.from_numpy(bias_grad), torch.from_numpy(weight_grad)]
            if index == 0 and not ctx.needs_input_grad[2]:
                return None, None, None, *reversed(parameter_grads)
            input_grad = allocate_scratch(*inputs[index].shape)
            follows_activation = 0 < index <= ctx.activation_count
            epilogue = (
                _BACKWARD_EPILOGUES[ctx.activation] if follows_activation else gemm.NO_EPILOGUE
            )
            derivative = derivatives[index - 1] if index else input_grad
            _run_gemm(use_bf16, grad, weights[index], input_grad, epilogue, _NO_BIAS, derivative)
            grad = input_grad
        return None, None, torch.from_numpy(grad), *reversed(parameter_grads)


class MLP(nn.Module):
    """Linear layers with an activation between them.

    It runs on the Triton kernels inside a Triton training step, on the Numba kernels for float32
    matrices on the CPU, and on PyTorch otherwise. The kernels do not support double backward.
    Under bf16 autocast on a CPU with AVX-512 BF16, layers with at least 32 inputs and outputs
    round their operands to bf16 and accumulate in float32.

    Args:
        sizes: The input size, then the output size of each layer.
        activation: `relu`, `silu`, or None for no activation.
        activate_last: Whether the activation also follows the last layer.

    Raises:
        ValueError: If `sizes` has fewer than two entries, or one that is not positive.
    """

    def __init__(
        self,
        sizes: Sequence[int],
        activation: Activation | None = "silu",
        *,
        activate_last: bool = False,
    ) -> None:
        super().__init__()
        if len(sizes) < 2 or min(sizes) < 1:
            raise ValueError(f"sizes must have two or more positive entries, got {list(sizes)}.")
        self.layers = nn.ModuleList(
            nn.Linear(in_features, out_features)
            for in_features, out_features in itertools.pairwise(sizes)
        )
        self.activation = activation or "silu"
        # The number of leading layers that an activation follows.
        self.activation_count = 0
        if activation:
            self.activation_count = len(self.layers) if activate_last else len(self.layers) - 1

    def _get_parameters(self) -> list[Tensor]:
        layers = cast("Sequence[nn.Linear]", self.layers)
        return [parameter for layer in layers for parameter in (layer.weight, layer.bias)]

    def _run_on_triton(self, step: StepContext, gate: Tensor | None, *inputs: Tensor) -> Tensor:
        from recloop.sparse.models.layers.triton_functions import FusedMLP

        activations = [self.activation] * self.activation_count
        padding = [None] * (len(self.layers) - self.activation_count)
        return FusedMLP.apply(step, activations + padding, gate, *self._get_parameters(), *inputs)

    def apply_gated_residual(self, x: Tensor, gate: Tensor) -> Tensor:
        """Return `x + gate * self(x)`. All three have the same shape [B, N]."""
        if (step := get_active_step()) and self.activation_count < len(self.layers):
            return self._run_on_triton(step, gate, x)
        return addcmul_pooled(x, gate, self(x))

    def forward(self, x: Tensor, *extra_inputs: Tensor) -> Tensor:
        """Map [..., sizes[0]] to [..., sizes[-1]].

        Args:
            x: The input.
            extra_inputs: Matrices of shape [B, *], concatenated to the columns of a matrix `x`.
        """
        if step := get_active_step():
            return self._run_on_triton(step, None, x, *extra_inputs)
        if extra_inputs:
            x = concat_features(x, *extra_inputs)
        parameters = self._get_parameters()
        if x.dim() == 2 and supports_cpu_kernels(x, parameters[0]):
            return _CpuMLP.apply(self.activation, self.activation_count, x, *parameters)
        for index, layer in enumerate(self.layers):
            x = layer(x)
            if index < self.activation_count:
                x = getattr(nn.functional, self.activation)(x)
        return x
