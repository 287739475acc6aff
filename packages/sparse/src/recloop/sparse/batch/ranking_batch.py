"""The batch type of ranking models."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from recloop.core.data.batch_ops import to_device
from recloop.sparse.batch.bags import Bags

type ExampleArrays = tuple[
    NDArray[np.float32],  # dense features
    NDArray[np.int64],  # ids
    NDArray[np.int64],  # offsets
    NDArray[np.float32],  # labels
    NDArray[np.float32] | None,  # example weights
    NDArray[np.int64] | None,  # group ids
]


@dataclasses.dataclass(frozen=True)
class Batch:
    """The B examples that one rank processes in a step. Unpacks as `numbers, bags, labels`."""

    numbers: Tensor
    """Dense features, of shape [B, dense_count]."""
    bags: Any
    """Sparse features: `Bags`, unless a loader already converted them for the embedding backend."""
    labels: Tensor
    """Of shape [B], or [B, label_count] with several labels."""
    weights: Tensor | None = None
    """Loss weights, of shape [B]. The weighted loss is still divided by the number of examples."""
    groups: Tensor | None = None
    """Group ids for grouped AUC, of shape [B]."""
    total: int | None = None
    """The global batch size, if this is a rank's local batch."""
    penalties: Tensor | None = None
    """L2 coefficients of shape [B, F]. Each bag adds `penalty / 2 * |pooled|^2` to the loss."""

    @classmethod
    def from_examples(
        cls, examples: ExampleArrays, global_batch_size: int | None = None
    ) -> "Batch":
        """Wrap NumPy arrays as tensors, without copying them.

        Args:
            examples: Dense features, ids, offsets, labels, example weights and group ids.
            global_batch_size: The number of examples on all ranks, if `examples` is a local batch.
        """
        dense_features, ids, offsets, labels, weights, groups = examples
        return cls(
            numbers=torch.from_numpy(dense_features),
            bags=Bags(torch.from_numpy(ids), torch.from_numpy(offsets)),
            labels=torch.from_numpy(labels),
            weights=None if weights is None else torch.from_numpy(weights),
            groups=None if groups is None else torch.from_numpy(groups),
            total=global_batch_size,
        )

    def __iter__(self) -> Iterator[Any]:
        return iter((self.numbers, self.bags, self.labels))

    def __getitem__(self, index: int | slice) -> Any:
        return tuple(self)[index]

    def get_tensors(self) -> dict[str, Tensor]:
        """Return the tensor fields by name, which excludes `bags`."""
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    def to(self, device: torch.device) -> "Batch":
        """Move all fields but `bags`, which the tables validate on the host and copy themselves."""
        if device.type == "cpu":
            return self
        return dataclasses.replace(self, **to_device(self.get_tensors(), device))
