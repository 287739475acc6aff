"""Frequency-normalized L2 regularization of embedding rows.

Each lookup of a row is penalized with `strength / use_count`, where `use_count` is the number of
its lookups in an epoch. Over an epoch this equals ordinary L2 regularization, but a step touches
only the rows that it looks up. Rare ids get the largest penalty per lookup.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from recloop.sparse.batch.ranking_batch import Batch
from recloop.sparse.data.encoded_dataset import Store
from recloop.sparse.data.features.encoders import Lookup
from recloop.sparse.embeddings.tables import EmbeddingTables, Table
from recloop.sparse.kernels.cpu.embedding_forward import compute_bag_means, count_row_uses

_COUNTING_BATCH_SIZE = 4096
_MAX_USE_COUNT = 2**24  # a float32 count saturates here, where the penalty is negligible


def compute_row_penalties(use_counts: Tensor, strength: float) -> Tensor:
    """Return `strength / use_count` for each row. An unused row counts as used once."""
    return use_counts.clamp(1, _MAX_USE_COUNT).float().reciprocal_().mul_(strength)


class L2PenaltyTransform:
    """A batch transform that sets `Batch.penalties` on the host.

    Args:
        store: The training dataset, in which the lookups of each row are counted.
        lookups: The table of each feature.
        strength: The L2 coefficient of a row, relative to the loss summed over an epoch.
    """

    def __init__(self, store: Store, lookups: Sequence[Lookup], strength: float) -> None:
        # With one scalar per row, the penalty of a bag is a mean-pooled lookup.
        tables = [Table(lookup.table, lookup.rows, 1, "mean") for lookup in lookups]
        self._penalty_tables = EmbeddingTables(tables, init_scale=0)
        layout = self._penalty_tables.layout
        use_counts = self._penalty_tables.flat_weights
        for examples in store.iterate_batches(_COUNTING_BATCH_SIZE):
            ids, offsets = self._penalty_tables.validate_bags(Batch.from_examples(examples).bags)
            count_row_uses(use_counts.numpy(), layout, ids.numpy(), offsets.numpy())
        self._penalty_tables.flat_weights.copy_(compute_row_penalties(use_counts, strength))

    def __call__(self, batch: Batch) -> Batch:
        """Return `batch` with penalties of shape [B, F]: the mean over the ids of each bag."""
        tables = self._penalty_tables
        ids, offsets = tables.validate_bags(batch.bags)
        feature_count = len(tables.tables)
        batch_size = (len(offsets) - 1) // feature_count
        penalties = np.empty((batch_size, feature_count), np.float32)
        compute_bag_means(
            tables.flat_weights.numpy(), tables.layout, ids.numpy(), offsets.numpy(), penalties
        )
        return dataclasses.replace(batch, penalties=torch.from_numpy(penalties))
