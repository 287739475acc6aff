"""The loader that suits a model: batches built on the host, or on the model's GPU."""

from collections.abc import Sequence
from typing import cast

from recloop.sparse.data.dataset.loader import SCORING_BATCH_SIZE, Batches
from recloop.sparse.data.encoded_dataset import Store
from recloop.sparse.data.features.encoders import Lookup
from recloop.sparse.embeddings.l2_penalty import L2PenaltyTransform
from recloop.sparse.embeddings.tables import EmbeddingTables
from recloop.sparse.models.ranking_model import ClickModel

_MAX_DEVICE_SCORING_BATCH_SIZE = 65_536
_DEVICE_SCORING_ELEMENTS = 1 << 26  # in the widest activation of a batch


def create_batches(
    store: Store,
    model: ClickModel,
    batch_size: int,
    *,
    seed: int | None = None,
    window: int | None = None,
    lookups: Sequence[Lookup] = (),
    l2_penalty: float = 0.0,
) -> Batches:
    """Return this worker's batches, which hold the same rows and penalties on any backend."""
    if model.backend == "triton":
        from recloop.sparse.loaders.device_batches import DeviceBatches

        tables = cast(EmbeddingTables | None, model.tables)
        device = model.placement.device
        return DeviceBatches(
            store, batch_size, tables, device, seed=seed, window=window, l2_penalty=l2_penalty
        )
    if l2_penalty and lookups:
        add_penalties = L2PenaltyTransform(store, lookups, l2_penalty)
        return Batches(
            store, batch_size, seed=seed, window=window, finish=add_penalties, shared=True
        )
    return Batches(store, batch_size, seed=seed, window=window, shared=True)


def create_scoring_batches(
    store: Store, model: ClickModel, max_batches: int | None = None
) -> Batches:
    """Return the rows in order. With `max_batches`, the batch size is the same on any device."""
    batch_size = SCORING_BATCH_SIZE
    if model.placement.device.type == "cuda" and model.is_built_in and max_batches is None:
        dims = [size for parameter in model.parameters() for size in parameter.shape]
        widest = max(*dims, 1 if model.tables is None else model.tables.width)
        fitting_size = min(_DEVICE_SCORING_ELEMENTS // widest, _MAX_DEVICE_SCORING_BATCH_SIZE)
        batch_size = max(batch_size, fitting_size)
    return create_batches(store, model, batch_size)
