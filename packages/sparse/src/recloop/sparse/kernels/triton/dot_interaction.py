"""DLRM's pairwise dot products and their gradient. A program handles one example."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from recloop.sparse.kernels.triton import launch
from recloop.sparse.kernels.triton.launch import wait_for_predecessor

_MAX_VECTORS = 64
_MAX_TILE_ELEMENTS = 8192


@triton.jit
def _get_pair_index(lower: tl.tensor, higher: tl.tensor, vector_count: tl.constexpr) -> tl.tensor:
    """Return the position of a pair in the row-major upper triangle."""
    return lower * (2 * vector_count - lower - 1) // 2 + higher - lower - 1


@triton.jit
def _get_vector_tile(
    first_count: tl.constexpr,
    vector_count: tl.constexpr,
    dim: tl.constexpr,
    block_vectors: tl.constexpr,
    block_dim: tl.constexpr,
) -> tl.tuple:
    """Return offsets into the concatenated vectors, and the masks of `first` and of `rest`."""
    vectors = tl.arange(0, block_vectors)[:, None]
    columns = tl.arange(0, block_dim)[None, :]
    in_first = (vectors < first_count) & (columns < dim)
    in_rest = (vectors >= first_count) & (vectors < vector_count) & (columns < dim)
    return vectors * dim + columns, in_first, in_rest


@triton.jit
def _dot_interaction(
    first: tl.tensor,
    rest: tl.tensor,
    outputs: tl.tensor,
    first_gradient: tl.tensor,
    rest_gradient: tl.tensor,
    first_stride: tl.int32,
    rest_stride: tl.int32,
    output_stride: tl.int32,
    first_count: tl.constexpr,
    vector_count: tl.constexpr,
    dim: tl.constexpr,
    block_vectors: tl.constexpr,
    block_dim: tl.constexpr,
    input_precision: tl.constexpr,
    use_pdl: tl.constexpr,
) -> None:
    """Write `outputs`, or with `first_gradient` read it as the gradient of the outputs."""
    wait_for_predecessor(use_pdl)
    example = tl.program_id(0).to(tl.int64)
    first_size: tl.constexpr = first_count * dim
    elements, in_first, in_rest = _get_vector_tile(
        first_count, vector_count, dim, block_vectors, block_dim
    )
    dtype = outputs.dtype.element_ty
    first_tile = tl.load(first + example * first_stride + elements, in_first, 0.0).to(dtype)
    rest_tile = tl.load(rest + example * rest_stride - first_size + elements, in_rest, 0.0)
    tile = tl.where(in_first, first_tile, rest_tile.to(dtype))

    outputs += example * output_stride
    rows = tl.arange(0, block_vectors)[:, None]
    columns = tl.arange(0, block_vectors)[None, :]
    if first_gradient is None:
        tl.store(outputs + elements, tile, in_first)
        products = tl.dot(tile, tl.trans(tile), input_precision=input_precision)
        pairs = outputs + first_size + _get_pair_index(rows, columns, vector_count)
        tl.store(pairs, products, (rows < columns) & (columns < vector_count))
    else:
        lower = tl.minimum(rows, columns)
        higher = tl.maximum(rows, columns)
        pairs = outputs + first_size + _get_pair_index(lower, higher, vector_count)
        symmetric = tl.load(pairs, (lower < higher) & (higher < vector_count), 0.0)
        gradient = tl.dot(symmetric, tile, input_precision=input_precision)
        gradient += tl.load(outputs + elements, in_first, 0.0)
        tl.store(first_gradient + example * first_size + elements, gradient, in_first)
        rest_size: tl.constexpr = vector_count * dim - first_size
        tl.store(rest_gradient + example * rest_size - first_size + elements, gradient, in_rest)


def _get_block_size(size: int) -> int:
    return max(triton.next_power_of_2(size), 16)  # the minimum of `tl.dot`


def supports_shape(vector_count: int, dim: int) -> bool:
    tile_elements = _get_block_size(vector_count) * _get_block_size(dim)
    return vector_count <= _MAX_VECTORS and tile_elements <= _MAX_TILE_ELEMENTS


def _launch_interaction(
    first: Tensor, rest: Tensor, outputs: Tensor, gradients: Any, dim: int, input_precision: str
) -> None:
    first_count = first.shape[1] // dim
    vector_count = first_count + rest.shape[1] // dim
    block_shape = _get_block_size(vector_count), _get_block_size(dim)
    launch.launch_kernel(
        _dot_interaction, (len(first),), first.device,
        first, rest, outputs, *gradients, first.stride(0), rest.stride(0), outputs.stride(0),
        first_count, vector_count, dim, *block_shape, input_precision,
        num_warps=min(max(block_shape[0] * block_shape[1] // 1024, 1), 4),
    )  # fmt: skip


def compute_interaction(
    first: Tensor, rest: Tensor, dim: int, dtype: torch.dtype, input_precision: str
) -> Tensor:
    """Return `first`, followed by the dot product of each pair of `dim`-long vectors."""
    vector_count = (first.shape[1] + rest.shape[1]) // dim
    output_dim = first.shape[1] + vector_count * (vector_count - 1) // 2
    outputs = first.new_empty(len(first), launch.round_up(output_dim, 16), dtype=dtype)
    _launch_interaction(first, rest, outputs, (None, None), dim, input_precision)
    return outputs[:, :output_dim]


def compute_interaction_gradients(
    first: Tensor, rest: Tensor, gradient: Tensor, dim: int, input_precision: str
) -> tuple[Tensor, Tensor]:
    gradients = first.new_empty(first.shape), rest.new_empty(rest.shape)
    _launch_interaction(first, rest, gradient, gradients, dim, input_precision)
    return gradients
