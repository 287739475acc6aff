"""The mapping of embedding rows between two vocabularies, for a warm start."""

import numpy as np
import torch
from torch import Tensor

from recloop.core.training.warm_start import RowMaps
from recloop.sparse.data.features.encoders import OOV_INDEX, IdFeature
from recloop.sparse.data.features.spec import FeatureSpec


def _match_rows(source: IdFeature, target: IdFeature) -> tuple[Tensor, Tensor]:
    """Return the source and target indices of the out-of-vocabulary row and all common values."""
    target_rows = np.append(OOV_INDEX, target.encode(source.vocabulary))
    source_rows = np.append(OOV_INDEX, np.flatnonzero(target_rows != OOV_INDEX))
    return torch.from_numpy(source_rows), torch.from_numpy(target_rows[source_rows]).long()


def compute_row_maps(source_spec: FeatureSpec, target_spec: FeatureSpec) -> RowMaps:
    """Return the row mapping of each table that both specs have, by state dict key.

    Vocabulary rows are matched by value. A hashed table has no entry, and so is copied unchanged,
    if `hash_rows` is the same. Otherwise its entry is None, and it is not loaded.
    """
    source_features = {feature.lookup_table: feature for feature in source_spec.ids}
    mappings: dict[str, tuple[Tensor, Tensor] | None] = {}
    for target in target_spec.ids:
        source = source_features.get(target.lookup_table)
        if source is None:
            continue
        weight_key = f"tables.{target.lookup_table}.weight"
        if source.hash_rows != target.hash_rows:
            mappings[weight_key] = None
        elif not target.hash_rows:
            mappings[weight_key] = _match_rows(source, target)
    return mappings
