"""Detection of label leakage: single columns that predict a label almost perfectly."""

import functools
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from recloop.sparse.data.encoded_dataset import Examples, Store
from recloop.sparse.data.features.spec import FeatureSpec
from recloop.sparse.data.parallel_map import ordered_map
from recloop.sparse.kernels.cpu.counter_rng import get_permuted_range

_SAMPLE_ROWS = 20_000
_QUANTILE_COUNT = 64
_MIN_ROWS_PER_CLASS = 10
_AUC_THRESHOLD = 0.98


def _compute_target_encoding_auc(codes: NDArray[np.int64], labels: NDArray[np.bool_]) -> float:
    """Fit each code's smoothed positive rate on half of the rows. Return its AUC on the rest."""
    _, codes = np.unique(codes, return_inverse=True)
    split = len(codes) // 2
    code_count = codes.max() + 1
    row_counts = np.bincount(codes[:split], minlength=code_count)
    positive_counts = np.bincount(codes[:split], labels[:split], code_count)
    positive_rates = (positive_counts + labels[:split].mean()) / (row_counts + 1)

    scores = positive_rates[codes[split:]]
    positives = scores[labels[split:]]
    negatives = np.sort(scores[~labels[split:]])
    if min(len(positives), len(negatives)) < _MIN_ROWS_PER_CLASS:
        return 0.5
    doubled_ranks = negatives.searchsorted(positives) + negatives.searchsorted(positives, "right")
    return float(doubled_ranks.mean() / (2 * len(negatives)))


def _discretize_features(
    spec: FeatureSpec, sample: Examples
) -> list[tuple[str, NDArray[np.int64]]]:
    """Return the column name, and one integer code per row, of each dense and sparse feature."""
    features = []
    start = 0
    for feature in spec.numeric_features:
        values = sample.numbers[:, start]
        is_missing = sample.numbers[:, start + 1 : start + feature.dense_dim].any(axis=1)
        edges = np.quantile(values, np.linspace(0, 1, _QUANTILE_COUNT), method="lower")
        features.append((feature.name, np.where(is_missing, -1, edges.searchsorted(values))))
        start += feature.dense_dim
    # The sum and the count of a bag's indices serve as an order-independent hash.
    bag_sums = np.diff(np.append(0, sample.ids.cumsum())[sample.offsets])
    bag_hashes = (bag_sums * 16 + np.diff(sample.offsets)).reshape(-1, len(sample.labels))
    for lookup, codes in zip(spec.lookups, bag_hashes, strict=True):
        features.append((lookup.column, codes))
    return features


def find_leaks(spec: FeatureSpec, store: Store) -> Iterator[str]:
    """Yield a warning for each column and label with a suspiciously high AUC on a sample."""
    sample_size = min(len(store), _SAMPLE_ROWS)
    sample = store.take(get_permuted_range(0, sample_size, len(store), np.uint64(0)))
    features = _discretize_features(spec, sample)
    label_columns = sample.labels.reshape(sample_size, -1).T
    for label, labels in zip(spec.settings.labels, label_columns, strict=True):
        compute_auc = functools.partial(_compute_target_encoding_auc, labels=labels > 0)
        aucs = ordered_map(compute_auc, (codes for _, codes in features))
        # A numeric column yields several features, but only one warning.
        auc_by_column = {
            name: auc
            for (name, _), auc in zip(features, aucs, strict=True)
            if auc >= _AUC_THRESHOLD
        }
        for name, auc in auc_by_column.items():
            yield (
                f"{name!r} alone predicts {label!r} almost perfectly (AUC {auc:.3f}). "
                "If it is not available at prediction time, pass it to --ignore"
            )
