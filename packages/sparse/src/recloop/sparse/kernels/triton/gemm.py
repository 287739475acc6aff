"""The matrix products of an MLP, with its element-wise operations fused into their epilogues.

All operands are contiguous, have one type, and are zero-padded to multiples of `ALIGNMENT`
columns, so that every load is vectorized whatever the layer sizes. Sums are in float32.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from recloop.sparse.kernels.triton import launch
from recloop.sparse.kernels.triton.launch import divide_up, wait_for_predecessor

ALIGNMENT = 16
_BIAS_COLUMNS = tl.constexpr(ALIGNMENT)
_TILE_SHAPES = (128, 256), (128, 128), (64, 128), (64, 64), (64, 32), (64, 16)
_MAX_SPLITS = 32
_SPLIT_COST_ROWS = 384  # writing and summing a partial tile costs about this many rows


@triton.jit
def _multiply_tile(
    left: tl.tensor,
    right: tl.tensor,
    row_count: tl.tensor,
    column_count: tl.tensor,
    depth: tl.tensor,
    transpose_right: tl.constexpr,
    block_rows: tl.constexpr,
    block_columns: tl.constexpr,
    block_depth: tl.constexpr,
    input_precision: tl.constexpr,
) -> tl.tuple:
    """Return this program's tile of the product, its row indices and its column indices."""
    # Neighboring programs read the same rows of `left`, which is the larger operand.
    tiles_per_row = tl.cdiv(column_count, block_columns)
    first_row = (tl.program_id(0) // tiles_per_row).to(tl.int64) * block_rows
    rows = first_row + tl.arange(0, block_rows)[:, None]
    columns = (
        tl.program_id(0) % tiles_per_row * block_columns + tl.arange(0, block_columns)[None, :]
    )
    steps = tl.arange(0, block_depth)
    left += tl.minimum(rows, row_count - 1) * depth + steps[None, :]
    if transpose_right:
        right += columns * depth + steps[:, None]
        right_increment = block_depth
    else:
        right += columns + steps[:, None] * column_count
        right_increment = block_depth * column_count
    product = tl.zeros((block_rows, block_columns), tl.float32)
    for start in range(0, depth, block_depth):
        in_depth = steps < depth - start
        left_tile = tl.load(left, in_depth[None, :], 0.0)
        right_tile = tl.load(right, in_depth[:, None] & (columns < column_count), 0.0)
        product = tl.dot(left_tile, right_tile, product, input_precision=input_precision)
        left += block_depth
        right += right_increment
    return product, rows, columns


@triton.jit(do_not_specialize=["row_count"])
def _linear_forward(
    inputs: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    outputs: tl.tensor,
    saved: tl.tensor,
    residual: tl.tensor,
    gate: tl.tensor,
    row_count: tl.int32,
    column_count: tl.int32,
    depth: tl.int32,
    bias_size: tl.int32,
    gate_stride: tl.int32,
    activation: tl.constexpr,
    block_rows: tl.constexpr,
    block_columns: tl.constexpr,
    block_depth: tl.constexpr,
    input_precision: tl.constexpr,
    use_pdl: tl.constexpr,
) -> None:
    wait_for_predecessor(use_pdl)
    values, rows, columns = _multiply_tile(
        inputs, weight, row_count, column_count, depth, True,
        block_rows, block_columns, block_depth, input_precision,
    )  # fmt: skip
    values += tl.load(bias + columns, columns < bias_size, 0.0)
    elements = rows * column_count + columns
    mask = (rows < row_count) & (columns < column_count)
    if activation == "relu":
        values = tl.maximum(values, 0.0, propagate_nan=tl.PropagateNan.ALL)
    elif activation == "silu":
        sigmoid = 1.0 / (1.0 + tl.exp(-values))
        tl.store(saved + elements, sigmoid * (1.0 + values * (1.0 - sigmoid)), mask)
        values *= sigmoid
    if gate is not None:
        tl.store(saved + elements, values, mask)
        values *= tl.load(gate + rows * gate_stride + columns, mask & (columns < bias_size), 0.0)
        values += tl.load(residual + elements, mask, 0.0)
    tl.store(outputs + elements, values, mask)


@triton.jit
def _apply_derivative(gradient: tl.tensor, saved: tl.tensor, activation: tl.constexpr) -> tl.tensor:
    if activation == "relu":
        gradient = tl.where(saved > 0, gradient, 0.0)
    else:
        gradient *= saved
    return gradient


@triton.jit(do_not_specialize=["row_count"])
def _linear_backward(
    output_gradient: tl.tensor,
    weight: tl.tensor,
    input_gradient: tl.tensor,
    saved: tl.tensor,
    addend: tl.tensor,
    row_count: tl.int32,
    column_count: tl.int32,
    depth: tl.int32,
    addend_columns: tl.int32,
    addend_stride: tl.int32,
    activation: tl.constexpr,
    block_rows: tl.constexpr,
    block_columns: tl.constexpr,
    block_depth: tl.constexpr,
    input_precision: tl.constexpr,
    use_pdl: tl.constexpr,
) -> None:
    wait_for_predecessor(use_pdl)
    values, rows, columns = _multiply_tile(
        output_gradient, weight, row_count, column_count, depth, False,
        block_rows, block_columns, block_depth, input_precision,
    )  # fmt: skip
    elements = rows * column_count + columns
    mask = (rows < row_count) & (columns < column_count)
    if saved is not None:
        values = _apply_derivative(values, tl.load(saved + elements, mask, 0.0), activation)
    if addend is not None:
        in_addend = mask & (columns < addend_columns)
        values += tl.load(addend + rows * addend_stride + columns, in_addend, 0.0)
    tl.store(input_gradient + elements, values, mask)


@triton.jit(do_not_specialize=["row_count"])
def _epilogue_backward(
    gradient: tl.tensor,
    saved: tl.tensor,
    gate: tl.tensor,
    linear_gradient: tl.tensor,
    gate_gradient: tl.tensor,
    row_count: tl.int32,
    column_count: tl.int32,
    gradient_columns: tl.int32,
    gradient_stride: tl.int32,
    gate_stride: tl.int32,
    activation: tl.constexpr,
    block_rows: tl.constexpr,
    block_columns: tl.constexpr,
    use_pdl: tl.constexpr,
) -> None:
    wait_for_predecessor(use_pdl)
    rows = tl.program_id(0).to(tl.int64) * block_rows + tl.arange(0, block_rows)[:, None]
    columns = tl.program_id(1) * block_columns + tl.arange(0, block_columns)[None, :]
    elements = rows * column_count + columns
    mask = (rows < row_count) & (columns < column_count)
    in_gradient = mask & (columns < gradient_columns)
    values = tl.load(gradient + rows * gradient_stride + columns, in_gradient, 0.0).to(tl.float32)
    if gate is not None:
        tl.store(gate_gradient + elements, values * tl.load(saved + elements, mask, 0.0), mask)
        values *= tl.load(gate + rows * gate_stride + columns, in_gradient, 0.0)
    elif saved is not None:
        values = _apply_derivative(values, tl.load(saved + elements, mask, 0.0), activation)
    tl.store(linear_gradient + elements, values, mask)


@triton.jit(do_not_specialize=["row_count", "rows_per_split"])
def _compute_weight_gradients(
    layers: tl.tuple,
    row_count: tl.int32,
    rows_per_split: tl.int32,
    block_size: tl.constexpr,
    block_depth: tl.constexpr,
    input_precision: tl.constexpr,
    use_pdl: tl.constexpr,
) -> None:
    wait_for_predecessor(use_pdl)
    # A row of tiles has one more program, which sums the bias gradient.
    tile = tl.program_id(0)
    gradient, inputs, partials, output_dim, input_dim = layers[0]
    remaining = tile
    for index in tl.static_range(1, len(layers)):
        previous = layers[index - 1]
        remaining -= tl.cdiv(previous[3], block_size) * (tl.cdiv(previous[4], block_size) + 1)
        if remaining >= 0:
            tile = remaining
            gradient, inputs, partials, output_dim, input_dim = layers[index]

    tiles_per_row = tl.cdiv(input_dim, block_size) + 1
    outputs = tile // tiles_per_row * block_size + tl.arange(0, block_size)
    columns = tile % tiles_per_row * block_size + tl.arange(0, block_size)
    first_row = tl.program_id(1) * rows_per_split
    split_size = tl.minimum(rows_per_split, row_count - first_row)
    steps = tl.arange(0, block_depth)[:, None]
    rows = first_row.to(tl.int64) + steps
    gradient += rows * output_dim + outputs[None, :]
    in_outputs = outputs < output_dim
    partials += (tl.program_id(1).to(tl.int64) * output_dim + outputs) * (input_dim + _BIAS_COLUMNS)
    if tile % tiles_per_row < tiles_per_row - 1:
        input_tile = inputs + rows * input_dim + columns[None, :]
        in_inputs = columns[None, :] < input_dim
        product = tl.zeros((block_size, block_size), tl.float32)
        for start in range(0, split_size, block_depth):
            in_split = steps < split_size - start
            left = tl.load(gradient + start * output_dim, in_split & in_outputs[None, :], 0.0)
            right = tl.load(input_tile + start * input_dim, in_split & in_inputs, 0.0)
            product = tl.dot(tl.trans(left), right, product, input_precision=input_precision)
        tl.store(partials[:, None] + columns[None, :], product, in_outputs[:, None] & in_inputs)
    else:
        sums = tl.zeros((block_depth, block_size), tl.float32)
        for start in tl.range(0, split_size, block_depth, num_stages=3):
            mask = (steps < split_size - start) & in_outputs[None, :]
            sums += tl.load(gradient + start * output_dim, mask, 0.0)
        tl.store(partials + input_dim, tl.sum(sums, 0), in_outputs)


@functools.cache
def _choose_tiling(
    row_count: int, column_count: int, depth: int, itemsize: int, device: torch.device
) -> tuple[tuple[int], dict[str, int]]:
    """Return the grid and the options for the largest tile that still occupies the GPU."""
    properties = launch.get_device_properties(device)
    # The widest tile runs alone on a multiprocessor, so a short product cannot hide its epilogue.
    fits_widest = itemsize == 2 and properties.shared_memory_bytes > 200_000 and depth >= 1024
    for block_rows, block_columns in _TILE_SHAPES[0 if fits_widest else 1 :]:
        tile_count = divide_up(row_count, block_rows) * divide_up(column_count, block_columns)
        occupies_gpu = tile_count >= 0.9 * properties.multiprocessor_count
        if block_columns < 2 * column_count and (occupies_gpu or block_columns <= 32):
            break
    is_small = block_columns <= 64
    block_depth = min((256 if is_small else 128) // itemsize, triton.next_power_of_2(depth))
    options = {
        "block_rows": block_rows,
        "block_columns": block_columns,
        "block_depth": block_depth,
        "num_warps": 8 if block_rows == 128 else 4,
        "num_stages": 3 if itemsize == 2 else 2,
    }
    return (tile_count,), options


def compute_linear(
    inputs: Tensor,
    weight: Tensor,
    bias: Tensor,
    activation: str | None,
    input_precision: str,
    output_dtype: torch.dtype,
    residual_and_gate: tuple[Tensor, Tensor] | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Compute `y = activation(inputs @ weight.T + bias)`, or `residual + gate * y` without one.

    Args:
        inputs: Shape [B, K], padded.
        weight: Shape [N, K], padded.
        bias: Float32, not padded.
        residual_and_gate: The residual is padded, and the gate is not.

    Returns:
        The padded result, and what its backward pass needs: the result for ReLU, the derivative
        for SiLU, and `y` with a gate.
    """
    residual, gate = residual_and_gate or (None, None)
    outputs = inputs.new_empty(len(inputs), len(weight), dtype=output_dtype)
    saved = inputs.new_empty(outputs.shape) if activation == "silu" or gate is not None else None
    shape = len(inputs), *weight.shape
    grid, options = _choose_tiling(*shape, inputs.itemsize, inputs.device)
    launch.launch_kernel(
        _linear_forward, grid, inputs.device,
        inputs, weight, bias, outputs, saved, residual, gate, *shape, len(bias),
        0 if gate is None else gate.stride(0), activation,
        input_precision=input_precision, **options,
    )  # fmt: skip
    return outputs, outputs if activation == "relu" else saved


def compute_input_gradient(
    gradient: Tensor,
    weight: Tensor,
    activation: str | None,
    saved: Tensor | None,
    input_precision: str,
    output_dtype: torch.dtype,
    addend: Tensor | None = None,
) -> Tensor:
    """Return `gradient @ weight`, through the previous layer's `activation`, plus `addend`."""
    input_gradient = gradient.new_empty(len(gradient), weight.shape[1], dtype=output_dtype)
    shape = len(gradient), weight.shape[1], weight.shape[0]
    grid, options = _choose_tiling(*shape, gradient.itemsize, gradient.device)
    addend_shape = (0, 0) if addend is None else (addend.shape[1], addend.stride(0))
    launch.launch_kernel(
        _linear_backward, grid, gradient.device,
        gradient, weight, input_gradient, saved, addend, *shape, *addend_shape, activation,
        input_precision=input_precision, **options,
    )  # fmt: skip
    return input_gradient


def compute_epilogue_gradient(
    gradient: Tensor,
    activation: str | None,
    saved: Tensor | None,
    gate: Tensor | None,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor | None]:
    """From the unpadded gradient of `compute_linear`, return those of its product and its gate."""
    row_count, gradient_columns = gradient.shape
    column_count = launch.round_up(gradient_columns, ALIGNMENT)
    linear_gradient = gradient.new_empty(row_count, column_count, dtype=dtype)
    gate_gradient = None if gate is None else gate.new_empty(linear_gradient.shape)
    block_columns = min(triton.next_power_of_2(column_count), 128)
    block_rows = 1024 // block_columns
    grid = divide_up(row_count, block_rows), divide_up(column_count, block_columns)
    launch.launch_kernel(
        _epilogue_backward, grid, gradient.device,
        gradient, saved, gate, linear_gradient, gate_gradient, row_count, column_count,
        gradient_columns, gradient.stride(0), 0 if gate is None else gate.stride(0),
        activation, block_rows, block_columns,
    )  # fmt: skip
    return linear_gradient, gate_gradient


@functools.cache
def _choose_splits(
    row_count: int, shapes: tuple[tuple[int, int], ...], itemsize: int, device: torch.device
) -> tuple[tuple[int, int], int, dict[str, int]]:
    """Split the batch dimension so that the tiles fill whole waves of programs."""
    multiprocessor_count = launch.get_device_properties(device).multiprocessor_count
    product_size = row_count * sum(rows * columns for rows, columns in shapes)
    block_size = 128 if product_size >= multiprocessor_count * 128 * 128 * 1024 else 64
    block_depth = 128 // itemsize
    tile_count = sum(
        divide_up(rows, block_size) * (divide_up(columns, block_size) + 1)
        for rows, columns in shapes
    )
    wave_size = multiprocessor_count * (2 if block_size == 128 else 3)

    def estimate_cost(split_count: int) -> float:
        wave_count = divide_up(tile_count * split_count, wave_size)
        return wave_count * (row_count / split_count + _SPLIT_COST_ROWS) + 32 * split_count

    split_count = min(range(1, _MAX_SPLITS + 1), key=estimate_cost)
    rows_per_split = launch.round_up(divide_up(row_count, split_count), block_depth)
    options = {
        "block_size": block_size,
        "block_depth": block_depth,
        "num_warps": 8 if block_size == 128 else 4,
        "maxnreg": 128 if itemsize == 2 else 255,  # two programs fit on a multiprocessor
        "num_stages": 3 if itemsize == 2 else 2,
    }
    return (tile_count, divide_up(row_count, rows_per_split)), rows_per_split, options


def compute_weight_gradients(
    gradients: Sequence[Tensor], inputs: Sequence[Tensor], input_precision: str
) -> list[Tensor]:
    """Compute `gradient.T @ input` and `gradient.sum(0)` for several layers in one launch.

    Returns:
        For each layer, float32 partial sums of shape [S, N, K + ALIGNMENT] over S ranges of the
        batch. Column K holds the bias gradient, and later columns are uninitialized.
    """
    first = inputs[0]
    shapes = tuple((g.shape[1], x.shape[1]) for g, x in zip(gradients, inputs, strict=True))
    grid, rows_per_split, options = _choose_splits(len(first), shapes, first.itemsize, first.device)
    layers: list[Any] = []
    for gradient, layer_input, (rows, columns) in zip(gradients, inputs, shapes, strict=True):
        partials = first.new_empty(grid[1], rows, columns + ALIGNMENT, dtype=torch.float32)
        layers.append((gradient, layer_input, partials, rows, columns))
    launch.launch_kernel(
        _compute_weight_gradients, grid, first.device,
        tuple(layers), len(first), rows_per_split, input_precision=input_precision, **options,
    )  # fmt: skip
    return [layer[2] for layer in layers]
