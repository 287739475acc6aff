import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from recloop.sparse.data.features.encoders import IdFeature, NumberFeature


@settings(max_examples=50)
@given(st.text(), st.integers(1, 2**31 - 1))
def test_hashed_feature_matches_fnv1a_and_splitmix64(value, bucket_count):
    state = 0xCBF29CE484222325
    for byte in value.encode():
        state = (state ^ byte) * 0x100000001B3 % 2**64
    state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    state = (state ^ state >> 27) * 0x94D049BB133111EB % 2**64
    expected = (state ^ state >> 31) % bucket_count
    sliced_array = pa.array(["other", value])[1:]
    assert IdFeature("f", hash_rows=bucket_count).encode(sliced_array).tolist() == [expected]


@given(st.lists(st.floats(), min_size=1), st.lists(st.floats(), min_size=1))
def test_numeric_feature_with_any_floats_is_bounded(training_values, test_values):
    feature = NumberFeature.fit("f", [np.array(training_values), np.array(training_values[:1])])
    output = np.empty((len(test_values), feature.dense_dim), np.float32)
    feature.encode(np.array(test_values), output)
    assert (np.abs(output) <= 10).all()


def test_numeric_statistics_with_large_mean_match_numpy():
    values = np.random.default_rng(0).normal(1e9, 1e3, 1000)
    feature = NumberFeature.fit("f", np.array_split(np.sort(values), 7))
    assert feature.mean == pytest.approx(np.log1p(values).mean(), rel=1e-12)
    assert feature.deviation == pytest.approx(np.log1p(values).std(), rel=1e-6)


@given(st.lists(st.floats(-50, 50).map(round), min_size=1, max_size=300), st.integers(1, 40))
def test_bucket_indices_match_searchsorted(finite_values, bins):
    values = np.array([*finite_values, np.nan], float)
    feature = NumberFeature.fit("f", np.array_split(values, 3), bins)
    assert len(feature.edges) <= bins
    expected = [*(1 + np.searchsorted(feature.edges, finite_values, "right")), 0]
    for indices in feature.encode(values, np.empty((len(values), feature.dense_dim), np.float32)):
        assert indices.tolist() == expected
