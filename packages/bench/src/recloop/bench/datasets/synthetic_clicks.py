"""A synthetic click log with known click probabilities."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from numpy.typing import NDArray

_USER_COUNT = 3000
_ITEM_COUNT = 1000
_TOPIC_COUNT = 40
_LATENT_DIM = 3
_DEVICE_BIASES = {"phone": 0.2, "tablet": 0.0, "desktop": -0.3}


def _sample_skewed_ids(
    rng: np.random.Generator, cardinality: int, row_count: int
) -> NDArray[np.int64]:
    return (cardinality * rng.random(row_count) ** 2).astype(np.int64)


def write_click_log(path: Path, row_count: int, seed: int) -> NDArray[np.float64]:
    """Write a CSV file and return each row's click probability. The model is seed-independent."""
    parameter_rng = np.random.default_rng(0)
    rng = np.random.default_rng([1, seed])
    user_factors, item_factors = (
        parameter_rng.normal(size=(count, _LATENT_DIM)) for count in (_USER_COUNT, _ITEM_COUNT)
    )
    user_bias, item_bias, topic_bias = (
        parameter_rng.normal(size=count) for count in (_USER_COUNT, _ITEM_COUNT, _TOPIC_COUNT)
    )
    user = _sample_skewed_ids(rng, _USER_COUNT, row_count)
    item = _sample_skewed_ids(rng, _ITEM_COUNT, row_count)
    device = rng.integers(len(_DEVICE_BIASES), size=row_count)
    position = rng.integers(1, 11, row_count)
    price = rng.lognormal(3, 1, row_count).round(2)
    lengths = rng.integers(0, 5, row_count)
    topics = rng.integers(_TOPIC_COUNT, size=lengths.sum())
    topic_row_indices = np.arange(row_count).repeat(lengths)
    logit = (
        0.6 * (user_bias[user] + item_bias[item])
        + 0.4 * (user_factors[user] * item_factors[item]).sum(axis=1)
        + 0.6
        * np.bincount(topic_row_indices, topic_bias[topics], row_count)
        / np.maximum(lengths, 1)
        + np.array(list(_DEVICE_BIASES.values()))[device]
        - 0.5 * np.log(position)
        - 0.3 * np.log1p(price)
    )
    probability = 1 / (1 + np.exp(-logit))
    topic_names = pa.array([f"topic{index}" for index in range(_TOPIC_COUNT)]).take(topics)
    topic_lists = pa.ListArray.from_arrays(np.append(0, lengths.cumsum()), topic_names)
    columns = {
        "user_id": user,
        "item_id": item,
        "device": pa.array(list(_DEVICE_BIASES)).take(device),
        "position": position,
        "price": pa.array(price, mask=rng.random(row_count) < 0.05),
        "topics": pc.binary_join(topic_lists, "|"),
        "clicked": (rng.random(row_count) < probability).astype(np.int8),
    }
    pyarrow.csv.write_csv(pa.table(columns), path)
    return probability
