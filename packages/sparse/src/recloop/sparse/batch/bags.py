"""The sparse features of a batch, as ids and offsets."""

import dataclasses
from typing import NamedTuple

import torch
from torch import Tensor


class Bags(NamedTuple):
    """One bag of ids per feature and example, in the feature-major order of a `KeyedJaggedTensor`.

    With F features and batch size B, the bag at index `feature * B + example` is
    `ids[offsets[index] : offsets[index + 1]]`.

    Attributes:
        ids: Table row indices, of shape [id_count].
        offsets: Non-decreasing bag boundaries from 0 to `id_count`, of shape [F * B + 1].
    """

    ids: Tensor
    offsets: Tensor

    @classmethod
    def from_lengths(cls, ids: Tensor, lengths: Tensor) -> "Bags":
        """Create bags from the `values()` and `lengths()` of a `KeyedJaggedTensor`.

        Args:
            ids: Feature-major row indices, of shape [lengths.sum()].
            lengths: The number of ids in each bag, of shape [F * B] or [F, B].
        """
        offsets = lengths.new_zeros(lengths.numel() + 1, dtype=torch.int64)
        torch.cumsum(lengths.flatten(), 0, dtype=torch.int64, out=offsets[1:])
        return cls(ids, offsets)

    @classmethod
    def one_hot(cls, ids: Tensor) -> "Bags":
        """Create single-valued features: every bag has exactly one id.

        Args:
            ids: Row indices, of shape [B, F].
        """
        return cls(ids.t().flatten(), torch.arange(ids.numel() + 1, device=ids.device))


@dataclasses.dataclass(frozen=True)
class ValidatedBags:
    """Bags that were bounds-checked on the host and then moved to the device of their tables."""

    ids: Tensor
    offsets: Tensor
    edges: tuple[int, ...] = ()
    """The F + 1 feature boundaries in `ids`. Only the PyTorch reference kernels read them."""
