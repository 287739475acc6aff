import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from recloop.sparse import Batches
from recloop.sparse.data.encoded_dataset import Store


def create_store(row_count):
    """Each row's label is its index."""
    labels = np.arange(row_count, dtype=np.float32)
    return Store.from_columns(labels, np.zeros((row_count, 0), np.float32), [], [])


def collect_row_indices(batches):
    return [row for batch in batches for row in batch.labels.tolist()]


@given(st.integers(1, 300), st.integers(1, 64), st.integers(0, 2**63 - 1))
def test_shuffled_epoch_is_permutation_independent_of_batch_size(row_count, batch_size, seed):
    store = create_store(row_count)

    def get_order(batch_size, epoch):
        batches = Batches(store, batch_size, seed=seed)
        batches.set_epoch(epoch)
        return collect_row_indices(batches)

    assert sorted(get_order(batch_size, 0)) == list(range(row_count))
    assert get_order(batch_size, 0) == get_order(row_count, 0)
    if row_count > 100:
        correlations = np.corrcoef([get_order(9, 0), get_order(9, 1), range(row_count)])
        assert abs(correlations - np.eye(3)).max() < 0.4


@given(st.integers(1, 700), st.integers(1, 200), st.integers(1, 64))
def test_windowed_epoch_is_permutation_independent_of_batch_size(row_count, window, batch_size):
    store = create_store(row_count)
    (full_batch,) = Batches(store, row_count, seed=1, window=window)
    expected = full_batch.labels.tolist()
    assert collect_row_indices(Batches(store, batch_size, seed=1, window=window)) == expected
    assert sorted(expected) == list(range(row_count))


def test_shuffle_window_reads_few_blocks_from_across_the_store():
    row_count = 2**20
    window = 2**16
    batches = Batches(create_store(row_count), window, seed=0, window=window)
    order = next(iter(batches)).labels.long().numpy()
    assert len(np.unique(order // 32)) == window // 32
    assert len(np.unique(order[:256] // 100)) > 225  # distinct users, at 100 rows per user
    assert np.histogram(order[:256], 4, (0, row_count))[0].min() > 40
